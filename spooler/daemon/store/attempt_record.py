"""The daemon's end of an attempt's record. ``executor/protocol.py`` says what is in one."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from spooler.executor import protocol
from spooler.host.machine import boot_id
from spooler.model import durable
from spooler.model.status import Allocation, Request, Status

POLL = 0.25
"""How often to look at an attempt whose launcher is not ours to listen to."""


_OURS = ("format", "boot", "cgroup", "sent", "stop")
_MODE = os.O_RDWR | os.O_APPEND


class Granted(NamedTuple):
    """What an attempt was given, for a rebuild of the ledger: its status.json comes late, and is its owner's."""

    user: str
    started: str | None
    request: Request
    allocation: Allocation
    grace: float
    is_relayed: bool


class AttemptRecord:
    """The owner of a job can write to its record. So on a shared spool, what the daemon puts there it also keeps in a
    **booking**, a file that it hands to no one, and reads back from there.
    """

    def __init__(self, path: Path, is_shared: bool) -> None:
        self.path = str(path)
        self.trusted_copy = f"{path}.booking" if is_shared else None
        self.paths = [self.trusted_copy, self.path] if self.trusted_copy else [self.path]

    def create(self, job: Status) -> None:
        """Not synced: after a reboot the attempt is lost, whether its record is there or not."""
        granted = Granted(job.user, job.started, job.request, job.allocation, job.grace, bool(job.dask))
        header = protocol.line(format=protocol.FORMAT, boot=boot_id(), booked=granted)
        for path in self.paths:
            try:
                durable.create(path, header, 0o600, synced=False)
            except FileExistsError:  # of a start that was never committed
                os.unlink(path)
                durable.create(path, header, 0o600, synced=False)

    def read(self) -> protocol.Record:
        theirs = _read(self.path)
        if not self.trusted_copy or not os.path.exists(self.path):
            return theirs
        ours = _read(self.trusted_copy)
        return theirs._replace(**{name: getattr(ours, name) for name in _OURS})

    def spawned(self) -> protocol.Process | None:
        """The launcher that the daemon started, whatever a wrapper's child or another user's record may claim."""
        return _read(self.trusted_copy or self.path).spawned

    def granted(self) -> Granted | None:
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            with open(self.trusted_copy or self.path, "rb") as file:
                header = file.read(protocol.MAX_RECORD).split(b"\n")[1]
            user, started, request, allocation, *rest = json.loads(header)["booked"]
            return Granted(user, started, Request(*request), Allocation(*map(tuple, allocation)), *rest)
        return None

    def append(self, **fields: Any) -> None:
        line = protocol.line(**fields)
        for path in self.paths:
            descriptor = os.open(path, _MODE)
            try:
                protocol.append_line(descriptor, line)
            finally:
                os.close(descriptor)

    def lock(self) -> int:
        """A descriptor to hand to a launcher. The lock lasts until every copy of it is closed."""
        descriptor = os.open(self.path, _MODE)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def is_held(self) -> bool:
        try:
            os.close(self.lock())
        except FileNotFoundError:
            pass
        except BlockingIOError:
            return True
        return False

    def remove(self) -> None:
        for path in self.paths:
            with contextlib.suppress(OSError):  # the next start sweeps up
                os.unlink(path)


def _read(path: str) -> protocol.Record:
    try:
        descriptor = os.open(path, _MODE)
    except FileNotFoundError:
        return protocol.Record()
    try:
        return protocol.read(descriptor)
    finally:
        os.close(descriptor)
