"""Creates, reads and appends to attempts' records for the daemon. ``executor/protocol.py`` says what is in one."""

import contextlib
import fcntl
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from spooler.executor import lease, protocol
from spooler.host.machine import boot_id
from spooler.model import durable
from spooler.model.status import Allocation, Request, Status

POLL = 0.25
"""How often to look at an attempt whose launcher is not connected to this daemon."""

_DAEMONS_FIELDS = ("format", "boot", "cgroup", "sent", "stop", "time_limit", "gone", "leased")
_MODE = os.O_RDWR | os.O_APPEND


class Granted(NamedTuple):
    """What an attempt was given. It is kept in the record's first line, under the key ``booked``.

    A rebuild of the ledger reads it there, since status.json is written late and its owner can change it.
    """

    user: str
    started: str | None
    request: Request
    allocation: Allocation
    grace: float
    is_remote: bool

    @classmethod
    def of(cls, job: Status) -> "Granted":
        return cls(job.user, job.started, job.request, job.allocation, job.grace, bool(job.dask))

    def put_into(self, job: Status) -> Status:
        """Copies these values into a status, as the reverse of ``of``. The record names no remote job's cluster."""
        cluster = (job.dask or "-") if self.is_remote else None
        return job._replace(
            started=self.started, request=self.request, allocation=self.allocation, grace=self.grace, dask=cluster
        )


class AttemptRecord:
    """One attempt's record in ``state/attempts/``.

    The launcher gets a descriptor of it, so the job's owner can write anything there. Where that matters, the daemon
    writes its own lines to a **trusted copy** as well, which it hands to no one, and reads them back from there.
    """

    def __init__(self, path: Path, has_trusted_copy: bool) -> None:
        self.former_paths: list[str] = []
        """The names that it had before it moved on to another task of its lease."""
        self._name(path, has_trusted_copy)

    def _name(self, path: Path, has_trusted_copy: bool) -> None:
        self.path = str(path)
        self.trusted_copy = f"{path}.booking" if has_trusted_copy else None
        self.paths = [self.trusted_copy, self.path] if self.trusted_copy else [self.path]

    def create(self, job: Status) -> None:
        """Writes the first line. It is not synced, since a reboot loses the attempt whether or not it has a record."""
        limit = {"time_limit": protocol.TimeLimit(job.booking.time)} if job.booking.time else {}
        header = protocol.line(format=protocol.FORMAT, boot=boot_id(), booked=Granted.of(job), **limit)
        for path in self.paths:
            try:
                durable.create(path, header, 0o600, synced=False)
            except FileExistsError:  # left by a start that was never committed
                os.unlink(path)
                durable.create(path, header, 0o600, synced=False)

    def add_lease(self, tasks: Sequence[int]) -> None:
        """Names the tasks of a lease, and syncs the record, so that its lack of steps shows that none has started."""
        self.append(leased=tasks)
        durable.sync(self.path)
        durable.sync(os.path.dirname(self.path))

    def recall_lease(self) -> list[lease.Step] | None:
        """Lets no further task of the lease start, and returns its steps, or None if the record has been deleted."""
        is_held = self.is_held()
        try:
            descriptor = os.open(self.path, _MODE)
        except FileNotFoundError:
            return None
        try:
            if is_held:
                protocol.append_line(descriptor, lease.RECALL)
            data = os.pread(descriptor, protocol.MAX_RECORD, 0)
        finally:
            os.close(descriptor)
        return lease.steps_in(data) if b'"leased"' in data else None

    def steps(self) -> list[lease.Step]:
        """Those of a lease that has been recalled."""
        with open(self.path, "rb") as file:
            return lease.steps_in(file.read(protocol.MAX_RECORD))

    def move_to(self, path: Path) -> None:
        """Makes it another task's. It keeps its former names too, by which a daemon looks until that is committed."""
        if (moved := AttemptRecord(path, bool(self.trusted_copy))).path == self.path:
            return
        for old, new in zip(self.paths, moved.paths, strict=True):
            with contextlib.suppress(FileNotFoundError):  # left by a move that was never committed
                os.unlink(new)
            with contextlib.suppress(FileNotFoundError):  # a power cut may have taken the trusted copy
                os.link(old, new)
        self.former_paths = self.paths
        self._name(path, bool(self.trusted_copy))

    def read(self) -> protocol.Record:
        theirs = _read(self.path)
        if not self.trusted_copy or not os.path.exists(self.path):
            return theirs
        ours = _read(self.trusted_copy)
        return theirs._replace(**{name: getattr(ours, name) for name in _DAEMONS_FIELDS})

    def spawned(self) -> protocol.Process | None:
        """The launcher that the daemon started. A wrapper's child or the job's owner may name another in the record."""
        return _read(self.trusted_copy or self.path).spawned

    def granted(self) -> Granted | None:
        """What the attempt was given, with its time limit as it is now."""
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            with open(self.trusted_copy or self.path, "rb") as file:
                header = file.read(protocol.MAX_RECORD).split(b"\n")[1]
            user, started, request, allocation, *rest = json.loads(header)["booked"]
            request, limit = Request(*request), _read(self.trusted_copy or self.path).time_limit
            request = request._replace(time=limit.seconds or None) if limit else request
            return Granted(user, started, request, Allocation(*map(tuple, allocation)), *rest)
        return None

    def has_room_for_a_limit(self) -> bool:
        """Only the start of a record is read, and changes of the limit must not push an order or the ending out."""
        return os.path.getsize(self.trusted_copy or self.path) < protocol.MAX_RECORD // 2

    def append(self, **fields: Any) -> None:
        line = protocol.line(**fields)
        for path in self.paths:
            descriptor = os.open(path, _MODE)
            try:
                protocol.append_line(descriptor, line)
            finally:
                os.close(descriptor)

    def append_or_undo(self, **fields: Any) -> None:
        """Appends a line that is of no use unless the launcher has it too. Taking it back needs no room on the disk."""
        size = os.path.getsize(self.paths[0])
        try:
            self.append(**fields)
        except OSError:
            if self.trusted_copy:
                os.truncate(self.trusted_copy, size)
            raise

    def lock(self) -> int:
        """Locks the record, and returns a descriptor for a launcher. The lock lasts until all its copies are closed."""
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
        for path in (*self.former_paths, *self.paths):
            with contextlib.suppress(OSError):  # the next daemon removes what is left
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
