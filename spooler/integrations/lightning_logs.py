"""Gives each Lightning ``Trainer`` in a job a callback that records where its ``CSVLogger`` writes.

Lightning calls ``callbacks`` by an entry point, wherever Spooler is installed beside it. So this module must import
quickly, never raise, and change nothing that a script can have seen. Installed copies name it, so it must not move.
Outside a job it does nothing.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any


def callbacks(package: str = "lightning.pytorch") -> list[object]:
    with contextlib.suppress(Exception):  # a Lightning that is unlike those known
        if os.environ.get("SPOOL_JOB_DIR") and package in sys.modules:
            return [_callback(package)]
    return []


def callbacks_for_old_name() -> list[object]:
    return callbacks("pytorch_lightning")


def _callback(package: str) -> object:
    return _callback_class(package)()


@functools.cache
def _callback_class(package: str) -> type:
    """Makes the class, whose base must come from the package that the Trainer is of."""
    import importlib

    from spooler.executor.injob import job_folder, lightning_claims

    lightning = importlib.import_module(package)
    _reserve_versions(lightning)

    def for_each_logger(trainer: Any, action: Callable[[Any], object]) -> None:
        with contextlib.suppress(Exception):  # as on a full disk, which only costs the job its row in a table
            for logger in trainer.loggers if trainer.is_global_zero else ():
                if isinstance(logger, lightning.loggers.CSVLogger) and _is_local(logger):
                    action(logger)

    def save_copy(logger: Any) -> None:
        logger.save()  # Lightning does so too, but only after the last hook
        lightning_claims.save_copy(logger.log_dir)

    class RecordLogFolder(lightning.Callback):  # type: ignore[name-defined,misc]
        """Claims the folders of the Trainer's CSV loggers for this job. It has no state, so checkpoints lack it."""

        def setup(self, trainer: Any, *_: object, **__: object) -> None:
            for_each_logger(trainer, lambda logger: lightning_claims.claim(job_folder.folder(), logger.log_dir))

        def teardown(self, trainer: Any, *_: object, **__: object) -> None:
            for_each_logger(trainer, save_copy)

        on_exception = teardown

        def __reduce__(self) -> tuple[Any, ...]:
            return _callback, (package,)  # ddp_spawn pickles the Trainer

    return RecordLogFolder


def _reserve_versions(lightning: Any) -> None:
    """Makes a ``CSVLogger`` that is about to choose its own ``version_N`` take a number that no other run has.

    Tasks that start together can pick the same number, and in snapshots they always would. A version that the script
    has given, or has already read, stays as it is. Lightning has no hook for this.
    """
    from spooler.executor.injob import lightning_claims

    choose = lightning.loggers.CSVLogger._get_next_version

    def choose_and_reserve(logger: Any) -> int:
        version: int = choose(logger)
        with contextlib.suppress(Exception):
            if lightning.utilities.rank_zero_only.rank == 0 and _is_local(logger):
                return lightning_claims.reserve(logger.root_dir, version)
        return version

    lightning.loggers.CSVLogger._get_next_version = choose_and_reserve


def _is_local(logger: Any) -> bool:
    """Whether the logger's folder is a plain path. Lightning also takes URLs, and expands a tilde."""
    return not re.match(r"~|[\w+.-]+:[:/]", logger.root_dir)
