"""Tells whether the kernel has killed a part of a job for memory, and what it was that ran out."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys

from .. import protocol
from ..protocol import Cgroup
from . import cgroup
from .kernel_files import read, write

V1_CONTROL = "cgroup.event_control"
"""The file through which a listener is added to a v1 group. Recent kernels let only its owner write to it."""

_eventfd = ctypes.CDLL(None).eventfd


class OomWatch:
    """Reads the kernel's counters for one attempt's cgroup. The owner calls ``cause`` at intervals, and then ``close``.

    Cgroup v2 counts the times that a group ran out at its own limit. Cgroup v1 counts only the times that it touched
    the limit, which reading a large file does too. But v1 announces each time that a group runs out, to that group and
    to all below it. So the job's own limit is the cause if its group has heard more announcements than the parent has.
    Listening begins at the first look, so that a short job does not pay for it.

    If no group has run out, the machine has.
    """

    def __init__(self, group: Cgroup) -> None:
        self._group = group
        self._cause = ""
        self._heard: dict[int, int] = {}
        """Under v1, the announcements that each eventfd has had: first the job's group's, then the parent's."""
        self._times_above: list[int] = []
        """How often the groups above had run out at the last two looks. A look can fall between a count and a kill."""

    def cause(self, is_over: bool = False) -> str:
        """Returns ``MEMORY``, ``SPOOL_MEMORY`` or ``MACHINE_MEMORY``, or "" while nothing has been killed."""
        if not self._cause and self._has_killed():
            own, above = self._times_run_out() if self._heard or self._group.version == 2 else self._limits_touched()
            is_above = above > (self._times_above[0] if self._times_above else 0)
            self._cause = protocol.MEMORY if own else protocol.SPOOL_MEMORY if is_above else protocol.MACHINE_MEMORY
        elif not self._cause and not is_over:
            if self._group.version == 1 and not self._times_above:
                self._listen()
            self._times_above = [*self._times_above[-1:], self._times_run_out()[1]]
        return self._cause

    def close(self) -> None:
        while self._heard:
            os.close(self._heard.popitem()[0])

    def _has_killed(self) -> bool:
        name = "memory.oom_control" if self._group.version == 1 else "memory.events"
        return cgroup.counter(read(self._group.memory, name), "oom_kill") > 0

    def _listen(self) -> None:
        try:
            for folder in (self._group.memory, os.path.dirname(self._group.memory)):
                self._heard[_listener_for(folder)] = 0
        except OSError:
            self.close()
        if self._has_killed():
            self.close()  # it came too early to be heard

    def _times_run_out(self) -> tuple[int, int]:
        """How often the job's group has run out at its own limit, and how often the groups above it have at theirs."""
        folder = self._group.memory
        if self._group.version == 2:
            above = sum(cgroup.counter(read(each, "memory.events.local"), "oom") for each in _above(folder))
            return cgroup.counter(read(folder, "memory.events"), "oom"), above
        for listener in self._heard:  # the parent's is read last, since the kernel tells it first
            with contextlib.suppress(BlockingIOError):
                self._heard[listener] += int.from_bytes(os.read(listener, 8), sys.byteorder)
        heard, above = self._heard.values() or (0, 0)
        return max(0, heard - above), above

    def _limits_touched(self) -> tuple[int, int]:
        """Stands in for ``_times_run_out`` under v1 with no listeners."""
        return _has_touched_limit(self._group.memory), any(map(_has_touched_limit, _above(self._group.memory)))


def _above(folder: str) -> list[str]:
    """The cgroups that hold this one."""
    parent = os.path.dirname(folder)
    return [parent, *_above(parent)] if parent != folder and os.path.exists(f"{parent}/cgroup.procs") else []


def _has_touched_limit(folder: str) -> bool:
    names = ("failcnt", "memsw.failcnt", "max_usage_in_bytes", "limit_in_bytes")
    touches, touches_with_swap, peak, limit = (int(read(folder, f"memory.{name}") or 0) for name in names)
    return bool(touches or touches_with_swap or peak >= limit > 0)


def _listener_for(folder: str) -> int:
    """Returns an eventfd that counts the times that this v1 group, or one above it, runs out of memory."""
    listener: int = _eventfd(0, os.O_CLOEXEC | os.O_NONBLOCK)  # Python 3.9 has no os.eventfd
    if listener < 0:
        raise OSError("no eventfd")
    try:
        with open(f"{folder}/memory.oom_control", "rb") as control:
            write(folder, V1_CONTROL, f"{listener} {control.fileno()}")
    except OSError:
        os.close(listener)
        raise
    return listener
