"""Passes a copy on from one task of a sweep to the next, since checking a file costs far less than making it anew.

A **spare** is a base whose files have been delivered. The task that takes it removes all that an earlier one changed.
"""

from __future__ import annotations

import contextlib
import os
import shutil

from ..protocol import SnapshotLaunch
from .index import Index


def take(plan: SnapshotLaunch, target: str) -> bool:
    """Moves a spare to ``target``, if there is one."""
    if plan.leaves_spare:
        os.makedirs(plan.spares, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(plan.spares) if plan.spares else ():
            with contextlib.suppress(FileNotFoundError):  # another task was faster
                os.rename(f"{plan.spares}/{name}", target)
                return True
    return False


def leave(plan: SnapshotLaunch, base: str) -> None:
    """Keeps a base as a spare if more tasks are to come. Otherwise it deletes the base, and all the sweep's spares."""
    with contextlib.suppress(OSError):
        if plan.leaves_spare:
            os.rename(base, f"{plan.spares}/{plan.task}-{plan.attempt}")
        elif plan.spares:
            os.rename(plan.spares, f"{base}/.spooler-spares")  # so that no task takes one that is half deleted
    shutil.rmtree(base, ignore_errors=True)


class Pruner:
    """Removes from a spare all that a new copy would not have. Paths are spelled as the real ones."""

    def __init__(self, base: str, snapshot: Index, made_ns: int) -> None:
        self._base, self._snapshot, self._made_ns = base, snapshot, made_ns
        self.intact: set[str] = set()
        """What is left."""

    def prune(self, folder: str, folders: set[str], files: set[str], linked: set[str]) -> None:
        """Keeps those of the given folders, files and links that are as they were made."""
        has_changes = False
        for entry in sorted(os.scandir(self._base + folder), key=lambda entry: entry.name == "__pycache__"):
            path = f"{folder}/{entry.name}"
            if entry.is_symlink():
                is_intact = path in linked and os.readlink(entry) == path
            elif not entry.is_dir():
                is_intact = path in files and self._is_as_unpacked(path, entry.stat())
                has_changes |= path in files and not is_intact
            elif is_intact := path in folders:
                self.prune(path, folders, files, linked)
            else:
                is_git = path == f"{self._snapshot.root}/.git"
                is_intact = (
                    self._is_untouched(entry.path) if is_git else entry.name == "__pycache__" and not has_changes
                )
            if is_intact:
                self.intact.add(path)
            elif entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry)
            else:
                os.unlink(entry)

    def _is_as_unpacked(self, path: str, found: os.stat_result) -> bool:
        file = self._snapshot.files[path[len(self._snapshot.root) + 1 :]]
        return (found.st_size, found.st_mtime_ns) == (file.size, file.mtime_ns) and found.st_ctime_ns <= self._made_ns

    def _is_untouched(self, top: str) -> bool:
        paths = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in (".", *names))
        return all(os.lstat(path).st_ctime_ns <= self._made_ns for path in paths)
