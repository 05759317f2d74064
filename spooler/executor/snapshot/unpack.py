"""Makes an attempt's copy of its project. This runs in the job's first process, before its command.

The copy lies in a private **base** folder, at the project's own absolute path: ``BASE/home/ada/project``. Each folder
on that path, and each folder of the copy, gets a link to every entry of the real one that is not copied. So ``data/``
and ``../data`` lead to the real files, and a path in the base maps to the real one by dropping the base.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence

from ..paths import SNAPSHOT_STARTUP_FOLDER
from ..protocol import Launch, SnapshotLaunch
from ..system import disk
from . import delivery, index, spares
from .index import File, Index, Packs
from .project_paths import ProjectPaths

_MOST_ABOVE = 1000
"""A folder beyond the project's parent that has more entries, as /tmp may, gets no links."""
_GIT_TAKES = 60.0
_SHA256 = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256"


class NoDirectory(Exception):
    """The job's directory is neither in the snapshot nor on the disk."""


def enter(launch: Launch) -> Launch:
    """Makes the copy, changes to the job's directory in it, and returns the launch with its paths turned to it."""
    assert launch.snapshot
    plan = SnapshotLaunch(*launch.snapshot)
    snapshot, cwd = index.read(plan.folder), os.path.realpath(plan.cwd)
    if os.path.lexists(plan.base):
        delivery.deliver_leftovers(plan)
    for folder in plan.dependencies:
        if os.path.exists(kept := f"{folder}/{delivery.KEPT}"):
            disk.warn(f"a job that this one comes after has files that are not in the project, but in {kept}")
    if plan.makes_cwd:
        os.makedirs(cwd, exist_ok=True)
    unfinished = delivery.unfinished(plan)
    delivery.remove(unfinished)
    os.makedirs(os.path.dirname(unfinished), 0o700, exist_ok=True)
    linked = _Copy(snapshot, plan, unfinished, launch.env).make(cwd if _is_inside(cwd, snapshot) else snapshot.root)
    os.rename(unfinished, plan.base)
    return _change_to_copy(launch, plan, snapshot, linked)


def join(launch: Launch) -> Launch:
    """Does what ``enter`` does for a further process of the job, with the copy that is there or is being made."""
    assert launch.snapshot
    plan = SnapshotLaunch(*launch.snapshot)
    while not os.path.exists(linked := f"{plan.base}/{delivery.LINKED}"):
        time.sleep(0.05)
    with open(linked) as file:
        return _change_to_copy(launch, plan, index.read(plan.folder), json.load(file))


def _is_inside(folder: str, snapshot: Index) -> bool:
    return f"{folder}/".startswith(f"{snapshot.root}/")


def _change_to_copy(launch: Launch, plan: SnapshotLaunch, snapshot: Index, linked: list[str]) -> Launch:
    cwd = os.path.realpath(plan.cwd)
    try:
        os.chdir(cwd := plan.base + cwd if _is_inside(cwd, snapshot) else plan.cwd)
    except OSError as error:
        raise NoDirectory(f"cannot run in {plan.cwd}: {error.strerror}") from None
    return _turned_to_copy(launch, snapshot, plan.base + snapshot.root, cwd, linked)


def _turned_to_copy(launch: Launch, snapshot: Index, copy: str, cwd: str, linked: list[str]) -> Launch:
    names = {path[len(snapshot.root) + 1 :] for path in linked if path.startswith(f"{snapshot.root}/")}
    paths = ProjectPaths(snapshot, names)
    env = {name: text if name == "HOME" else paths.turned_to(copy, text) for name, text in launch.env.items()}
    env |= {"PWD": cwd, "SPOOL_PROJECT": snapshot.root, "SPOOL_SNAPSHOT": copy}
    if launch.adds_to_pythonpath:
        env["PYTHONPATH"] = f"{SNAPSHOT_STARTUP_FOLDER}:{env['PYTHONPATH']}"
    if ".venv" in names:  # or "uv run" would install the copy into the project's own environment
        env.setdefault("UV_NO_SYNC", "1")
    return launch._replace(argv=[paths.turned_to(copy, word) for word in launch.argv], env=env)


class _Copy:
    """A copy that is being made. Paths in it are spelled as the real ones, and get the base only to be created."""

    def __init__(self, snapshot: Index, plan: SnapshotLaunch, base: str, env: dict[str, str]) -> None:
        self._snapshot, self._plan, self._base = snapshot, plan, base
        self._root = snapshot.root
        self._git_env = {name: value for name, value in env.items() if not name.startswith("GIT_")}
        self._results = delivery.earlier_results(plan, self._results_of_plain_jobs())

    def _results_of_plain_jobs(self) -> set[str]:
        """Returns what a dependency with no snapshot may have written: all that is new or changed, and is not code.

        Such a job writes in the project itself, and leaves no list.
        """
        if all(os.path.exists(f"{folder}/{index.NAME}") for folder in self._plan.dependencies):
            return set()
        snapshot, folders = self._snapshot, self._snapshot.folders()
        known = {*folders, *snapshot.links, *snapshot.left_in_place}
        found = set()
        with Packs(self._plan.folder) as packs:
            for path in (path for folder in folders for path in _entries(f"{self._root}/{folder}".rstrip("/"))):
                if (name := path[len(self._root) + 1 :]) in known or name.endswith(index.CODE):
                    continue
                if not (file := snapshot.files.get(name)):
                    found.add(path)
                elif not (file.is_tracked or packs.is_same(file, path)):
                    found.add(path)
                    disk.warn(f"{name} is read as it is now, since a job that this one comes after may have written it")
        return found

    def make(self, cwd: str) -> list[str]:
        """Returns the paths that are links to the real ones."""
        snapshot, root, base = self._snapshot, self._root, self._base
        copied = {f"{root}/{name}".rstrip("/") for name in snapshot.folders()}
        # From a directory that is a link, ".." would lead to the real project.
        on_the_way = {cwd, *_parents(cwd)} if os.path.isdir(cwd) else set(_parents(root))
        folders, files = (copied | on_the_way) - {""}, self._files()
        taken = {*folders, *files, *(f"{root}/{name}" for name in snapshot.links)}
        linked = [path for folder in on_the_way - copied for path in self._all_in(folder) if path not in taken]
        linked += self._to_link([path for folder in copied for path in _entries(folder) if path not in taken])
        there = self._start_base(folders, set(files), set(linked))
        for folder in sorted(folders - there):
            os.mkdir(base + folder)
        with Packs(self._plan.folder) as packs:
            for path in files.keys() - there:
                packs.unpack(files[path], base + path)
        for name, target in snapshot.links.items():
            os.symlink(delivery.target_in_copy(snapshot, self._plan, target), f"{base}{root}/{name}")
        for path in set(linked) - there:
            os.symlink(path, base + path)
        with contextlib.suppress(OSError):
            if f"{root}/.git" not in there:
                self._make_repository(linked)
        with open(f"{base}/{delivery.LINKED}", "w") as file:  # last, so that its time is the copy's
            json.dump(linked, file)
        return linked

    def _files(self) -> dict[str, File]:
        """The files to unpack. An untracked one that an earlier attempt or job has replaced is a result, not code."""
        files = {f"{self._root}/{name}": file for name, file in self._snapshot.files.items()}
        for path in self._results & files.keys():
            if not files[path].is_tracked and os.path.exists(path):
                del files[path]
        return files

    def _start_base(self, folders: set[str], files: set[str], linked: set[str]) -> set[str]:
        """Makes the base, from a spare if there is one. Returns those of the paths that it has already."""
        if spares.take(self._plan, self._base):
            with contextlib.suppress(OSError):
                made_ns = os.stat(f"{self._base}/{delivery.LINKED}").st_ctime_ns
                (pruner := spares.Pruner(self._base, self._snapshot, made_ns)).prune("", folders, files, linked)
                return pruner.intact
            delivery.remove(self._base)
        os.mkdir(self._base)
        return set()

    def _all_in(self, folder: str) -> list[str]:
        entries = _entries(folder)
        is_far_above = len(folder) < len(os.path.dirname(self._root).rstrip("/"))
        return [] if is_far_above and len(entries) > _MOST_ABOVE else entries

    def _to_link(self, paths: list[str]) -> list[str]:
        """Leaves out those of the project's entries that are new since the submit, unless they are data."""
        known = {f"{self._root}/{name}" for name in self._snapshot.left_in_place} | self._results
        new = [path for path in paths if path not in known]
        if unknown := b"".join(os.fsencode(path) + b"\0" for path in new):
            ignored = self._git(self._root, "check-ignore", "--no-index", "-z", "--stdin", stdin=unknown)
            known.update(os.fsdecode(ignored).split("\0"))
        return [path for path in paths if path in known]

    def _make_repository(self, linked: Sequence[str]) -> None:
        """Gives the copy a ``.git`` that is at the submit's commit and borrows the real one's objects.

        Programs find the project's top by it, and log the commit.
        """
        snapshot, real = self._snapshot, self._snapshot.repository
        commit, ref = snapshot.commit or "", f"refs/heads/{snapshot.branch or 'main'}"
        inside = (path[len(self._root) :] for path in linked if path.startswith(f"{self._root}/") and "\n" not in path)
        files = {
            "HEAD": f"ref: {ref}" if snapshot.branch or not commit else commit,
            "objects/info/alternates": f"{real}/objects",
            "info/exclude": "\n".join(inside),  # a pattern for folders does not match a link to one
            **({ref: commit} if commit and snapshot.branch else {}),
            **({"config": _SHA256} if len(commit) == 64 else {}),
        }
        os.makedirs(f"{(own := f'{self._base}{self._root}/.git')}/refs")
        for name, text in files.items():
            os.makedirs(os.path.dirname(f"{own}/{name}"), exist_ok=True)
            with open(f"{own}/{name}", "wb") as file:
                file.write(os.fsencode(f"{text}\n"))
        for name, copy in (("packed-refs", shutil.copy), ("shallow", shutil.copy), ("refs/tags", shutil.copytree)):
            with contextlib.suppress(FileNotFoundError):
                copy(f"{real}/{name}", f"{own}/{name}")
        if commit:
            self._git(self._base + self._root, "--git-dir=.git", "read-tree", commit)

    def _git(self, folder: str, *words: str, stdin: bytes = b"") -> bytes:
        """Returns what git prints, or nothing if it cannot be run."""
        argv, env = ["git", "-c", "core.fsmonitor=", "-C", folder, *words], self._git_env
        try:
            return subprocess.run(argv, input=stdin, env=env, capture_output=True, timeout=_GIT_TAKES).stdout
        except (OSError, subprocess.SubprocessError):
            return b""


def _parents(path: str) -> Iterator[str]:
    """Yields the folders above an absolute path. The last, which is /, is spelled as the empty text."""
    while path:
        yield (path := path.rpartition("/")[0])


def _entries(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder or "/") if name not in index.NEVER_LINKED]
    except OSError:
        return []
