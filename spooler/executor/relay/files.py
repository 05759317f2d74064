"""A job's files, on their way to a worker and back."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from typing import BinaryIO

from .. import disk
from .line import Line
from .place import PIECE

JOB = "job"
"""The copy of the job's folder, within the worker's scratch folder."""

_THE_SPOOLS = re.compile(
    r"status\.json|attempts|tasks|result|\.?std(out|err)\.log(\..*)?|\.spool-(verdict|note)|\..*\.new"
)
_OF_A_RESULT = re.compile(r"status\.json|result|stdout\.log|\.inputs|tasks|\d+")
_KEPT_FRESH = re.compile(r"(.*/)?(checkpoints/[^./][^/]*|metrics\.csv|all\.log|err\.log)")


class _Changed(Exception):
    pass


class Files:
    def __init__(self, line: Line, bundle: str, folder: str) -> None:
        """``folder`` is a task's own, or else the ``bundle``."""
        self._line, self._bundle, self._folder = line, bundle, folder
        self._known: dict[str, tuple[int, int, int]] = {}

    def there(self, text: str) -> str:
        return text.replace(self._bundle, os.path.join(self._line.folder, JOB))

    def send(self, accepted: float, followed: dict[str, str]) -> dict[str, str]:
        """A task gets the drop's files but not what other tasks have left. Returns where the followed jobs now are."""
        is_task = self._folder != self._bundle
        paths = [(path, self._name(path)) for path in _walk(self._bundle, True, before=accepted if is_task else None)]
        paths += [(path, self._name(path)) for path in _walk(self._folder, True)] if is_task else []
        copies = {folder: f"after/{number}" for number, folder in enumerate(set(followed.values()))}
        for folder, copy in copies.items():
            paths += [(path, copy + path[len(folder) :]) for path in _walk(folder, False)]
        batch, size = [], 0
        for piece in (piece for path, name in paths for piece in _pieces(path, name)):
            batch.append(piece)
            if (size := size + len(piece[2]) + 1000) >= PIECE:
                self._line.ask("put", batch, may_repeat=False)
                batch, size = [], 0
        self._line.ask("put", batch, may_repeat=False)
        self._known = self._line.ask("listing", JOB)
        return {job: os.path.join(self._line.folder, copies[folder]) for job, folder in followed.items()}

    def _name(self, path: str) -> str:
        return JOB + path[len(self._bundle) :]

    def fetch(self, is_over: bool) -> None:
        """While it runs, only what a retry or a plot would need. What it has deleted of that goes here too."""
        found = self._line.ask("listing", JOB)
        result = self._name(os.path.join(self._folder, "result"))
        for name in sorted(found, key=result.__eq__):
            is_ours = name != result and any(
                _THE_SPOOLS.fullmatch(name[len(top) + 1 :].partition("/")[0])
                for top in [self._name(self._folder) if name.startswith(self._name(self._folder) + "/") else JOB]
            )
            if found[name] != self._known.get(name) and not is_ours and (is_over or _KEPT_FRESH.fullmatch(name)):
                try:
                    self._fetch(name, found[name])
                except _Changed:
                    found = {**self._known, **found}  # delete nothing: it may be the newest checkpoint
        for name in [name for name in self._known if name not in found and _KEPT_FRESH.fullmatch(name)]:
            del self._known[name]
            with contextlib.suppress(OSError):
                os.unlink(self._here(name))

    def _here(self, name: str) -> str:
        if not (path := os.path.normpath(self._bundle + name[len(JOB) :])).startswith(self._bundle + "/"):
            raise ValueError(f"the worker names a file outside the job's folder: {name}")
        return path

    def _fetch(self, name: str, stamp: tuple[int, int, int]) -> None:
        size, modified, mode = stamp

        def write(file: BinaryIO) -> None:
            while file.tell() < size:
                data, now = self._line.ask("get", name, file.tell()) or (b"", None)
                if not data or (now != modified and size > PIECE):
                    raise _Changed
                file.write(data)
            os.fchmod(file.fileno(), mode & 0o777 | 0o600)

        os.makedirs(os.path.dirname(path := self._here(name)), exist_ok=True)
        disk.when_there_is_room(lambda: disk.replace(path, write))
        self._known[name] = stamp


def _walk(top: str, is_own: bool, before: float | None = None) -> Iterator[str]:
    """The files and folders of a job that are not the spool's, or of another job those that make up its result."""
    for parent, folders, files in os.walk(top):
        for names in (folders, files):
            if is_own and parent == top:
                names[:] = [name for name in names if not _THE_SPOOLS.fullmatch(name)]
            elif not is_own:
                names[:] = filter(_OF_A_RESULT.fullmatch, names)
        yield parent
        for path in filter(os.path.isfile, (os.path.join(parent, name) for name in files)):
            if before is None or min((found := os.stat(path)).st_mtime, found.st_ctime) <= before:
                yield path


def _pieces(path: str, name: str) -> Iterator[tuple[str, int, bytes]]:
    yield name, (mode := os.stat(path).st_mode), b""
    if stat.S_ISREG(mode):
        with open(path, "rb") as file:
            while data := file.read(PIECE):
                yield name, mode, data
