"""Moves what an attempt wrote in its copy to the same paths in the real project, and then deletes the copy.

The launcher does this once the job's processes are gone. It never changes a tracked file, nor one that someone else has
written meanwhile. The job's version of such a file is **kept** in the job's folder instead. Nor does it destroy what it
**replaces**, since the job may have meant to save that, and have moved only the link. Each file is whole in one of the
places at every moment, so a delivery that was cut short can be repeated.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import filecmp
import json
import os
import shutil
import stat
import zlib
from collections.abc import Iterator

from ..protocol import Delivery, SnapshotLaunch
from ..system import disk
from . import index, spares
from .index import Index, Packs

LINKED = ".spooler-linked"
"""The file in a base with the paths that were links to the real ones when its attempt began."""
KEPT = "kept-files"
"""The name of ``JobFolder.kept``."""
_RESULTS = ".snapshot-results"
"""The file in a job's folder with the task and the paths of each delivery, for later attempts and jobs."""
_OF_DEPENDENCIES = "dependencies"
_MOST_NAMED = 4
_FAULTS_OF_THE_DISK = errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE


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
    plan = plan._replace(kept=f"{plan.kept}-earlier", replaced=f"{plan.replaced}-earlier", spares="")
    done = _Deliverer(plan._replace(leaves_spare=False)).run()
    if done.kept:
        disk.warn(f"an earlier attempt's version of {done.kept} is in {plan.kept}")
    if done.replaced:
        disk.warn(f"an earlier attempt has replaced {done.replaced}; what was there is in {plan.replaced}")


def earlier_results(plan: SnapshotLaunch, of_plain_jobs: set[str]) -> set[str]:
    """Returns the paths that the job's dependencies and its own earlier attempts have written, with their folders."""
    paths = of_plain_jobs.union(*(some for folder in plan.dependencies for _, some in _results_in(folder)))
    if paths and not os.path.exists(f"{plan.folder}/{_RESULTS}"):  # for the jobs that depend on this one in turn
        _note_results(plan.folder, _OF_DEPENDENCIES, sorted(paths))
    own = _results_in(plan.folder) if plan.attempt > 1 else ()
    paths = paths.union(*(some for task, some in own if task == plan.task))
    return paths | index.folders_of(paths)  # another job may have made the folder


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
        with contextlib.suppress(OSError, ValueError, TypeError), open(f"{self._base}/{LINKED}") as file:
            self._linked = set(json.load(file))
        self._has_project = os.path.isdir(self._root)
        self._moved: dict[str, None] = {}
        """The files that were delivered. A new folder stands for all in it, and ends with a slash."""
        self._kept: list[str] = []
        self._replaced: list[str] = []
        self._fault = ""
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
        moved, kept, replaced = map(self._listed, (list(self._moved), self._kept, self._replaced))
        return Delivery(moved, kept, replaced, self._fault)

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
                try:
                    self._make_folder(os.path.dirname(path))
                    self._put(old, path, written_ns=os.lstat(self._base + path).st_ctime_ns)
                except OSError:
                    self._linked.discard(old)  # the job meant to save it, so nothing may take its place
                else:
                    _relink(self._base + path, path)  # or a repeated delivery would rename the next one too
                    self._moved[path] = None
                    done.add(path)
        self._linked -= set(renames.values())  # these have only changed places
        return [path for path in paths if path not in done]

    def _old_name(self, path: str) -> str | None:
        if not os.path.islink(self._base + path) or (old := os.readlink(self._base + path)) not in self._linked:
            return None
        is_still_linked = os.path.islink(self._base + old) and os.readlink(self._base + old) == old
        return None if is_still_linked else old

    def _deliver(self, path: str) -> None:
        source, name = self._base + path, self._name(path)
        if os.path.islink(source) and (target := os.readlink(source)).startswith(f"{self._base}/"):
            _relink(source, target[len(self._base) :])
        file = self._snapshot.files.get(name)
        is_there_already = _is_same(source, path)
        if self._has_project and not (file and file.is_tracked) and name not in self._snapshot.links:
            try:
                if not is_there_already:
                    self._copy_to_project(source, path)
            except OSError as error:
                self._fault = os.strerror(error.errno) if error.errno in _FAULTS_OF_THE_DISK else self._fault
            else:
                new_folders = [each for each in _with_parents(path) if each in self._made]
                self._moved[f"{new_folders[-1]}/" if new_folders else path] = None
                return
        if not is_there_already:
            self._copy_to_folder(source, self._plan.kept, path)
            self._kept.append(path)

    def _copy_to_project(self, source: str, path: str) -> None:
        """Makes the job's version appear at ``path``, whole or not at all. The base is deleted later."""
        if _is_folder(source):
            return self._make_folder(path)
        self._make_folder(folder := os.path.dirname(path))
        written_ns = os.lstat(source).st_ctime_ns
        self._check_may_replace(path, written_ns)  # before a long copy
        temporary = f"{folder}/.spooler-{zlib.crc32(os.fsencode(source)):08x}"  # a repeated delivery clears it away
        try:
            _duplicate(source, temporary)
            return self._put(temporary, path, written_ns)
        finally:
            _unlink(temporary)

    def _put(self, source: str, path: str, written_ns: int) -> None:
        """Renames ``source`` to a path in the project, and saves what is there."""
        with _locked(os.path.dirname(self._base)):  # two tasks may deliver the same name at once
            self._check_may_replace(path, written_ns)
            if os.path.lexists(path):
                self._copy_to_folder(path, self._plan.replaced, path)
                self._replaced.append(path)
            os.rename(source, path)
        self._to_sync.add(os.path.dirname(path))

    def _check_may_replace(self, path: str, written_ns: int) -> None:
        """Raises if the name is taken, unless by an untracked file that the job saw and was the last to write."""
        if not os.path.lexists(path):
            return
        file = self._snapshot.files.get(self._name(path))
        is_as_copied = file and self._packs.is_same(file, path)
        is_older = not self._linked.isdisjoint(_with_parents(path)) and os.lstat(path).st_mtime_ns <= written_ns
        if _is_folder(path) or (file and file.is_tracked) or not (is_as_copied or is_older):
            raise FileExistsError(path)

    def _copy_to_folder(self, source: str, top: str, path: str) -> None:
        """Saves a version of the project's ``path`` beneath ``top``, which is in the job's folder."""
        name = self._name(path)
        target = f"{top}/{f'_outside{name}' if name.startswith('/') else name}"
        if _is_folder(source):
            return self._make_folder(target)
        self._make_folder(folder := os.path.dirname(target))
        self._to_sync.add(folder)
        return _duplicate(source, target)

    def _make_folder(self, folder: str) -> None:
        if not os.path.isdir(folder):
            self._make_folder(parent := os.path.dirname(folder))
            own = self._base + folder
            mode = os.stat(own).st_mode & 0o777 | 0o700 if os.path.isdir(own) else None
            with contextlib.suppress(FileExistsError):  # another task is making it too
                os.mkdir(folder, mode or 0o777)
                if mode and (made := stat.S_IMODE(os.stat(folder).st_mode)) & mode != mode:
                    with contextlib.suppress(OSError):  # the launcher's umask is not the job's
                        os.chmod(folder, made | mode)
            self._made.add(folder)
            self._to_sync.add(parent)


def _with_parents(path: str) -> list[str]:
    return [path, *_with_parents(path.rpartition("/")[0])] if path else []


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_same(source: str, path: str) -> bool:
    """Tells whether both are links to one place, or files with the same bytes."""
    with contextlib.suppress(OSError):
        if os.path.islink(source) or os.path.islink(path):
            return os.readlink(source) == os.readlink(path)
        return os.path.samefile(source, path) or filecmp.cmp(source, path, shallow=False)
    return False


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _relink(link: str, target: str) -> None:
    os.unlink(link)
    os.symlink(target, link)


def _duplicate(source: str, target: str) -> None:
    """Gives a file a second name, or a synced copy on another filesystem."""
    _unlink(target)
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
