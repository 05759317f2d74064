"""The API for code inside a job: its folder, checkpoints, metrics and logs, and whether it has been told to stop.

Outside a job the same code works on ``./spool-local``. Like the executor, this runs under the job's interpreter (Python
3.9 and newer) and needs only the standard library.
"""

from __future__ import annotations

import operator
import sys
from typing import TYPE_CHECKING, Any, SupportsFloat, SupportsIndex

from .executor import term as _term

# The names are private, so that current.metrics and current.checkpoints do not look like part of the interface.
from .executor.injob import best_checkpoint as _best
from .executor.injob import checkpoints as _checkpoints
from .executor.injob import job_folder as _job_folder
from .executor.injob import metrics as _metrics

if TYPE_CHECKING:
    from logging import Logger
    from pathlib import Path

__all__ = ["dir", "load_checkpoint", "log_metrics", "logger", "save_checkpoint", "stopping"]

dir: Path
"""The job's folder, which every attempt shares."""

stopping: bool
"""True once SIGTERM has arrived. After the main thread has first read it, SIGTERM no longer ends the process."""


def save_checkpoint(
    obj: object,
    step: SupportsIndex | None = None,
    *,
    minimize: SupportsFloat | None = None,
    maximize: SupportsFloat | None = None,
) -> Path:
    """Pickle ``obj`` into ``checkpoints/``, whole or not at all, and return the file. The newest three are kept.

    Give a score, as ``minimize=loss`` or ``maximize=accuracy``, to also keep the best of all attempts as ``best.pkl``.
    """
    folder, score = _job_folder.folder(), _best.score_of(minimize, maximize)
    # A job that resumes from this checkpoint after a power cut will not log the earlier rows again.
    _metrics.sync(folder)
    return _checkpoints.save(folder, obj, _step_number(step), score)


def load_checkpoint(step: SupportsIndex | None = None, *, best: bool = False) -> Any:
    """Return what was saved last, or None if nothing was.

    With ``step``, return that step's checkpoint, and with ``best`` the one with the best score. If there is no such
    checkpoint, raise FileNotFoundError.
    """
    _term.catch_if_mentioned(sys._getframe().f_back)
    return _checkpoints.load(_job_folder.folder(), _step_number(step), best)


def log_metrics(step: SupportsIndex | None = None, **values: object) -> None:
    """Add a row to ``metrics.csv``. If ``step`` is left out, it is the last row's plus one."""
    _metrics.log(_job_folder.folder(), _step_number(step), values)


def logger(name: str | None = None) -> Logger:
    """Return the named logger, by default the root, set up to write to the job's ``all.log`` and ``err.log`` too."""
    from .executor.injob import joblog  # importing logging is slow, and registers hooks

    return joblog.attach(name)


def _step_number(step: SupportsIndex | None) -> int | None:
    try:
        return None if step is None else int(operator.index(step))
    except TypeError:
        raise TypeError(f"step = {step!r:.80} is not an integer; count batches or epochs, or leave it out") from None


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "dir":
            return _job_folder.folder()
        if name == "stopping":
            return _term.stopping_for(sys._getframe(1))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
