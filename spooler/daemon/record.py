"""The daemon's end of an attempt's record. ``executor/protocol.py`` says what is in one."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spooler.executor import protocol
from spooler.host.machine import boot_id
from spooler.model import durable

POLL = 0.25
"""How often to look at an attempt whose launcher is not ours to listen to."""


_OURS = ("format", "boot", "cgroup", "sent", "stop")


class RecordFile:
    """The owner of a job can write to its record. So on a shared spool, what the daemon puts there it also keeps in a
    **booking**, a file that it hands to no one, and reads back from there.
    """

    def __init__(self, path: Path, is_shared: bool) -> None:
        self.path = path
        self.booking = path.with_suffix(".booking") if is_shared else None
        self.paths = [self.booking, path] if self.booking else [path]

    def create(self) -> None:
        """Not synced: after a reboot the attempt is lost, whether its record is there or not."""
        header = protocol.line(format=protocol.FORMAT, boot=boot_id())
        for path in self.paths:
            try:
                durable.create(path, header, 0o600, synced=False)
            except FileExistsError:  # of a start that was never committed
                path.unlink()
                durable.create(path, header, 0o600, synced=False)

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[int]:
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _read(self, path: Path) -> protocol.Record:
        try:
            with self._open(path) as descriptor:
                return protocol.read(descriptor)
        except FileNotFoundError:
            return protocol.Record()

    def read(self) -> protocol.Record:
        theirs = self._read(self.path)
        if not self.booking or not self.path.exists():
            return theirs
        ours = self._read(self.booking)
        return theirs._replace(**{name: getattr(ours, name) for name in _OURS})

    def spawned(self) -> protocol.Process | None:
        """The launcher that the daemon started, whatever a wrapper's child or another user's record may claim."""
        return self._read(self.booking or self.path).spawned

    def append(self, **fields: Any) -> None:
        for path in self.paths:
            with self._open(path) as descriptor:
                protocol.append(descriptor, **fields)

    @contextlib.contextmanager
    def locked(self) -> Iterator[int]:
        """A descriptor to hand to a launcher. The lock lasts until every copy of it is closed."""
        with self._open(self.path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield descriptor

    def is_held(self) -> bool:
        try:
            with self.locked():
                return False
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True

    def remove(self) -> None:
        for path in self.paths:
            with contextlib.suppress(OSError):  # the next start sweeps up
                path.unlink()
