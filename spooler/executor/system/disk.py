"""Writes files atomically and durably, and waits for room when the disk is full."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from typing import BinaryIO, Callable, TypeVar

from . import kernel_files

WAITS_FOR_ROOM = "spool-disk-full"
"""The name that a process takes while it waits for room.

The daemon looks for this name, since no message can be written to a full disk.
"""
WAITS_TO_START = "spool-no-room"
"""The name that it takes instead if the job's work is still to come."""

_PAUSE = 0.5
_TRIES_AFTER_AN_IO_ERROR = 10

_T = TypeVar("_T")


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_there(path: str) -> bool:
    """Does what ``os.path.lexists`` does, without the cost of an exception."""
    return os.access(path, os.F_OK, effective_ids=True, follow_symlinks=False)


def warn(message: str) -> None:
    """Writes a line to the job's stderr, and ignores any error."""
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"spooler: {message}\n"))


def when_there_is_room(write: Callable[[], _T], watching: str | None = None, name: str = WAITS_FOR_ROOM) -> _T:
    """Calls ``write``, and tries again for as long as the disk is full, so that a week's work is not thrown away.

    After an I/O error it tries again for a few seconds.

    A large write fills the disk under other jobs each time it fails. So with ``watching``, a folder on that disk, it is
    tried again only once there is more room than before, or after ten minutes, in case a quota was raised.
    """
    try:
        return write()
    except OSError as error:
        failure = error
    for _ in range(_TRIES_AFTER_AN_IO_ERROR):
        if failure.errno != errno.EIO:
            break
        time.sleep(_PAUSE)
        try:
            return write()
        except OSError as error:
            failure = error
    if not is_full(failure):
        raise failure
    if watching:
        warn(f"waiting for room on the disk of {watching}, to write the result")
    own_name = kernel_files.read("/proc/self", "comm")
    kernel_files.try_write("/proc/self", "comm", name)
    try:
        return _keep_trying(write, watching)
    finally:
        kernel_files.try_write("/proc/self", "comm", own_name)


def _keep_trying(write: Callable[[], _T], watching: str | None) -> _T:
    room: tuple[int, ...] = ()
    while True:
        for _ in range(1200):
            time.sleep(_PAUSE)
            # Measured before the try, since room that comes just after a failure must count as more.
            now = _free_space(watching) if watching else ()
            if not room or any(new > old * 1.1 for new, old in zip(now, room)):
                break
        room = now
        try:
            return write()
        except OSError as error:
            if not is_full(error):
                raise


def _free_space(folder: str) -> tuple[int, int]:
    """Returns the numbers of free blocks and free inodes."""
    found = os.statvfs(folder)
    return found.f_bavail, found.f_favail


def sync(path: str) -> None:
    """Flushes a folder, or a file that is not empty, to the disk. It ignores errors, such as a missing file."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_size):
            _sync(path, os.O_RDONLY | os.O_NONBLOCK)


def _sync(path: str, flags: int) -> None:
    try:
        descriptor = os.open(path, flags)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        pass


def replace(path: str, write: Callable[[BinaryIO], object], synced: bool = True) -> None:
    """Writes ``path`` through a temporary file, so that it appears whole or not at all."""
    folder, slash, name = path.rpartition("/")
    temporary = f"{folder}{slash}.{name[:200]}.new"
    try:
        if is_there(temporary):
            os.unlink(temporary)
        with open(temporary, "xb") as file:
            write(file)
            file.flush()
            if synced:
                os.fsync(file.fileno())
        os.rename(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    if synced:
        _sync(folder + slash, os.O_DIRECTORY)
