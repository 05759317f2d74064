"""What ``SpoolCheckpoint`` does, under either of Lightning's package names.

Lightning's hooks are not enough for it. None can choose the checkpoint to load, and none comes after all the work of a
step or an epoch, such as validation, the other callbacks and the schedulers. So for the length of a fit it wraps a few
methods of the Trainer's loops. Like ``spooler.current``, it needs none of Spooler's dependencies.
"""

import contextlib
import importlib
import math
import os
import pickle
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from spooler import current
from spooler.executor import term
from spooler.executor.injob import job_folder, lightning_checkpoints
from spooler.executor.system import disk
from spooler.integrations.lightning_identity import kind_of
from spooler.model.units import parse_duration

_KEY = "spooler"
_STOPPED = 128 + signal.SIGTERM


class _RankState(NamedTuple):
    """What a rank needs to resume, beyond what Lightning saves. A checkpoint has it as a plain tuple."""

    is_mid_epoch: bool
    metrics: dict[str, object]
    random_at_epoch_start: object
    random: object


class SaveAndResume:
    """The hooks of a Lightning callback. They act only on a fit that runs in a job."""

    _package: ClassVar[str]

    def __init__(self, every: str | float = "10m", *, name: str | None = None) -> None:
        try:
            self._every = parse_duration(every)
        except ValueError as error:
            raise ValueError(f"every = {every!r} {error}") from None
        self._name = None if name is None else str(name)
        self._fit: _Fit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and job_folder.attempt():
            self._fit = _Fit(trainer, self._package, self._every, self._name)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit:
            self._fit.restore_from(checkpoint)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit:
            checkpoint.update(self._fit.to_save)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.catch_term()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._leave() and term.has_come():
            raise SystemExit(_STOPPED)

    def _leave(self) -> bool:
        fit, self._fit = self._fit, None
        if fit:
            fit.unwrap()
        return bool(fit)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}


class _Fit:
    """One call of ``Trainer.fit``, in one rank."""

    def __init__(self, trainer: Any, package: str, every: float, name: str | None) -> None:
        self._trainer, self._every = trainer, every
        self._lightning = importlib.import_module(package)
        self._seed = importlib.import_module(f"{package}.utilities.seed")
        self._wrapped: list[tuple[object, str]] = []
        self._saved_at = time.monotonic()
        self._random_at_epoch_start: object = None
        self._resumed: _RankState | None = None
        self.to_save: dict[str, Any] = {}
        """What the checkpoint gets beside Lightning's own keys, while this is saving one."""
        self._folder: Path = trainer.strategy.broadcast(self._claim(name) if trainer.is_global_zero else None)
        self._resumes_from = lightning_checkpoints.latest(self._folder)
        self._wrap(trainer._checkpoint_connector, "resume_start", self._load)
        self._wrap(trainer._checkpoint_connector, "hpc_save_path", self._path_at_requeue)
        if not self._resumes_from and job_folder.attempt() != 1 and trainer.is_global_zero:
            advice = "" if name else "; if its arguments or hparams vary by attempt, give SpoolCheckpoint a name"
            disk.warn(f"no earlier attempt has saved this fit in {self._folder}, so it does not resume{advice}")

    def _claim(self, name: str | None) -> Path:
        kind = kind_of(self._trainer.lightning_module, name)
        return lightning_checkpoints.claim(job_folder.folder(), job_folder.attempt() or 1, kind)

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        self._wrapped.append((owner, name))

    def unwrap(self) -> None:
        for owner, name in self._wrapped:
            vars(owner).pop(name, None)

    def _load(self, resume_start: Callable[..., None], path: object = None, **options: Any) -> None:
        """Loads the job's own checkpoint, whichever the fit began from. The job wrote it, so it may hold any object."""
        vars(self._trainer._checkpoint_connector).pop("resume_start")
        if self._resumes_from:
            path, options = str(self._resumes_from), options | dict.fromkeys(options.keys() & {"weights_only"}, False)
        elif path and self._is_lightnings_choice(path):
            if self._trainer.is_global_zero:
                disk.warn(f"this fit does not resume from {path}, which may be another job's")
            path = None
        resume_start(path, **options)

    def _path_at_requeue(self, hpc_save_path: Callable[..., str], directory: object) -> str:
        """Has the save at the stop replace Lightning's at its requeue, which ``test`` and other jobs would load."""
        return str(lightning_checkpoints.draft(self._folder))

    def _is_lightnings_choice(self, path: object) -> bool:
        """Under Slurm, a fit with no ``ckpt_path`` loads what any job saved in its directory when it was requeued.

        Lightning chooses that before any hook, so only the call of ``fit`` shows whether the script asked for it.
        """
        connector, fit = self._trainer._checkpoint_connector, self._lightning.Trainer.fit.__code__
        if connector._user_managed or path != connector._hpc_resume_path:
            return False
        return any(frame.f_code is fit and not frame.f_locals["ckpt_path"] for frame, _ in traceback.walk_stack(None))

    def restore_from(self, checkpoint: dict[str, Any]) -> None:
        if not self._resumes_from or _KEY not in checkpoint:
            return
        trainer, saved = self._trainer, checkpoint[_KEY]
        trainer.should_stop = saved["should_stop"]
        ranks = pickle.loads(saved["ranks"])
        self._resumed = _RankState(*ranks[trainer.global_rank % len(ranks)])
        for callback in trainer.checkpoint_callbacks:  # in a new version's folder, each would forget its best score
            folder = checkpoint.get("callbacks", {}).get(callback.state_key, {}).get("dirpath")
            if folder and os.path.isdir(folder):
                callback.dirpath = folder

    def catch_term(self) -> None:
        """Takes SIGTERM from Lightning, whose handler exits with 0 and no save, and starts a broadcast of its own."""
        users = self._trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        with contextlib.suppress(ValueError):  # only the main thread may set a handler
            signal.signal(signal.SIGTERM, users if callable(users) else lambda number, frame: None)
        bool(current.stopping)

    def start(self) -> None:
        self.catch_term()
        loop = self._trainer.fit_loop
        if self._resumed:
            self._trainer.callback_metrics.update(self._resumed.metrics)
            self._seed._set_rng_states(self._resumed.random)
            if not self._resumed.is_mid_epoch:
                self._end_restart()
            elif self._can_skip_batches():
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
        self._wrap(loop.epoch_loop, "on_run_start", self._start_epoch)
        self._wrap(loop.epoch_loop, "on_advance_end", self._end_batch)
        self._wrap(loop, "on_advance_end", self._end_epoch)
        self._wrap(loop, "on_run_end", self._end_fit)

    def _end_restart(self) -> None:
        """Has the loops go on as usual. After a restart they skip or repeat work, since a save may have come anywhere.

        They would leave out a step of ReduceLROnPlateau, and with ``max_steps`` run an epoch of no batches.
        """
        self._trainer.fit_loop._restarting = self._trainer.fit_loop.epoch_loop.restarting = False

    def _can_skip_batches(self) -> bool:
        loaders = self._trainer.fit_loop._combined_loader.flattened
        is_stateful = any(hasattr(loader, "load_state_dict") for loader in loaders)
        return not is_stateful and math.isfinite(self._trainer.num_training_batches)

    def _start_epoch(self, on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        """Puts a resumed epoch's loader where it was. Lightning would serve the epoch's first batches again."""
        resumed, self._resumed = self._resumed, None
        if resumed and resumed.is_mid_epoch:
            self._seed._set_rng_states(resumed.random_at_epoch_start)
        self._random_at_epoch_start = self._seed._collect_rng_states()
        if resumed:
            if self._can_skip_batches():
                self._skip_batches_done(fetcher)
            if resumed.is_mid_epoch:
                self._seed._set_rng_states(resumed.random)
            self._end_restart()
        on_run_start(fetcher)

    def _skip_batches_done(self, fetcher: Any) -> None:
        trainer = self._trainer
        if trainer.current_epoch:  # the iterator that it has was made before its sampler was told the epoch
            iter(fetcher)
        for _ in range(trainer.fit_loop.epoch_loop.batch_progress.current.ready):
            next(fetcher)
            if trainer.world_size == 1 and current.stopping:  # the checkpoint is still the latest
                raise SystemExit(_STOPPED)
        fetcher.fetched = 0  # Lightning adds the batches that are done

    def _end_batch(self, on_advance_end: Callable[[Any], None], fetcher: Any) -> None:
        """Gradients are not saved, so a stop waits for the optimizer's step. In an epoch's last, for its end."""
        on_advance_end(fetcher)
        loop = self._trainer.fit_loop.epoch_loop
        if not (loop._should_accumulate() or loop._is_training_done or self._trainer.should_stop):
            self._save_if_due()

    def _end_epoch(self, on_advance_end: Callable[[], None]) -> None:
        on_advance_end()
        self._save_if_due()

    def _end_fit(self, on_run_end: Callable[[], None]) -> None:
        """Saves a finished fit too, so that a stop in what follows it does not repeat its last steps."""
        on_run_end()
        self._save()
        self._exit_if_stopping()

    def _save_if_due(self) -> None:
        if self._in_any_rank(self._is_stopping() or time.monotonic() - self._saved_at >= self._every):
            self._save()
            self._exit_if_stopping()

    def _is_stopping(self) -> bool:
        return bool(current.stopping or self._trainer.received_sigterm)

    def _in_any_rank(self, decision: bool) -> bool:
        return bool(self._trainer.strategy.reduce_boolean_decision(decision, all=False))

    def _save(self) -> None:
        trainer = self._trainer
        epochs = trainer.fit_loop.epoch_progress.total
        metrics = {name: value.cpu() for name, value in trainer.callback_metrics.items() if hasattr(value, "cpu")}
        random = self._seed._collect_rng_states()
        own = tuple(_RankState(epochs.started > epochs.completed, metrics, self._random_at_epoch_start, random))
        ranks = [own] * trainer.world_size
        if trainer.world_size > 1:
            importlib.import_module("torch.distributed").all_gather_object(ranks, own)
        self.to_save = {_KEY: {"should_stop": trainer.should_stop, "ranks": pickle.dumps(ranks)}}
        writer = trainer.strategy.checkpoint_io
        if isinstance(writer, self._lightning.plugins.AsyncCheckpointIO):
            trainer.strategy.checkpoint_io = writer.checkpoint_io
        try:
            trainer.save_checkpoint(lightning_checkpoints.draft(self._folder), weights_only=False)
        finally:
            self.to_save, trainer.strategy.checkpoint_io = {}, writer
        if trainer.is_global_zero:
            lightning_checkpoints.publish(self._folder)
        for logger in trainer.loggers:
            logger.save()
        self._saved_at = time.monotonic()

    def _exit_if_stopping(self) -> None:
        """No rank gets past the agreement before the first has published. Launchers end all ranks when one exits."""
        if self._in_any_rank(self._is_stopping()):
            if self._trainer.is_global_zero:
                disk.warn(f"stopping; the fit is saved at step {self._trainer.global_step}")
            raise SystemExit(_STOPPED)
