"""What is known of the ledger from outside it.

A ledger that has lost its last commits, with its write-ahead log, is still a sound database. So each commit is noted
here once it is on the disk. The note is not synced: it may fall behind the ledger, but is never ahead of a whole one.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from spooler.model import durable

_SIZE = 512  # one sector, rewritten in place: it does not tear, and needs no room on a full disk
_FIRST_LINE_SIZE = 32


class MarkerState(NamedTuple):
    format: int = 0
    boot: str | None = None
    """Of the machine, for as long as a daemon has the ledger open."""
    has_log: bool = False
    """SQLite removes the write-ahead log only as it closes the ledger."""
    damage: str | None = None
    """From when it is found until the rebuild is done."""
    aside: str | None = None
    """The name of the folder that the damaged ledger goes to."""
    is_condemned: bool = False
    """True until all of it is there."""


class CommitMarker:
    """Two lines of JSON: the job that the last commit changed, with its count of changes; then the ``MarkerState``."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.last_change, self.state = (0, 0), MarkerState()
        first, _, second = os.pread(self._file, _SIZE, 0).partition(b"\n")
        with contextlib.suppress(ValueError, TypeError, LookupError):  # then the ledger must speak for itself
            job_id, changes = map(int, json.loads(first))
            self.last_change = job_id, changes
            known = json.loads(second)
            self.state = MarkerState(**{name: known[name] for name in MarkerState._fields if name in known})
        self._path = path

    def close(self) -> None:
        os.close(self._file)

    def save_commit(self, job_id: int, changes: int) -> None:
        self.last_change = job_id, changes
        with contextlib.suppress(OSError):  # the commit holds all the same
            os.pwrite(self._file, self._first_line(), 0)

    def _first_line(self) -> bytes:
        return (b"[%d, %d]" % self.last_change).ljust(_FIRST_LINE_SIZE - 1) + b"\n"

    def write(self, **changes: Any) -> None:
        """On the disk when this returns."""
        self.state = self.state._replace(**changes)
        os.pwrite(self._file, (self._first_line() + json.dumps(self.state._asdict()).encode()).ljust(_SIZE), 0)
        os.fsync(self._file)
        durable.sync(self._path.parent)
