"""What this machine has."""

import functools
import os
from pathlib import Path


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))
