"""Copies an interactive job's input and output between the job, its logs and its client, and never blocks.

The launcher waits for the descriptors that ``watched`` gives, and then calls ``copy``, which does what it can.
"""

from __future__ import annotations

import ctypes
import fcntl
import math
import os
import select
import struct
import termios
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ..system import terminal_modes

_READ_SIZE = 64 << 10
_RECENT = 64 << 10
_MOST_READS_AT_END = 64  # a process outside the job may have the other end, and write for ever
_STALLED_AFTER = 10.0
_SKIPPED = b"\r\n[spooler: this terminal fell behind, and output was skipped; spoolctl logs has it]\r\n"
_DEFAULT_SIZE = 24, 80
_IUTF8 = 0o40000
_MFD_CLOEXEC = 1


def _read(descriptor: int) -> bytes | None:
    """Returns None if nothing is there yet, and no bytes at the end."""
    try:
        return os.read(descriptor, _READ_SIZE)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def _write_some(descriptor: int, data: bytearray) -> bool:
    """Writes what fits and takes that out of ``data``. Returns False if the reader has gone."""
    try:
        del data[: os.write(descriptor, data)]
    except BlockingIOError:
        pass
    except OSError:
        return False
    return True


def _append(log: str, data: bytes) -> int:
    """Returns how many bytes were written. The log is private, since it has all that was typed and shown."""
    try:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY, 0o600)
        try:
            return os.write(descriptor, data)
        finally:
            os.close(descriptor)
    except OSError:
        return 0


class Output:
    """One output of the job, which goes to a log and to the client. A slow client holds the job up, as a pipe does."""

    def __init__(self, source: int, log: str) -> None:
        os.set_blocking(source, False)
        self.unlogged = 0
        """How many bytes could not be written to the log. On a full disk the session goes on."""
        self._source: int | None = source
        self._log = log
        self._client: int | None = None
        self._unsent = bytearray()

    def connect(self, client: int) -> None:
        os.set_blocking(client, False)
        self._client = client

    def disconnect(self) -> None:
        if self._client is not None:
            os.close(self._client)
        self._client, self._unsent = None, bytearray()

    def watched(self) -> Iterator[tuple[int, int]]:
        if self._source is not None and self._may_read():
            yield self._source, select.POLLIN
        if self._client is not None and self._unsent:
            yield self._client, select.POLLOUT

    def copy(self) -> None:
        if self._may_read():
            self._take()
        self._send()

    def _may_read(self) -> bool:
        return not self._unsent

    def _take(self) -> bytes | None:
        """Reads what the job has written, logs it and queues it for the client."""
        data = None if self._source is None else _read(self._source)
        if data == b"":
            self.close_source()
        elif data:
            self.unlogged += len(data) - _append(self._log, data)
            if self._client is not None:
                self._unsent += data
        return data

    def _send(self) -> None:
        if self._client is not None and self._unsent and not _write_some(self._client, self._unsent):
            self.disconnect()

    def close_source(self) -> None:
        if self._source is not None:
            os.close(self._source)
        self._source = None

    def finish(self) -> int:
        """Takes the job's last output, and returns a file in memory with all that the client has not been sent."""
        for _ in range(_MOST_READS_AT_END):
            if not self._take():
                break
        rest = int(ctypes.CDLL(None).memfd_create(b"spooler", _MFD_CLOEXEC))
        os.pwrite(rest, self._unsent, 0)
        return rest

    def close(self) -> None:
        self.close_source()
        self.disconnect()


class Terminal(Output):
    """The job's terminal. It also takes keys from the client, and keeps the recent output for the next one.

    A client that has stopped reading may be behind a dead ssh connection, so it holds the job up only briefly.
    """

    def __init__(self, log: str) -> None:
        self._master, self.slave = os.openpty()
        super().__init__(self._master, log)
        self._keys = bytearray()
        self._recent = bytearray()
        self._modes_before_recent = terminal_modes.TerminalModes()
        self._stalls_at = math.inf
        self.resize(_DEFAULT_SIZE)
        modes = termios.tcgetattr(self.slave)
        self.set_modes([modes[0] | _IUTF8, *modes[1:]])

    def set_modes(self, modes: Sequence[Any]) -> None:
        termios.tcsetattr(self.slave, termios.TCSANOW, list(modes))

    def resize(self, size: Sequence[int]) -> None:
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))

    def connect(self, client: int) -> None:
        super().connect(client)
        self._unsent += self._modes_before_recent.redo() + terminal_modes.without_queries(bytes(self._recent))

    def disconnect(self) -> None:
        super().disconnect()
        self._stalls_at = math.inf

    def watched(self) -> Iterator[tuple[int, int]]:
        yield from super().watched()
        if self._keys:
            yield self._master, select.POLLOUT
        elif self._client is not None:
            yield self._client, select.POLLIN

    def copy(self) -> None:
        if self._client is not None and not self._keys:
            if (keys := _read(self._client)) == b"":
                self.disconnect()
            self._keys += keys or b""
        if self._keys and not _write_some(self._master, self._keys):
            self._keys.clear()
        super().copy()

    def _may_read(self) -> bool:
        return not self._unsent or time.monotonic() >= self._stalls_at

    def _take(self) -> bytes | None:
        data = super()._take()
        self._recent += data or b""
        if len(self._recent) > 2 * _RECENT:
            start = _start_of_recent(self._recent)
            self._modes_before_recent.feed(bytes(self._recent[:start]))
            del self._recent[:start]
        if len(self._unsent) > 4 * _RECENT:
            self._unsent[: _start_of_recent(self._unsent)] = _SKIPPED
        return data

    def _send(self) -> None:
        before = len(self._unsent)
        super()._send()
        if not self._unsent:
            self._stalls_at = math.inf
        elif len(self._unsent) < before or self._stalls_at == math.inf:
            self._stalls_at = time.monotonic() + _STALLED_AFTER

    def close_source(self) -> None:
        """Hangs the terminal up. Until then the launcher keeps both ends, so that it lasts whatever the job closes."""
        if self._source is not None:
            os.close(self.slave)
        super().close_source()


def _start_of_recent(output: bytearray) -> int:
    """Returns where the recent output begins: at a line's start if there is one, and so within no escape sequence."""
    start = len(output) - _RECENT
    return output.find(b"\n", start, start + _RECENT // 4) + 1 or start
