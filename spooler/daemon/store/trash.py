"""Measuring and deleting users' folders. Called in a thread, with the owner's rights. Links are never followed."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator

from spooler.model.layout import Boxes

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def size_of(folder: str) -> int:
    """The bytes that deleting what is in a folder would free. A file with another hard link does not count."""
    total = 0
    with contextlib.suppress(OSError):
        for _, _, found in _walk(folder):
            total += found.st_blocks * 512 if found.st_nlink == 1 or stat.S_ISDIR(found.st_mode) else 0
    return total


def empty(boxes: Boxes) -> dict[str, str]:
    """Deletes all that is in a user's trash, including what an interrupted ``clean`` left there.

    Returns the entries that could not be deleted whole, each with the cause.
    """
    left = {}
    for entry in boxes.trash.iterdir() if not boxes.trash.is_symlink() and boxes.trash.is_dir() else ():
        if cause := delete(str(entry)):
            left[str(entry)] = cause
    return left


def id_in(entry: str) -> int | None:
    """The id of the job whose folder an entry of the trash was."""
    number = os.path.basename(entry).partition("-")[0]
    return int(number) if number.isdecimal() else None


def delete(path: str, is_called_off: Callable[[], bool] = lambda: False) -> str | None:
    """Deletes as much as it can, and returns the first thing that stood in the way."""
    causes = []
    try:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return None
        for parent, name, found in _walk(path, opens_up=True):
            if is_called_off():
                break
            try:
                (os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink)(name, dir_fd=parent)
            except FileNotFoundError:
                pass  # another clean is deleting it
            except OSError as error:
                causes.append(f"{name}: {error.strerror}")
        os.rmdir(path)
    except OSError as error:
        return next(iter(causes), error.strerror) if os.path.lexists(path) else None
    return None


def _walk(folder: str, opens_up: bool = False) -> Iterator[tuple[int, str, os.stat_result]]:
    """Yields each entry beneath a folder, with a descriptor of its parent. A folder comes after its contents.

    It holds one descriptor and builds no path, so no depth is too much, as it is for ``os.walk`` and ``rmtree``. It
    stays on one filesystem. With ``opens_up``, it gives the owner full access to each folder first.
    """
    if not stat.S_ISDIR((top := os.lstat(folder)).st_mode):
        return  # a link may lead to a filesystem that hangs
    here = _enter(folder, top, None, opens_up)
    try:
        levels = [("", top, os.listdir(here))]
        while levels[-1][2] or len(levels) > 1:
            if not levels[-1][2]:
                name, found, _ = levels.pop()
                here, below = os.open("..", _FOLDER, dir_fd=here), here
                os.close(below)
                if not os.path.samestat(os.fstat(here), levels[-1][1]):
                    raise OSError(errno.ESTALE, "a folder in it was moved meanwhile")
                yield here, name, found
                continue
            name = levels[-1][2].pop()
            try:
                found = os.lstat(name, dir_fd=here)
            except OSError:
                continue
            if stat.S_ISDIR(found.st_mode) and found.st_dev == top.st_dev:
                with contextlib.suppress(OSError):  # it is then yielded as it is
                    here, above = _enter(name, found, here, opens_up), here
                    os.close(above)
                    levels.append((name, found, []))
                if levels[-1][1] is found:
                    levels[-1][2].extend(os.listdir(here))
                    continue
            yield here, name, found
    finally:
        os.close(here)


def _enter(name: str, found: os.stat_result, parent: int | None, opens_up: bool) -> int:
    if opens_up and found.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(name, stat.S_IMODE(found.st_mode) | stat.S_IRWXU, dir_fd=parent)
    os.lstat(f"{name}/.", dir_fd=parent)  # from a folder that cannot be searched, there would be no way back
    return os.open(name, _FOLDER, dir_fd=parent)
