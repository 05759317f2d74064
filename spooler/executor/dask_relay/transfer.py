"""Copies a job's files to a Dask worker and back.

The names of the files that come back are the worker's choice, so one outside the job's folder is refused.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from typing import BinaryIO

from ..system import disk, log_rotation, output_span
from .rpc import WorkerRpc
from .worker import PIECE

JOB = "job"
"""The name of the copy of the job's folder, within the slot's scratch folder."""

_SPOOL_FILES = re.compile(
    r"status\.json|attempts|tasks|result|\.?std(out|err)\.log(\..*)?|\.spool-(verdict|note)|\..*\.new"
)
_NOT_FETCHED = re.compile(r"\.?std(out|err)\.log(\.1|\.offset|\.span)?|\.+spool-verdict.*|\.result\.new")
_RESULT_FILES = re.compile(r"status\.json|result|stdout\.log|\.inputs|\.claims|tasks|\d+")
_FETCHED_WHILE_RUNNING = re.compile(r"(.*/)?(checkpoints/[^./][^/]*|metrics\.csv|all\.log|err\.log)")


class _FileChanged(Exception):
    """A file on the worker changed or vanished while it was being fetched."""


class FileTransfer:
    """Sends one attempt's files to its worker, and fetches those that have changed there."""

    def __init__(self, worker: WorkerRpc, bundle: str, folder: str) -> None:
        """``bundle`` is the job's folder. ``folder`` is the task's own folder, or the same if this is no task."""
        self._worker, self._bundle, self._folder = worker, bundle, folder
        self._known: dict[str, tuple[int, int, int]] = {}
        self._shared: dict[str, int | None] = {}

    def remote(self, text: str) -> str:
        """Replaces the path of the job's folder, wherever ``text`` has it, by that of its copy on the worker."""
        return text.replace(self._bundle, os.path.join(self._worker.folder, JOB))

    def send(self, accepted: float, dependencies: dict[str, str]) -> dict[str, str]:
        """Sends the job's files and its dependencies' results, and returns the dependencies' folders on the worker.

        A task gets the drop's files, but not what other tasks have left in the sweep's folder.
        """
        is_task = self._folder != self._bundle
        own = list(_walk(self._bundle, is_own=True, before=accepted if is_task else None))
        if is_task:
            own += _walk(self._folder, is_own=True)
        paths = [(path, self._name(path)) for path in own]
        copies = {folder: f"after/{number}" for number, folder in enumerate(set(dependencies.values()))}
        for folder, copy in copies.items():
            paths += [(path, copy + path[len(folder) :]) for path in _walk(folder, is_own=False)]
        self._shared = {path: _changed_at(path) for path, _ in paths}
        batch, size = [], 0
        for piece in (piece for path, name in paths for piece in _pieces_to_send(path, name)):
            batch.append(piece)
            if (size := size + len(piece[2]) + 1000) >= PIECE:
                self._worker.ask("put", batch, may_repeat=False)
                batch, size = [], 0
        self._worker.ask("put", batch, may_repeat=False)
        self._known = self._worker.ask("list_files", JOB)
        return {job: os.path.join(self._worker.folder, copies[folder]) for job, folder in dependencies.items()}

    def _name(self, path: str) -> str:
        return JOB + path[len(self._bundle) :]

    def fetch(self, is_over: bool) -> None:
        """Fetches the files that have changed on the worker.

        While the job runs, it fetches only what a retry or a plot would need: checkpoints, metrics and the logger's
        files. If the job has deleted one of those, it is deleted here too.
        """
        found = self._worker.ask("list_files", JOB)
        own = self._name(self._folder)
        for name in sorted(found, key=lambda name: name == f"{own}/result"):  # the result comes last
            is_due = is_over or _FETCHED_WHILE_RUNNING.fullmatch(name)
            is_wanted = is_due and not _NOT_FETCHED.fullmatch(name.removeprefix(f"{own}/"))
            if is_wanted and found[name] != self._known.get(name):
                try:
                    self._fetch(name, found[name])
                except _FileChanged:
                    found = {**self._known, **found}  # delete nothing: it may be the newest checkpoint
        for name in [name for name in self._known if name not in found and _FETCHED_WHILE_RUNNING.fullmatch(name)]:
            del self._known[name]
            with contextlib.suppress(OSError):
                os.unlink(self._local(name))

    def _local(self, name: str) -> str:
        if not (path := os.path.normpath(self._bundle + name[len(JOB) :])).startswith(self._bundle + "/"):
            raise ValueError(f"the worker names a file outside the job's folder: {name}")
        return path

    def _fetch(self, name: str, stamp: tuple[int, int, int]) -> None:
        size, modified, mode = stamp

        def write(file: BinaryIO) -> None:
            while file.tell() < size:
                data, now = self._worker.ask("get", name, file.tell()) or (b"", None)
                if not data or (now != modified and size > PIECE):
                    raise _FileChanged
                file.write(data)
            os.fchmod(file.fileno(), mode & 0o777 | 0o600)

        path = self._local(name)
        if path in (f"{self._bundle}/status.json", f"{self._folder}/status.json"):  # that name is the daemon's
            path += ".dropped"
        with contextlib.ExitStack() as held:
            if not path.startswith(self._folder + "/") and not stat.S_ISDIR(mode):  # other tasks may write it too
                lock = os.open(self._bundle, os.O_RDONLY)
                held.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX)
                if _changed_at(path) != self._shared.get(path):
                    disk.warn(f"{path} has been written since this task began, so its own is in {self._folder}")
                    path = self._folder + path[len(self._bundle) :]
            os.makedirs(path if stat.S_ISDIR(mode) else os.path.dirname(path), exist_ok=True)
            if stat.S_ISLNK(mode) and (link := self._worker.ask("get", name, 0)):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                os.symlink(os.fsdecode(link[0]).replace(self.remote(self._bundle), self._bundle), path)
            elif stat.S_ISREG(mode):
                disk.when_there_is_room(lambda: disk.replace(path, write))
            self._shared[path] = _changed_at(path)
        self._known[name] = stamp


def _changed_at(path: str) -> int | None:
    return os.lstat(path).st_ctime_ns if os.path.lexists(path) else None


def _walk(top: str, is_own: bool, before: float | None = None) -> Iterator[str]:
    """Yields the files and folders to send from a job's folder.

    For the job itself (``is_own``), that is all but the spool's own files. For a dependency, it is those that make up
    its result. Files that are newer than ``before`` are left out.
    """
    for parent, folders, files in os.walk(top):
        for names in (folders, files):
            if is_own and parent == top:
                names[:] = [name for name in names if not _SPOOL_FILES.fullmatch(name)]
            elif not is_own:
                names[:] = filter(_RESULT_FILES.fullmatch, names)
        yield parent
        links = (os.path.join(parent, name) for name in (*folders, *files))
        yield from (path for path in links if os.path.islink(path) and not os.path.isfile(path))
        for path in filter(os.path.isfile, (os.path.join(parent, name) for name in files)):
            if before is None or min((found := os.stat(path)).st_mtime, found.st_ctime) <= before:
                yield path


def _pieces_to_send(path: str, name: str) -> Iterator[tuple[str, int, bytes]]:
    is_output_file = not name.startswith(JOB) and os.path.basename(path) == "stdout.log" and os.path.islink(path)
    return _own_output(path, name) if is_output_file else _pieces(path, name)


def _own_output(log: str, name: str) -> Iterator[tuple[str, int, bytes]]:
    """Yields a dependency's share of its ``output`` file as a plain log.

    If that share is in doubt, it yields the span instead, so that the job is told why if it asks for that result.
    """
    mode, position = stat.S_IFREG | 0o600, 0
    yield name, mode, b""
    span = output_span.current(log, is_over=True)
    while not (span and span.doubt) and (data := output_span.piece(log, position, PIECE, is_over=True)[1]):
        position += len(data)
        yield name, mode, data
    if (span := output_span.current(log, is_over=True)) and span.doubt:
        yield log_rotation.span_file(name), mode, span.encode()


def _pieces(path: str, name: str) -> Iterator[tuple[str, int, bytes]]:
    """Yields a file as pieces for ``worker.put``. A link to a file is sent as that file, and any other as a link."""
    mode = (os.stat if os.path.isfile(path) else os.lstat)(path).st_mode
    yield name, mode, os.fsencode(os.readlink(path)) if stat.S_ISLNK(mode) else b""
    if stat.S_ISREG(mode):
        with open(path, "rb") as file:
            while data := file.read(PIECE):
                yield name, mode, data
