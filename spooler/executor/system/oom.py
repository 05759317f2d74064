"""Tells whether the kernel has killed a part of a job for memory, and whether the job's own limit was the cause."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys

from .. import protocol
from ..protocol import Cgroup
from . import cgroup
from .kernel_files import read, write


class OomWatch:
    """Reads the kernel's counters for one attempt's cgroup. The owner calls ``cause`` at intervals, and then ``close``.

    Cgroup v2 counts the times that a group ran out at its own limit. Cgroup v1 counts only the times that it touched
    the limit, which reading a large file does too. But v1 announces each time that a group runs out, to that group and
    to all below it. So the job's own limit is the cause if its group has heard more announcements than the parent has.
    Listening begins at the first look, so that a short job does not pay for it.
    """

    def __init__(self, group: Cgroup) -> None:
        self._group = group
        self._cause = ""
        self._listeners: list[int] | None = None
        """Under v1, an eventfd for the parent and one for the job's group. It is empty if the kernel refused them."""

    def cause(self, is_over: bool = False) -> str:
        """Returns ``protocol.MEMORY`` or ``protocol.MACHINE_MEMORY``, or "" while nothing has been killed."""
        if self._cause:
            return self._cause
        is_v1 = self._group.version == 1
        counters = read(self._group.memory, "memory.oom_control" if is_v1 else "memory.events")
        if cgroup.counter(counters, "oom_kill"):
            is_own = self._ran_out_under_v1() if is_v1 else cgroup.counter(counters, "oom")
            self._cause = protocol.MEMORY if is_own else protocol.MACHINE_MEMORY
        elif is_v1 and self._listeners is None and not is_over:
            self._listen()
        return self._cause

    def close(self) -> None:
        while self._listeners:
            os.close(self._listeners.pop())

    def _listen(self) -> None:
        self._listeners = []
        try:
            for folder in (os.path.dirname(self._group.memory), self._group.memory):
                self._listeners.append(_listener_for(folder))
        except OSError:
            self.close()
        if cgroup.counter(read(self._group.memory, "memory.oom_control"), "oom_kill"):
            self.close()  # it came too early to be heard

    def _ran_out_under_v1(self) -> bool:
        """With no listeners, it goes by whether the job has ever touched its limit."""
        if self._listeners:
            own, parents = map(_times_heard, reversed(self._listeners))  # the kernel tells the parent first
            return own > parents
        folder, limit = self._group.memory, cgroup.memory_limit(self._group)
        touches = (int(read(folder, name) or 0) for name in ("memory.failcnt", "memory.memsw.failcnt"))
        return any(touches) or bool(limit and int(read(folder, "memory.max_usage_in_bytes") or 0) >= limit)


def _listener_for(folder: str) -> int:
    """Returns an eventfd that counts the times that this v1 group, or one above it, runs out of memory."""
    listener: int = ctypes.CDLL(None).eventfd(0, os.O_CLOEXEC | os.O_NONBLOCK)  # Python 3.9 has no os.eventfd
    if listener < 0:
        raise OSError("no eventfd")
    try:
        with open(f"{folder}/memory.oom_control", "rb") as control:
            write(folder, "cgroup.event_control", f"{listener} {control.fileno()}")
    except OSError:
        os.close(listener)
        raise
    return listener


def _times_heard(listener: int) -> int:
    with contextlib.suppress(BlockingIOError):
        return int.from_bytes(os.read(listener, 8), sys.byteorder)
    return 0
