"""Gives each Lightning ``Trainer`` in a job a callback that records where its ``CSVLogger`` writes.

Lightning calls ``callbacks`` by an entry point, wherever Spooler is installed beside it, so this module must import
quickly and never raise. Installed copies name it, so it must not move. Outside a job it adds nothing.
"""

import contextlib
import functools
import importlib
import os
import sys
from typing import Any

_MOST_MOVES = 20


def callbacks(package: str = "lightning.pytorch") -> list[object]:
    return [_callback(package)] if os.environ.get("SPOOL_JOB_DIR") else []


def callbacks_for_old_name() -> list[object]:
    return callbacks("pytorch_lightning")


def _callback(package: str) -> object:
    return _callback_class(package)()


@functools.cache
def _callback_class(package: str) -> type:
    """Makes the class, whose base must come from the package that the Trainer is of."""
    lightning = importlib.import_module(package)

    class RecordLogFolder(lightning.Callback):  # type: ignore[name-defined,misc]
        """Claims the folders of the Trainer's CSV loggers for this job. It changes nothing in the training."""

        def setup(self, trainer: Any, pl_module: object, stage: str | None = None) -> None:
            for logger in trainer.loggers if trainer.is_global_zero else ():
                if isinstance(logger, lightning.loggers.CSVLogger):
                    with contextlib.suppress(OSError):  # the folder is a URL, or the disk is full
                        _claim(logger)

        def __reduce__(self) -> tuple[Any, ...]:
            return _callback, (package,)  # ddp_spawn pickles the Trainer

    return RecordLogFolder


def _claim(logger: Any) -> None:
    """Claims the logger's folder. If another job has that numbered version, the logger first moves on.

    Tasks that start together often pick the same number, and would then mix their metrics and their checkpoints.
    Lightning has no public way to choose again.
    """
    from spooler.executor.injob import job_folder, lightning_claims

    can_move = isinstance(logger.version, int) and {"_version", "_experiment"} <= vars(logger).keys()
    for moves in range(_MOST_MOVES + 1):
        if lightning_claims.claim(job_folder.folder(), logger.log_dir, only_if_free=can_move and moves < _MOST_MOVES):
            return
        taken, logger._version, logger._experiment = logger.log_dir, None, None
        print(f"spooler: another job logs to {taken}, so this one uses {logger.experiment.log_dir}", file=sys.stderr)
