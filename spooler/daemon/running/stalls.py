"""Finds out from /proc why a running attempt does not get on: it lacks room, moves its files, or cannot be killed.

The job cannot report these itself, since no message can be written to a full disk. The job's owner chooses the names
that this reads, so nothing may follow from them that harms another user.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from spooler.executor.protocol import LAUNCHER_NAME, Process, Record
from spooler.executor.system import disk, kernel_files, procfs


class Cause(Enum):
    """What holds an attempt up."""

    NO_ROOM_TO_START = auto()
    NO_ROOM_TO_END = auto()  # its work is done, and its result or its ending is still to be written
    DELIVERING = auto()  # it has ended, and its launcher moves the files from its snapshot's copy
    UNKILLABLE = auto()


class Stall(NamedTuple):
    """A cause, and the process that has it."""

    cause: Cause
    pid: int


def find(record: Record, list_pids: Callable[[], Iterable[int]]) -> Stall | None:
    """Lists all of the attempt's processes only if the first has ended or is being killed."""
    if not (first := record.started):
        return None
    name, launcher_waits = _name(first), _name(record.launcher) == disk.WAITS_FOR_ROOM
    if name is None or procfs.is_stuck_dying(first.pid):
        if stuck := next(filter(procfs.is_stuck_dying, list_pids()), None):
            return Stall(Cause.UNKILLABLE, stuck)
        if launcher_waits:
            return Stall(Cause.NO_ROOM_TO_END, first.pid)
        return Stall(Cause.DELIVERING, first.pid) if record.ending and not record.delivery else None
    if name == disk.WAITS_TO_START or (name == LAUNCHER_NAME and launcher_waits):  # see launcher/handover.py
        return Stall(Cause.NO_ROOM_TO_START, first.pid)
    return Stall(Cause.NO_ROOM_TO_END, first.pid) if name == disk.WAITS_FOR_ROOM else None


def _name(process: Process | None) -> str | None:
    """The name of a process that is alive."""
    return kernel_files.read(f"/proc/{process.pid}", "comm") if process and procfs.is_alive(process) else None
