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


class RecordFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self) -> None:
        """Not synced: after a reboot the attempt is lost, whether its record is there or not."""
        durable.replace(self.path, protocol.line(format=protocol.FORMAT, boot=boot_id()), synced=False)

    @contextlib.contextmanager
    def _open(self) -> Iterator[int]:
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def read(self) -> protocol.Record:
        try:
            with self._open() as descriptor:
                return protocol.read(descriptor)
        except FileNotFoundError:
            return protocol.Record()

    def append(self, **fields: Any) -> None:
        with self._open() as descriptor:
            protocol.append(descriptor, **fields)

    @contextlib.contextmanager
    def locked(self) -> Iterator[int]:
        """A descriptor to hand to a launcher. The lock lasts until every copy of it is closed."""
        with self._open() as descriptor:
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
        with contextlib.suppress(OSError):  # the next start sweeps up
            self.path.unlink()
