"""Defines the backend that joblib drives: it checks the options, counts the workers and sizes the batches."""

import copy
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import joblib
from joblib.parallel import FallbackToBackend, LokyBackend, ParallelBackendBase

from spooler.client.spool import Spool
from spooler.executor.joblib_batch import BatchResult
from spooler.integrations.joblib.batches import Batches
from spooler.integrations.joblib.calling_job import CallingJob
from spooler.integrations.joblib.shared_values import SharedValues
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.options import ALL_DEFAULTS
from spooler.model.status import Request

_BATCH_SECONDS = 2.0
_MOST_GROWTH = 4
_REFUSED = {
    ("command", "files", "array", "param", "each", "snapshot"): "leave it out",
    ("chunksize",): "give Parallel a batch_size",
    ("notify", "notify_on", "on_end"): "submit the whole script as a job with it",
    ("dask",): 'use joblib\'s own backend="dask"',
}


class SpoolBackend(ParallelBackendBase):  # type: ignore[misc]
    """Runs each batch of a ``Parallel`` as a job. ``path`` and ``snapshot`` are Spool's, and the rest are options."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(
        self,
        nesting_level: int | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        snapshot: bool | str = True,
        **options: Any,
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self._path, self._snapshot, self._options = path, snapshot, options
        self._spool = self._open()
        for keys, remedy in _REFUSED.items():
            if wrong := [key for key in keys if getattr(self._spool._options, key)]:
                raise SpoolError(f"the option {wrong[0]} does not apply to joblib's batches; {remedy}")
        self._request = Request.as_written(self._spool._options)
        self._load: api.MachineLoad | None = None
        self._parallel: Any = None
        self._batches: Batches | None = None
        self._batch_size = 1

    def _open(self, max_workers: int | None = None) -> Spool:
        spool = Spool(self._path, max_workers=max_workers, snapshot=self._snapshot)
        return spool.options(no_default=ALL_DEFAULTS).options(**self._options)

    def _machine(self) -> api.MachineLoad | None:
        """Returns what the spool has, or None while its daemon is down."""
        try:
            self._load = self._load or self._spool._client.send(api.Load())
        except SpoolError:
            return None
        return self._load

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Counts -1 as the batches that fit on the machine at once.

        That is never taken as 1, with which joblib would make the calls here, without the job's cards and limits.
        """
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = n_jobs or self.default_n_jobs
        return n_jobs if n_jobs > 0 else max(2, self._room() + 1 + n_jobs)

    def _room(self) -> int:
        machine = self._machine()
        room = int(machine.cpus[1] if machine else joblib.cpu_count()) // max(1, self._request.cpus)
        if machine and self._request.gpus and not self._request.gpu_mem:
            return min(room, len(machine.cards) // self._request.gpus)
        return room

    def configure(self, n_jobs: int = -1, parallel: Any = None, **settings: Any) -> int:
        """Hands each Parallel a copy of its own, since those in one ``parallel_config`` may run at the same time."""
        if self._parallel is not parallel:
            own = copy.copy(self)
            own._parallel, own._batches = parallel, None
            raise FallbackToBackend(own)
        self._settings, self._n_jobs = settings, n_jobs
        if n_jobs == 1:
            if self._options:
                warnings.warn(
                    f"with n_jobs=1 joblib makes the calls in this process, without {', '.join(self._options)}; "
                    "for jobs on the spool, write n_jobs=-1",
                    stacklevel=4,
                )
            return 1
        machine = self._machine()
        self._caller = caller = CallingJob.find(self._spool, machine) if machine else None
        if caller and caller.leaves_no_room():
            caller.check_can_run_batches()
            workers = caller.workers if n_jobs < 0 else min(n_jobs, caller.workers)
            if workers > 1:
                threads = self.inner_max_num_threads or max(1, self._request.cpus)
                parallel.n_jobs = workers
                raise FallbackToBackend(LokyBackend(nesting_level=self.nesting_level, inner_max_num_threads=threads))
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        at_once = self._n_jobs if self._n_jobs > 0 else max(1, self._room() + 1 + self._n_jobs)
        spool = self._open(None if self._n_jobs == -1 else at_once)
        if threads := self.inner_max_num_threads:
            spool = spool.options(env=dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(threads)))
        values = SharedValues(*(self._settings.get(key) for key in ("temp_folder", "max_nbytes", "mmap_mode")))
        self._batches, self._batch_size = Batches(spool, values, self._caller), 1

    def submit(self, func: Any, callback: Callable[[Future[BatchResult]], None]) -> Future[BatchResult]:
        assert self._batches
        return self._batches.add(func, callback)

    def retrieve_result_callback(self, out: Future[BatchResult]) -> list[Any]:
        """Returns a batch's values. Its time in the job sizes the next, since joblib's own includes the queue's."""
        values, seconds = out.result()
        fitting = int(_BATCH_SECONDS * len(values) / max(seconds, 1e-6))
        self._batch_size = max(1, min(fitting, max(self._batch_size, _MOST_GROWTH * len(values))))
        return list(values)

    def compute_batch_size(self) -> int:
        return self._batch_size

    def stop_call(self) -> None:
        if self._batches:
            self._batches.close()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.stop_call()
