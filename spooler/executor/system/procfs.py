"""Identifies, lists, signals and measures processes through /proc."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..protocol import Process

_PF_EXITING, _PF_FORKNOEXEC = 4, 0x40
_WHOLE = (b"RssAnon", b"RssShmem", b"VmSwap")
_PROPORTIONAL = (b"Pss_Anon", b"Pss_Shmem", b"SwapPss")


def _stat(pid: int, count: int = 20) -> list[bytes] | None:
    """Returns so many of the fields of /proc/PID/stat that follow the name, or None if the process has ended."""
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            fields = os.read(descriptor, 24 * count).rpartition(b")")[2].split(None, count)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    # A process whose first thread has ended looks like a zombie while its other threads run on.
    return fields if fields and (fields[0] not in b"ZX" or int(fields[17]) > 1) else None


def identify(pid: int) -> Process | None:
    fields = _stat(pid)
    return Process(pid, int(fields[19])) if fields else None


def is_alive(process: Process) -> bool:
    return identify(process.pid) == process


def started_at(process: Process) -> float:
    """Returns when a process started, by the monotonic clock."""
    return time.monotonic() - (time.clock_gettime(time.CLOCK_BOOTTIME) - process.start / os.sysconf("SC_CLK_TCK"))


class Facts(NamedTuple):
    """Where a process stands among the others."""

    process: Process
    parent: int
    group: int
    session: int
    has_terminal: bool
    is_fork: bool
    """True if it still runs the program of the process that forked it."""


def facts_of(pid: int) -> Facts | None:
    if not (fields := _stat(pid)):
        return None
    parent, group, session, terminal = map(int, fields[1:5])
    is_fork = bool(int(fields[6]) & _PF_FORKNOEXEC)
    return Facts(Process(pid, int(fields[19])), parent, group, session, bool(terminal), is_fork)


def is_exiting(process: Process) -> bool:
    """Tells whether a process has ended or is about to. Its parent hears of that only once its memory is freed."""
    fields = _stat(process.pid)
    return not fields or int(fields[19]) != process.start or bool(int(fields[6]) & _PF_EXITING)


def child_waited_for(pid: int) -> int | None:
    """Returns the pid for which a process is blocked in ``waitpid``, if it is and the kernel tells."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        with open(f"/proc/{pid}/wchan") as file:
            if not file.read().startswith("do_wait"):
                return None
        with open(f"/proc/{pid}/syscall") as file:
            return int(file.read().split()[1], 16)
    return None


def is_stuck_dying(pid: int) -> bool:
    """Tells whether a process has been killed or is exiting, but is frozen or in an uninterruptible wait."""
    fields = _stat(pid, 29)
    if fields and fields[0] == b"Z":  # only its first thread has ended
        with contextlib.suppress(OSError):
            threads = map(int, os.listdir(f"/proc/{pid}/task"))
            return any(_is_stuck(_stat(thread, 29)) for thread in threads)
    return _is_stuck(fields)


def _is_stuck(fields: list[bytes] | None) -> bool:
    if not fields or fields[0] != b"D":
        return False
    flags, pending = int(fields[6]), int(fields[28])
    return bool(flags & _PF_EXITING or pending & 1 << (signal.SIGKILL - 1))


def children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        fields = _stat(int(name)) if name.isdigit() else None
        if fields:
            children.setdefault(int(fields[1]), []).append(int(name))
    return children


def descendants(root: int, children: dict[int, list[int]] | None = None) -> list[int]:
    """Lists the descendants of ``root``, parents first, so that a parent is signalled before it sees a child die."""
    children = children_by_parent() if children is None else children
    found = [root]
    for pid in found:
        found += children.pop(pid, ())
    return found[1:]


def send(pids: Iterable[int], *signals: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            for number in signals:
                os.kill(pid, number)


def memory_of(pids: Sequence[int]) -> int:
    """Returns the bytes of memory that these processes use, counted as a cgroup would.

    Shared pages count once. Mapped files do not count, since the kernel can drop them.
    """
    alone = len(pids) == 1  # then there is nothing to share, and no need to walk its pages
    source, keys = ("status", _WHOLE) if alone else ("smaps_rollup", _PROPORTIONAL)
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/{source}", "rb") as file:
            fields = dict(line.partition(b":")[::2] for line in file)
            found = keys if all(key in fields for key in keys) else (b"Pss", b"VmRSS")  # an older kernel
            total += sum(int(fields[key].split()[0]) << 10 for key in found if key in fields)
    return total
