"""Writes and renames files so that a crash cannot leave them half written.

The daemon's and the clients' writes pass through here, so that tests can make them fail.
"""

import contextlib
import errno
import os
from collections.abc import Sequence
from pathlib import Path

_SMALL = 64 << 10


def sync(path: Path | str) -> None:
    """Flushes a file's bytes, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a filesystem that has no such call
            raise
    finally:
        os.close(descriptor)


def sync_all(files: Sequence[str]) -> None:
    """Flushes several files to the disk. It starts writing the small ones first, so that they share one wait."""
    for path in files:
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, _SMALL, os.POSIX_FADV_DONTNEED)  # starts the writing, as a side effect
    for path in files:
        sync(path)


def create(path: Path | str, data: bytes, mode: int = 0o666, *, synced: bool = True) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)
    if synced:
        sync(path)


def replace(path: Path | str, data: bytes, mode: int = 0o666, *, synced: bool = True) -> None:
    """Writes a file atomically: readers see the old content or the new, never a part."""
    folder, slash, name = str(path).rpartition("/")
    temporary = f"{folder}{slash}.{name}.new"
    try:
        try:
            create(temporary, data, mode, synced=synced)
        except FileExistsError:
            os.unlink(temporary)
            create(temporary, data, mode, synced=synced)
        rename(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def rename(source: Path | str, target: Path | str) -> None:
    os.rename(source, target)


def make_folder(path: Path, mode: int = 0o755) -> bool:
    """Makes a folder and its parents durably. It returns False if the folder was already there."""
    if path.is_dir():
        return False
    make_folder(path.parent)
    try:
        path.mkdir(mode)
    except FileExistsError:
        if not path.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(path)) from None
    with contextlib.suppress(PermissionError):  # a parent that may be written but not read
        sync(path.parent)
    return True
