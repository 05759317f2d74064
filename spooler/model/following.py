"""Marks the places where code follows a path that a user chose, since such a path may lead to a filesystem that hangs.

The marks do nothing in a client. In the daemon a watcher is told of each, and keeps the loop off such filesystems.
``docs/internals/architecture.md`` lists the watchers.
"""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from stat import S_ISDIR, S_ISREG


class Copy:
    """A file as another process found it: its mode, its size and its first bytes, or else an errno."""

    def __init__(self, mode: int, size: int, data: bytes, error: int) -> None:
        self.mode, self.size, self.data, self.error = mode, size, data, error


class Watcher:
    """Is told of each path before it is followed. This one lets all pass."""

    def before_path(self, path: str) -> None:
        pass

    def after_path(self) -> None:
        pass

    def copy_of(self, path: str, limit: int) -> Copy | None:
        """Returns what ``stat`` and ``read_start`` are to use in place of the file, if they must not touch it."""
        return None


watcher = ContextVar("watcher", default=Watcher())  # noqa: B039


@contextlib.contextmanager
def watched_by(new: Watcher) -> Iterator[None]:
    """A context with this watcher. The tasks and threads that are started in it have it too."""
    token = watcher.set(new)
    try:
        yield
    finally:
        watcher.reset(token)


class Following:
    """A context in which to follow one path."""

    def __init__(self, path: Path | str) -> None:
        self._path = os.fspath(path)

    def __enter__(self) -> str:
        watcher.get().before_path(self._path)
        return self._path

    def __exit__(self, *_: object) -> None:
        watcher.get().after_path()


def stat(path: Path | str) -> os.stat_result | None:
    """Returns what ``os.stat`` does, or None if that fails. Of a copy, only the mode and the size are known."""
    if copy := watcher.get().copy_of(os.fspath(path), 0):
        return None if copy.error else os.stat_result((copy.mode, 0, 0, 0, 0, 0, copy.size, 0, 0, 0))
    with Following(path):
        try:
            return os.stat(path)
        except (OSError, ValueError):
            return None


def is_file(path: Path | str) -> bool:
    return bool((found := stat(path)) and S_ISREG(found.st_mode))


def is_dir(path: Path | str) -> bool:
    return bool((found := stat(path)) and S_ISDIR(found.st_mode))
