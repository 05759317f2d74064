"""Compares the code that a job saved at its submit with the files as they are now.

A retry runs the saved code. This tells when that is out of date, and gives what should take its place.
"""

from functools import cached_property
from pathlib import Path

from spooler.client.drops.snapshot import Project
from spooler.executor.serialization import sources
from spooler.model.errors import SpoolError
from spooler.model.text import read_start


class SavedSources:
    """A function job's snapshot. Jobs that share its file can share one of these."""

    def __init__(self, file: Path) -> None:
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


def _differs(path: str, text: bytes) -> bool:
    """False for a file that is gone or never was one, such as a notebook's cell, since there is nothing newer."""
    try:
        return read_start(path, len(text) + 1) != text
    except (OSError, SpoolError):
        return False
