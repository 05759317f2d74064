"""Measures the CPUs, memory and disk space of this machine, as far as this process may use them."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from spooler.host import cgroups

_JOBS_SHARE_OF_MEMORY = 0.95  # the kernel, the daemon and the launchers need some too


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def usable_cpus() -> int:
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores, int(cgroups.cpu_limit() or cores)))


def usable_memory() -> int:
    total = psutil.virtual_memory().total
    return int(min(total, cgroups.memory_limit() or total) * _JOBS_SHARE_OF_MEMORY) >> 20 << 20


def cores_idle_first() -> tuple[int, ...]:
    """Returns our cores, with those that were busy since the last call at the end.

    That keeps jobs off the cores to which other spools have pinned theirs.
    """
    loads = dict(enumerate(psutil.cpu_percent(percpu=True)))
    return tuple(sorted(os.sched_getaffinity(0), key=lambda core: (loads.get(core, 0) > 50, core)))


def move_to_cores(cores: Sequence[int]) -> None:
    """Moves this thread to one of these cores now, and leaves it free to move on."""
    own = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):  # a job may have no cores, or none that this thread may use
        os.sched_setaffinity(0, own.intersection(cores))
        os.sched_setaffinity(0, own)


def free_disk(path: Path) -> int:
    found = os.statvfs(path)
    return found.f_bavail * found.f_frsize
