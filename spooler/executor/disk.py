"""Writing what must not be lost or torn."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from typing import BinaryIO, Callable, TypeVar

_T = TypeVar("_T")


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_there(path: str) -> bool:
    return os.access(path, os.F_OK, follow_symlinks=False)


def tell(message: str) -> None:
    """A line in the job's stderr."""
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"spooler: {message}\n"))


def when_there_is_room(write: Callable[[], _T], watching: str | None = None) -> _T:
    """A full disk is a reason to wait, not to throw a week's work away.

    A large write fills the disk under other jobs each time it fails, so with ``watching``, a folder on that disk, it
    is tried again only once there is more room than before, or after ten minutes, in case a quota was raised.
    """
    while True:
        try:
            return write()
        except OSError as error:
            if not is_full(error):
                raise
        if watching:
            tell(f"waiting for room on the disk of {watching}, to write the result")
        room = os.statvfs(watching).f_bavail if watching else 0
        for _ in range(1200):
            time.sleep(0.5)
            if not watching or os.statvfs(watching).f_bavail > room * 1.1:
                break


def sync(path: str) -> None:
    """Put a file or a folder on the disk, if it is there and has anything in it."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_size):
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def replace(path: str, write: Callable[[BinaryIO], object], synced: bool = True) -> None:
    """Make ``path`` appear whole or not at all."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name[:200]}.new")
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
        sync(folder)
