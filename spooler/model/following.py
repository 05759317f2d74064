"""Marks the places where code follows a path that a user chose, since such a path may lead to a filesystem that hangs.

The marks do nothing in a client. In the daemon they stop a function before it leaves the spool's own filesystem, and in
the process that then runs it, they tell which path it is waiting for. ``daemon/launch/user_paths.py`` does both.
"""

import os
from contextvars import ContextVar
from pathlib import Path


class Watcher:
    """Is told of each path before it is followed. This one lets all pass."""

    def before_path(self, path: str) -> None:
        pass

    def after_path(self) -> None:
        pass

    def before_long_work(self) -> None:
        """Is called before work that would hold up the daemon's loop."""


watcher = ContextVar("watcher", default=Watcher())  # noqa: B039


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
    """Returns what ``os.stat`` does, or None if that fails."""
    try:
        with Following(path):
            return os.stat(path)
    except (OSError, ValueError):
        return None


def is_file(path: Path | str) -> bool:
    with Following(path):
        return os.path.isfile(path)


def is_dir(path: Path | str) -> bool:
    with Following(path):
        return os.path.isdir(path)
