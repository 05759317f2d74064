"""A small file beside the ledger, ``state/tally``, that shows when the ledger has lost commits or is damaged.

A ledger that has lost its last commits, with its write-ahead log, is still a sound database. So each commit is written
here once it is on the disk. That write is not synced: the marker may fall behind the ledger, but is never ahead of an
intact one.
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
    """What the daemon remembers about the ledger's file. The field names are JSON keys on disk."""

    format: int = 0
    boot: str | None = None
    """The machine's boot id, which is set for as long as a daemon has the ledger open."""
    has_log: bool = False
    """Whether the write-ahead log should exist. SQLite removes it only as it closes the ledger."""
    damage: str | None = None
    """What was wrong with the ledger. It is set from when the damage is found until the rebuild is done."""
    aside: str | None = None
    """The name of the folder that the damaged ledger goes to."""
    is_condemned: bool = False
    """True from when the damage is found until all the ledger's files are in that folder."""


class CommitMarker:
    """Reads and writes the marker file.

    It has two lines of JSON: the job that the last commit changed, with its count of changes; then the ``MarkerState``.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.last_change, self.state = (0, 0), MarkerState()
        first, _, second = os.pread(self._file, _SIZE, 0).partition(b"\n")
        with contextlib.suppress(ValueError, TypeError, LookupError):  # an unreadable marker is ignored
            job_id, changes = map(int, json.loads(first))
            self.last_change = job_id, changes
            known = json.loads(second)
            self.state = MarkerState(**{name: known[name] for name in MarkerState._fields if name in known})
        self._path = path

    def close(self) -> None:
        os.close(self._file)

    def save_commit(self, job_id: int, changes: int) -> None:
        self.last_change = job_id, changes
        with contextlib.suppress(OSError):  # the commit is valid without the marker
            os.pwrite(self._file, self._first_line(), 0)

    def _first_line(self) -> bytes:
        return (b"[%d, %d]" % self.last_change).ljust(_FIRST_LINE_SIZE - 1) + b"\n"

    def write(self, **changes: Any) -> None:
        """Changes these fields of the state, and syncs the file."""
        self.state = self.state._replace(**changes)
        os.pwrite(self._file, (self._first_line() + json.dumps(self.state._asdict()).encode()).ljust(_SIZE), 0)
        os.fsync(self._file)
        durable.sync(self._path.parent)
