"""Tells apart what each task uses of a cgroup in which a lease's tasks run one after another."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from ..protocol import Cgroup
from . import cgroup

SPARE_MEMORY = 8 << 20
"""How much such a cgroup gets on top of the tasks' limit, for the runner and for what earlier tasks have left cached.

It is used again only while it holds less than this, so every task has all that it asked for.
"""
_BATCH = 256 << 10  # the kernel counts a cgroup's memory in steps of this size
_FILES = {
    1: ("memory.usage_in_bytes", "memory.oom_control", "cpuacct.usage"),
    2: ("memory.current", "memory.events", "cpu.stat"),
}


class Baseline(NamedTuple):
    """The cgroup's counters just before a task starts."""

    cpu_seconds: float = 0.0
    memory: int = 0
    old_peak: int = 0
    """The peak of the earlier tasks, if the kernel cannot forget it. Under v2 it can from Linux 6.12 on."""


class ReusedCgroup:
    """The cgroup's counters, held open, since they are read for each task.

    The launcher opens them before it forks the runner. Under v2, a reset of the peak holds only for that open file.
    """

    def __init__(self, group: Cgroup) -> None:
        self._is_v1 = group.version == 1
        memory, kills, cpu = _FILES[group.version]
        self._memory, self._kills = _open(f"{group.memory}/{memory}"), _open(f"{group.memory}/{kills}")
        self._cpu, self._refusals = _open(f"{group.cpu}/{cpu}"), _open(f"{group.pids}/pids.events")
        self._peak = _open(cgroup.peak_file(group), os.O_RDWR)
        if self._peak is None:
            self._peak = _open(cgroup.peak_file(group))

    def close(self) -> None:
        for descriptor in (self._memory, self._kills, self._cpu, self._refusals, self._peak):
            if descriptor is not None:
                os.close(descriptor)

    def begin(self) -> Baseline:
        """Starts the measuring of a task."""
        cpu = _read(self._cpu)
        cpu_seconds = int(cpu or 0) / 1e9 if self._is_v1 else cgroup.counter(cpu, "usage_usec") / 1e6
        old_peak = 0
        if self._peak is not None:
            try:
                os.write(self._peak, b"0")
            except OSError:
                old_peak = int(_read(self._peak))
        return Baseline(cpu_seconds, self.memory(), old_peak)

    def memory(self) -> int:
        return int(_read(self._memory) or 0)

    def peak(self, since: Baseline, largest_process: int) -> int:
        """Returns the most memory that the task has added to the cgroup, or 0 if the kernel keeps no peak."""
        if not (peak := int(_read(self._peak) or 0)):
            return 0
        added = max(peak - since.memory, _BATCH)
        return added if peak > since.old_peak else min(added, largest_process or added)

    def is_as_new(self) -> bool:
        """Tells whether the tasks so far have met no limit, and have left so little that another may follow."""
        return (
            0 < self.memory() < SPARE_MEMORY
            and not cgroup.counter(_read(self._kills), "oom_kill")
            and not cgroup.counter(_read(self._refusals), "max")
        )


def _open(path: str, flags: int = os.O_RDONLY) -> int | None:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return os.open(path, flags)
    return None


def _read(descriptor: int | None) -> str:
    return "" if descriptor is None else os.pread(descriptor, 400, 0).decode()
