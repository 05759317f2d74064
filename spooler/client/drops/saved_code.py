"""Compares the code that a job saved at its submit with the files as they are now.

A retry runs the saved code. This tells when that is out of date, and gives what should take its place.
"""

import contextlib
import os
from functools import cached_property
from pathlib import Path

from spooler.client.drops.own_sources import Project
from spooler.executor.serialization import sources
from spooler.executor.snapshot import index
from spooler.model.errors import SpoolError
from spooler.model.layout import JobFolder
from spooler.model.script import read_script
from spooler.model.shell_tools import calls_in
from spooler.model.submission import Submission
from spooler.model.text import read_start


class SavedSources:
    """A function job's saved sources. Jobs that share its file can share one of these."""

    why_frozen = "the functions of {} were copied out of it; only a new submit runs the new ones"

    def __init__(self, file: Path) -> None:
        self.name = file.name
        self._saved = saved = sources.decode(file.read_bytes())
        changed = [path for path, text in saved.texts.items() if _differs(path, text)]
        self.replaceable = [path for path in changed if path not in saved.shown]
        """The files that have changed since the submit, and that ``current`` has as they are now."""
        self.frozen = [path for path in changed if path in saved.shown]
        """The scripts that have changed. Their functions were pickled whole, so only a new submit can renew them."""

    @cached_property
    def current(self) -> bytes:
        """The content that the saved file would have today."""
        return Project().retake(self._saved)


class SavedScript:
    """The copy that a script job runs. It has the same members as ``SavedSources``."""

    why_frozen = "{} cannot take a new header or new calls of conda or module; only a new submit runs the new script"

    def __init__(self, folder: JobFolder) -> None:
        sent = Submission.read(folder.submission)
        name, self._original = sent.script[0], Path(sent.original)
        self.name = JobFolder.aside(name) if name in JobFolder.RESERVED else name
        self.replaceable: list[str] = []
        self.frozen: list[str] = []
        copy = folder.path / self.name
        # The two also differ if the user has edited the copy, and then the copy is the newer one.
        if sent.original and _differs(sent.original, copy.read_bytes()) and _is_newer(self._original, copy):
            is_alike = _read_at_submit(self._original) == _read_at_submit(copy)
            (self.replaceable if is_alike else self.frozen).append(sent.original)

    @property
    def current(self) -> bytes:
        return self._original.read_bytes()


class SavedProject:
    """The copy of a checkout that a job with the ``snapshot`` option runs in. It is never replaced."""

    why_frozen = "the snapshot of {} stays as it was; only a new submit runs the new code"

    def __init__(self, folder: JobFolder) -> None:
        self.name, self.current = folder.snapshot.name, b""
        self.replaceable: list[str] = []
        saved = index.read(folder.where)
        with index.Packs(folder.where) as packs:
            files = ((f"{saved.root}/{name}", file) for name, file in saved.files.items())
            self.frozen = [path for path, file in files if os.path.exists(path) and not packs.is_same(file, path)]


def _is_newer(one: Path, other: Path) -> bool:
    return os.stat(one).st_ctime_ns >= os.stat(other).st_mtime_ns


def _read_at_submit(script: Path) -> object:
    """Returns what the daemon learns from a script only once, when it accepts the job. It is None for a faulty one."""
    with contextlib.suppress(SpoolError):
        header = read_script(script)
        calls = calls_in([*header.interpreter, str(script)], None, str(script))
        places = {call._replace(name="") for call in calls}
        return header.interpreter, header.options, header.is_for_slurm, header.slurm, places
    return None


def _differs(path: str, text: bytes) -> bool:
    """False for a file that is gone or never was one, such as a notebook's cell, since there is nothing newer."""
    try:
        return read_start(path, len(text) + 1) != text
    except (OSError, SpoolError):
        return False
