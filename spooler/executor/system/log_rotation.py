"""Rotates a job's log while the job holds it open, and reads such a log.

The log's older part moves to ``LOG.1``, replacing what was there. ``.LOG.offset`` counts the bytes that have left the
log so far, so that a reader can keep its position. A lock on the log keeps readers out while the three change.

A writer that opened the log anew (``tee /dev/stderr``) does not append but keeps its own position, and so leaves a hole
where the moved part was. The holes of a log that has been rotated are no part of its content.

Where the log is a link to a file that held something before the job began, the offset is minus that file's size then.
Readers go by it only if the log has no span (``output_span.py``), as in a folder that 0.1.0 wrote.

The daemon uses this too, with the rights of the job's owner, who may have put a FIFO or a link in a log's place.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import stat
import time
from typing import BinaryIO

from . import disk

_PUNCH_HOLE, _COLLAPSE_RANGE = 0x03, 0x08
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]


def files(log: str) -> tuple[str, str, str]:
    """Returns the paths of the log, its older part and its offset file."""
    folder, name = os.path.split(log)
    return log, f"{log}.1", os.path.join(folder, f".{name}.offset")


def span_file(log: str) -> str:
    """Returns the path of a log's span."""
    folder, name = os.path.split(log)
    return os.path.join(folder, f".{name}.span")


def size(log: str) -> int:
    """Returns the size of the log's content. It is 0 for a link, which leads to a file of the user's own."""
    try:
        found = os.lstat(log)
    except OSError:
        return 0
    if not stat.S_ISREG(found.st_mode):
        return 0
    if found.st_blocks * 512 < found.st_size:
        with contextlib.suppress(OSError), open_safely(log) as file:
            return sum(map(len, _extents(file, offset(log))))
    return found.st_size


def open_safely(path: str, mode: str = "rb") -> BinaryIO:
    return open(path, mode, buffering=0, opener=_safe_opener)  # type: ignore[return-value]


def _safe_opener(path: str, flags: int) -> int:
    """Opens a file without waiting for a FIFO's other end.

    In a daemon that has taken on a user's rights, it also refuses a link that leads through /proc.
    """
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    if os.geteuid() != os.getuid():
        real = os.readlink(f"/proc/self/fd/{descriptor}")
        if (
            real.startswith("/proc/")
            or not os.path.isfile(real)
            or not os.path.samestat(os.stat(real), os.fstat(descriptor))
        ):
            os.close(descriptor)
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    return descriptor


def _extents(file: BinaryIO, gone: int) -> list[range]:
    """Returns the ranges of the file that hold content.

    ``gone`` is the log's offset; if it is positive, holes are skipped.
    """
    end = os.fstat(file.fileno()).st_size
    if gone <= 0:
        return [range(end)]
    extents = [range(0)]
    with contextlib.suppress(OSError):  # there is no more data
        while len(extents) < 1000 and (start := os.lseek(file.fileno(), extents[-1].stop, os.SEEK_DATA)) < end:
            extents.append(range(start, min(end, os.lseek(file.fileno(), start, os.SEEK_HOLE))))
    return extents[1:]


def offset(log: str) -> int:
    try:
        with open_safely(files(log)[2]) as file:
            return int(file.read(30))
    except (OSError, ValueError, TypeError):
        return 0


def set_offset(log: str, count: int) -> None:
    disk.replace(files(log)[2], lambda file: file.write(str(count).encode()), synced=False)


def dropped(log: str) -> int:
    """Returns how many of the oldest bytes are gone for good."""
    return max(0, offset(log) - size(files(log)[1]))


def rotate(log: str, limit: int) -> None:
    """Moves the log's content to ``LOG.1``. On a full disk this does nothing, and can be tried again."""
    with contextlib.suppress(OSError), open_safely(log, "r+b") as live:
        found, total = os.fstat(live.fileno()), offset(log)
        cut = (found.st_size - 1) // found.st_blksize * found.st_blksize or found.st_size
        parts = [range(part.start, min(part.stop, cut)) for part in _extents(live, total)]
        length = sum(map(len, parts))

        def move(target: BinaryIO) -> None:
            nonlocal total
            with contextlib.suppress(OSError):  # not every filesystem has modes
                os.fchmod(target.fileno(), found.st_mode & 0o666)
            # The log is always somewhat over its limit by now, and that excess is kept. Of a flood only the end is
            # kept, or the job could write faster than we copy.
            skip = 0 if length <= 2 * limit else length - limit
            for part in parts:
                _copy(live, target, part.start + skip, part.stop)
                skip = max(0, skip - len(part))
            _lock(live, fcntl.LOCK_EX)
            total += length
            # On ext4 and XFS this removes the copied part in one step, so no write of the job's is lost.
            if _fallocate(live.fileno(), _COLLAPSE_RANGE if length == cut else _PUNCH_HOLE, 0, cut) != 0:
                total += _copy(live, target, cut, min(os.fstat(live.fileno()).st_size, cut + limit))
                live.truncate(0)

        disk.replace(files(log)[1], move, synced=False)
        set_offset(log, total)


def _copy(source: BinaryIO, target: BinaryIO, start: int, end: int) -> int:
    position = start
    while position < end and (sent := os.sendfile(target.fileno(), source.fileno(), position, end - position)):
        position += sent
    return position - start


def _lock(file: BinaryIO, how: int) -> None:
    """Tries to lock the file, and goes on without the lock after a while.

    That way neither a suspended reader nor a job that locks its own log can block us.
    """
    for _ in range(20 if how == fcntl.LOCK_EX else 500):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, how | fcntl.LOCK_NB)
        time.sleep(0.01)
    return None


def piece(log: str, position: int, most: int) -> tuple[int, bytes, int]:
    """Returns what ``read`` does, and also the position at which the output ends for now."""
    try:
        end = offset(log) + os.stat(log).st_size
        return (*read(log, position, most), end) if position < end else (position, b"", end)
    except FileNotFoundError:  # not started yet, or just moved away by a retry
        return position, b"", position


def read(log: str, position: int, most: int) -> tuple[int, bytes]:
    """Returns a start position and up to ``most`` bytes from there, counting in the job's whole output.

    The start is ``position``, or later if the bytes at ``position`` have been dropped.
    """
    if not os.path.isfile(log):
        return position, b""
    with open_safely(log) as live:
        if size(log):
            _lock(live, fcntl.LOCK_SH)
        gone = offset(log)
        start = max(position, dropped(log))
        if start < gone:
            with open_safely(files(log)[1]) as older:
                return start, os.pread(older.fileno(), most, os.fstat(older.fileno()).st_size - (gone - start))
        skip = start - gone
        for part in _extents(live, gone):
            if skip < len(part):
                return start, os.pread(live.fileno(), min(most, len(part) - skip), part.start + skip)
            skip -= len(part)
        return start, b""
