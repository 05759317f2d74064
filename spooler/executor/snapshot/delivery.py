"""Moves what an attempt wrote in its copy to the same paths in the real project, and then deletes the copy.

The launcher does this once the job's processes are gone. It never changes a tracked file, nor one that someone else has
written since the job began. The job's version of such a file is **kept** in the job's folder instead. Each file is
whole in one of the places at every moment, so a delivery that was cut short can be repeated.
"""

from __future__ import annotations

import contextlib
import fcntl
import filecmp
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator

from ..protocol import Delivery, SnapshotLaunch
from ..system import disk
from . import index, spares
from .index import Index, Packs

LINKED = ".spooler-linked"
"""The file in a base with its attempt's number, and the paths that were links to the real ones when that began."""
_RESULTS = ".snapshot-results"
"""The file in a job's folder with the task and the paths of each delivery, for later attempts and jobs."""
_OF_DEPENDENCIES = "dependencies"
_MOST_NAMED = 4


def unfinished(plan: SnapshotLaunch) -> str:
    """Returns the name that a base has while it is being made or deleted, when nothing in it is the job's."""
    folder, name = os.path.split(plan.base)
    return f"{folder}/{name}.unfinished"


def deliver(plan: SnapshotLaunch) -> Delivery | None:
    """Delivers the files of an attempt that has just ended. It returns None if some have to stay in the copy."""
    try:
        remove(unfinished(plan))
        return _Deliverer(plan).run() if os.path.lexists(plan.base) else Delivery("", "")
    except (OSError, ValueError, RecursionError):
        return None


def deliver_leftovers(plan: SnapshotLaunch) -> None:
    """Delivers the files of an earlier attempt, whose launcher died."""
    if kept := _Deliverer(plan._replace(kept=f"{plan.kept}-earlier", spares="", leaves_spare=False)).run().kept:
        disk.warn(f"an earlier attempt's version of {kept} is in {plan.kept}-earlier")


def earlier_results(plan: SnapshotLaunch) -> set[str]:
    """Returns the paths that the job's dependencies, and its own earlier attempts, have delivered."""
    paths = {path for folder in plan.dependencies for _, some in _results_in(folder) for path in some}
    if paths and not os.path.exists(f"{plan.folder}/{_RESULTS}"):  # for the jobs that depend on this one in turn
        _note_results(plan.folder, _OF_DEPENDENCIES, sorted(paths))
    own = _results_in(plan.folder) if plan.attempt > 1 else ()
    return paths.union(*(some for task, some in own if task == plan.task))


def _results_in(folder: str) -> Iterator[tuple[object, list[str]]]:
    with contextlib.suppress(FileNotFoundError), open(f"{folder}/{_RESULTS}", "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                task, paths = json.loads(line)
                yield task, paths


def _note_results(folder: str, task: object, paths: list[str]) -> None:
    with contextlib.suppress(OSError), open(f"{folder}/{_RESULTS}", "ab", buffering=0) as file:
        file.write(b"\n" + json.dumps([task, paths]).encode())


def target_in_copy(snapshot: Index, plan: SnapshotLaunch, target: str) -> str:
    """Returns where one of the project's own links is to point in the copy."""
    root = next((each for each in (snapshot.root, *snapshot.aliases) if f"{target}/".startswith(f"{each}/")), None)
    return plan.base + snapshot.root + target[len(root) :] if root else target


class _Deliverer:
    """One delivery. Paths are spelled as the real ones, and get the base to name the job's version."""

    def __init__(self, plan: SnapshotLaunch) -> None:
        self._plan, self._base = plan, plan.base
        self._snapshot = index.read(plan.folder)
        self._root = self._snapshot.root
        self._packs = Packs(plan.folder)
        self._linked: set[str] = set()
        self._is_trusted = False
        """False for an earlier attempt's copy. A power cut may have damaged that, so it must replace nothing."""
        with contextlib.suppress(OSError, ValueError, TypeError), open(f"{self._base}/{LINKED}") as file:
            attempt, linked = json.load(file)
            self._is_trusted, self._linked = attempt == plan.attempt, set(linked)
        self._has_project = os.path.isdir(self._root)
        self._moved: dict[str, None] = {}
        """The files that were delivered. A new folder stands for all in it, and ends with a slash."""
        self._kept: list[str] = []
        self._made: set[str] = set()
        self._to_sync: set[str] = set()

    def run(self) -> Delivery:
        with self._packs:
            for path in self._follow_renames(list(self._written_in("", self._snapshot.folders()))):
                self._deliver(path)
        for folder in self._to_sync:
            disk.sync(folder)
        if self._moved:
            _note_results(self._plan.folder, self._plan.task, [path.rstrip("/") for path in self._moved])
        os.rename(self._base, unfinished(self._plan))
        spares.leave(self._plan, unfinished(self._plan))
        return Delivery(self._listed(list(self._moved)), self._listed(self._kept))

    def _name(self, path: str) -> str:
        """The path from the project's root. One outside the project stays absolute."""
        return path.removeprefix(f"{self._root}/")

    def _listed(self, paths: list[str]) -> str:
        names, more = sorted(map(self._name, paths))[:_MOST_NAMED], len(paths) - _MOST_NAMED
        return ", ".join(name[-100:] for name in names) + (f" and {more} more" if more > 0 else "")

    def _written_in(self, folder: str, copied: set[str]) -> Iterator[str]:
        """Yields what the job has made or changed in and beneath a folder. Of folders, it yields the empty ones."""
        if not os.access(self._base + folder, os.R_OK | os.W_OK | os.X_OK):
            os.chmod(self._base + folder, 0o700)
        entries = list(os.scandir(self._base + folder))
        if not entries and self._name(folder) not in copied and not os.path.isdir(folder):
            yield folder
        for entry in entries:
            name = self._name(path := f"{folder}/{entry.name}")
            if entry.is_symlink():
                own, target = self._snapshot.links.get(name), os.readlink(entry)
                if target not in (path, own and target_in_copy(self._snapshot, self._plan, own)):
                    yield path
            elif entry.is_dir():
                if entry.name != "__pycache__" and name != ".git":
                    yield from self._written_in(path, copied)
            elif entry.is_file() and path != f"/{LINKED}":
                file, found = self._snapshot.files.get(name), entry.stat()
                is_untouched = file and (file.size, file.mtime_ns) == (found.st_size, found.st_mtime_ns)
                if not (is_untouched or (file and self._packs.is_same(file, entry.path))):
                    yield path

    def _follow_renames(self, paths: list[str]) -> list[str]:
        """Renames the real entries whose links the job has renamed, as in rotating checkpoints. Returns the rest."""
        renames = {path: old for path in paths if (old := self._old_name(path))}
        done = set()
        while ready := renames.keys() - renames.values():  # no other has yet to leave that name
            for path in ready:
                old = renames.pop(path)
                with contextlib.suppress(OSError):
                    if not os.path.lexists(path) or self._may_replace(path):
                        self._make_folder(os.path.dirname(path))
                        os.rename(old, path)
                        self._moved[path] = None
                        done.add(path)
        return [path for path in paths if path not in done]

    def _old_name(self, path: str) -> str | None:
        if not os.path.islink(self._base + path) or (old := os.readlink(self._base + path)) not in self._linked:
            return None
        is_still_linked = os.path.islink(self._base + old) and os.readlink(self._base + old) == old
        return None if is_still_linked or not self._is_trusted else old

    def _may_replace(self, path: str) -> bool:
        """Tells whether the real file is one that the job saw, and that git does not track."""
        if file := self._snapshot.files.get(self._name(path)):
            if file.is_tracked:
                return False
            if self._packs.is_same(file, path):
                return self._is_trusted
        return self._is_trusted and not self._linked.isdisjoint(_with_parents(path))

    def _deliver(self, path: str) -> None:
        source, name = self._base + path, self._name(path)
        if os.path.islink(source) and (target := os.readlink(source)).startswith(f"{self._base}/"):
            os.unlink(source)
            os.symlink(target[len(self._base) :], source)
        file = self._snapshot.files.get(name)
        if self._has_project and not (file and file.is_tracked) and name not in self._snapshot.links:
            with contextlib.suppress(OSError):
                self._move(source, path, lambda: self._may_replace(path))
                new_folders = [each for each in _with_parents(path) if each in self._made]
                self._moved[f"{new_folders[-1]}/" if new_folders else path] = None
                return
        if not (os.path.isfile(source) and os.path.isfile(path) and filecmp.cmp(source, path, shallow=False)):
            self._move(source, f"{self._plan.kept}/{f'_outside{name}' if name.startswith('/') else name}", lambda: True)
            self._kept.append(path)

    def _move(self, source: str, target: str, may_replace: Callable[[], bool]) -> None:
        """Gives a file a second name, or a synced copy on another filesystem. The base is deleted later."""
        if os.path.isdir(source) and not os.path.islink(source):
            return self._make_folder(target)
        self._make_folder(folder := os.path.dirname(target))
        self._to_sync.add(folder)
        temporary = f"{folder}/.spooler-{os.urandom(6).hex()}"
        try:
            _duplicate(source, temporary)
            with _locked(os.path.dirname(self._base)):  # two tasks may deliver the same name at once
                if os.path.lexists(target) and not may_replace():
                    raise FileExistsError(target)
                return os.rename(temporary, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)

    def _make_folder(self, folder: str) -> None:
        if not os.path.isdir(folder):
            self._make_folder(parent := os.path.dirname(folder))
            own = self._base + folder
            with contextlib.suppress(FileExistsError):  # another task is making it too
                os.mkdir(folder, stat.S_IMODE(os.stat(own).st_mode) | 0o700 if os.path.isdir(own) else 0o777)
            self._made.add(folder)
            self._to_sync.add(parent)


def _with_parents(path: str) -> list[str]:
    return [path, *_with_parents(path.rpartition("/")[0])] if path else []


def _duplicate(source: str, target: str) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
        if not os.path.islink(target):
            with open(target, "rb") as file:
                os.fsync(file.fileno())
    if (folder := os.stat(os.path.dirname(target))).st_mode & stat.S_ISGID:  # as if it had been created there
        with contextlib.suppress(OSError):
            os.chown(target, -1, folder.st_gid, follow_symlinks=False)


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # a filesystem that has no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def remove(base: str) -> None:
    """Deletes a base, if it is there. It follows no link."""
    if os.path.lexists(base):
        shutil.rmtree(base, ignore_errors=True)
