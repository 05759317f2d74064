"""Joins, measures, empties and removes an attempt's cgroup, once the daemon has made it."""

from __future__ import annotations

import contextlib
import os
import signal

from ..protocol import Cgroup
from . import procfs
from .kernel_files import read, try_write, write

_JOIN_FILE = {1: "tasks", 2: "cgroup.procs"}
_V1_MEMORY = ("total_rss", "total_cache", "total_shmem", "total_mapped_file")


def folders(group: Cgroup) -> list[str]:
    return list(dict.fromkeys(filter(None, group[1:])))


def counter(text: str, key: str) -> int:
    """Returns one number from a file that has a key and a number on each line, or 0 if it is not there."""
    return int(f"\n{text}".partition(f"\n{key} ")[2].partition("\n")[0] or 0)


def join_files(group: Cgroup) -> list[str]:
    """Returns the files that a process with one thread writes to in order to join the cgroup.

    On v1 they move a single thread, which avoids a kernel lock that would block every fork on the machine.
    """
    return [f"{folder}/{_JOIN_FILE[group.version]}" for folder in folders(group)]


def join(group: Cgroup) -> None:
    for folder in folders(group):
        write(folder, _JOIN_FILE[group.version], 0)


def members(group: Cgroup) -> list[int]:
    below = (folder for top in folders(group) for folder, _, _ in os.walk(top))
    return sorted({int(pid) for folder in below for pid in read(folder, "cgroup.procs").split()} - {0})


def kill(group: Cgroup) -> None:
    """Kills every process in the cgroup. It forbids new ones first, so that forking cannot outrun it."""
    try_write(group.pids, "pids.max", 0)
    try_write(group.pids, "cgroup.kill", 1)
    procfs.send(members(group), signal.SIGKILL)


def remove(group: Cgroup) -> bool:
    """Removes the cgroup, and returns whether it is gone. It cannot go while it holds a process."""
    is_gone = True
    for top in folders(group):
        try:
            os.rmdir(top)
        except FileNotFoundError:
            pass
        except OSError:
            for folder, _, _ in os.walk(top, topdown=False):  # a job of root's may have made groups of its own
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            is_gone = is_gone and not os.path.exists(top)
    return is_gone


def peak_file(group: Cgroup) -> str:
    return f"{group.memory}/{'memory.max_usage_in_bytes' if group.version == 1 else 'memory.peak'}"


def memory_limit(group: Cgroup) -> int | None:
    limit = read(group.memory, "memory.limit_in_bytes" if group.version == 1 else "memory.max")
    return int(limit) if limit.isdecimal() and int(limit) < 2**62 else None


def memory_in_use(group: Cgroup) -> int:
    """Returns the bytes that the job has now and that the kernel cannot drop."""
    private, _, shared, _ = _memory_stat(group)
    return private + shared


def _memory_stat(group: Cgroup) -> list[int]:
    """Returns the private, cached, shared and mapped bytes."""
    text = read(group.memory, "memory.stat")
    return [
        counter(text, key) for key in (_V1_MEMORY if group.version == 1 else ("anon", "file", "shmem", "file_mapped"))
    ]


def refused_forks(group: Cgroup) -> bool:
    return counter(read(group.pids, "pids.events"), "max") > 0


def cpu_seconds(group: Cgroup) -> float:
    if group.version == 1:
        return int(read(group.cpu, "cpuacct.usage") or 0) / 1e9
    return counter(read(group.cpu, "cpu.stat"), "usage_usec") / 1e6


class PeakMemory:
    """Estimates a job's peak memory without the page cache, from samples of its cgroup.

    The kernel's own peak counts the page cache, so a job that reads a large file would seem to need all of it.
    """

    def __init__(self, group: Cgroup) -> None:
        self._group = group
        self._most_used = self._most_cached = self._most_mapped = 0

    def sample(self) -> None:
        private, cached, shared, mapped = _memory_stat(self._group)
        self._most_used = max(self._most_used, private + shared)
        self._most_cached = max(self._most_cached, cached - shared)
        self._most_mapped = max(self._most_mapped, mapped)

    def final(self, met_limit: bool, largest_process: int = 0, peak: int | None = None) -> int:
        """Returns the estimate, in bytes, once the job has ended. ``peak`` replaces the kernel's for a reused cgroup.

        A burst between two samples shows in the kernel's peak or, if the cache grew later, in the size of the largest
        process. A job that was killed at its own limit had that much, which matters where the kernel keeps no peak.
        """
        self.sample()
        group = self._group
        peak = int(read(*os.path.split(peak_file(group))) or 0) if peak is None else peak
        if met_limit:
            return max(self._most_used, peak or memory_limit(group) or 0)
        process = min(largest_process, peak or largest_process) - self._most_mapped
        return max(self._most_used, peak - self._most_cached, process)
