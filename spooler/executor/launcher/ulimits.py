"""Gives a job its soft limits on open files and locked memory. The hard limits stay, since the launcher is reused.

The launcher sets them on itself, and only when they change, so that a job inherits them at no cost.
"""

from __future__ import annotations

import resource

from ..protocol import UNLIMITED, Launch

_LAUNCHERS_FILES = 128


class InheritedLimits:
    """The soft limits of a launcher, which follow those of the job that it is about to start."""

    def __init__(self) -> None:
        self._last: tuple[int, int | None] | None = None

    def set_for(self, launch: Launch) -> None:
        if self._last == (wanted := (launch.open_files, launch.locked_memory)):
            return
        self._last = wanted
        _set_soft(resource.RLIMIT_NOFILE, max(launch.open_files, _LAUNCHERS_FILES))
        if launch.locked_memory is not None:
            _set_soft(resource.RLIMIT_MEMLOCK, launch.locked_memory)


def lower_in_job(launch: Launch) -> None:
    """In the job's own process, sets what it could not inherit."""
    if launch.open_files < _LAUNCHERS_FILES:
        _set_soft(resource.RLIMIT_NOFILE, launch.open_files)


def _set_soft(limit: int, value: int) -> None:
    hard = resource.getrlimit(limit)[1]
    most = UNLIMITED if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(limit, (value if value < most else hard, hard))
