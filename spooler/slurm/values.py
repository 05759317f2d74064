"""Writes times, sizes and this machine's name as Slurm's commands print them."""

import math
import os
import time

from spooler.model.status import Request, seconds_of

NULL = "(null)"


def node_name() -> str:
    return os.uname().nodename.partition(".")[0]


def moment(when: str | float | None, if_none: str) -> str:
    """Returns a timestamp, or seconds since the epoch, as local time."""
    if when is None:
        return if_none
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(seconds_of(when) if isinstance(when, str) else when))


def duration(seconds: float | None) -> str:
    """Returns ``00:02:27`` or ``1-00:02:27``, as sacct and scontrol write it. None is no limit."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(int(seconds), 86400)
    return f"{days}-" * bool(days) + f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def short_duration(seconds: float | None) -> str:
    """Returns ``2:27``, ``1:02:27`` or ``1-00:02:27``, as squeue writes it."""
    return duration(seconds).removeprefix("00:").removeprefix("0")


def memory(size: int | None) -> str:
    """Returns a size in the largest unit from M up that keeps it whole. No limit is 0, as in ``--mem=0``."""
    amount, units = math.ceil((size or 0) / 2**20), "MGT"
    while amount and not amount % 1024 and units[1:]:
        amount, units = amount // 1024, units[1:]
    return f"{amount}{units[0]}" if amount else "0"


def resources(request: Request) -> list[str]:
    """Returns the items of a list of trackable resources, in squeue's order."""
    mem, gpus = request.mem and f"mem={memory(request.mem)}", request.gpus and f"gres/gpu={request.gpus}"
    return [item for item in (f"cpu={request.cpus}", mem, "node=1", f"billing={request.cpus}", gpus) if item]
