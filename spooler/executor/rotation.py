"""Keeping a job's log within its size while the job holds it open, and reading such a log.

The log's older part moves to ``LOG.1``, replacing what was there. ``.LOG.offset`` counts the bytes that have left the
log so far, so that a reader can keep its place. A lock on the log keeps readers out while the three change.

Where the log is a link to a file that held something before the job began, the offset is minus that file's size then.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import stat
import time
from typing import BinaryIO

from . import disk

_COLLAPSE_RANGE = 0x08
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]


def files(log: str) -> tuple[str, str, str]:
    """The log, its older part, and its offset."""
    folder, name = os.path.split(log)
    return log, f"{log}.1", os.path.join(folder, f".{name}.offset")


def size(log: str) -> int:
    """0 for a link, which leads to a file of the user's own."""
    try:
        found = os.lstat(log)
    except OSError:
        return 0
    return found.st_size if stat.S_ISREG(found.st_mode) else 0


def offset(log: str) -> int:
    try:
        with open(os.open(files(log)[2], os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return int(file.read(30))
    except (OSError, ValueError, TypeError):
        return 0


def set_offset(log: str, count: int) -> None:
    disk.replace(files(log)[2], lambda file: file.write(str(count).encode()), synced=False)


def dropped(log: str) -> int:
    """How many of the oldest bytes are gone for good."""
    return max(0, offset(log) - size(files(log)[1]))


def rotate(log: str, limit: int) -> None:
    """On a full disk this does nothing, and can be tried again."""
    with contextlib.suppress(OSError), open(log, "r+b", buffering=0) as live:
        found = os.fstat(live.fileno())
        cut = (found.st_size - 1) // found.st_blksize * found.st_blksize or found.st_size
        total = offset(log)

        def move(target: BinaryIO) -> None:
            nonlocal total
            # A poll is late by some bytes, which are kept; but a flood must not outrun the copying.
            _copy(live, target, 0 if cut <= 2 * limit else cut - limit, cut)
            _lock(live, fcntl.LOCK_EX)
            if _fallocate(live.fileno(), _COLLAPSE_RANGE, 0, cut) == 0:  # ext4 and XFS: no write can slip between
                total += cut
            else:
                total += _copy(live, target, cut, min(os.fstat(live.fileno()).st_size, cut + limit))
                total += cut
                live.truncate(0)

        disk.replace(files(log)[1], move, synced=False)
        set_offset(log, total)


def _copy(source: BinaryIO, target: BinaryIO, start: int, end: int) -> int:
    position = start
    while position < end and (sent := os.sendfile(target.fileno(), source.fileno(), position, end - position)):
        position += sent
    return position - start


def _lock(file: BinaryIO, how: int) -> None:
    """Goes on without it after a while, so that a suspended reader or a job's own lock stops nothing."""
    for _ in range(20 if how == fcntl.LOCK_EX else 500):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, how | fcntl.LOCK_NB)
        time.sleep(0.01)
    return None


def read(log: str, position: int, most: int) -> tuple[int, bytes]:
    """Bytes of the job's whole output from ``position`` on, and where they start: later, if some were dropped."""
    if not os.path.isfile(log):
        return position, b""
    with open(log, "rb", buffering=0) as live:
        if size(log):
            _lock(live, fcntl.LOCK_SH)
        gone = offset(log)
        start = max(position, dropped(log))
        if start >= gone:
            return start, os.pread(live.fileno(), most, start - gone)
        with open(files(log)[1], "rb", buffering=0) as older:
            return start, os.pread(older.fileno(), most, os.fstat(older.fileno()).st_size - (gone - start))
