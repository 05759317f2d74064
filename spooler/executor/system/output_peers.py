"""Lets the launchers of jobs that have the same ``output`` file open find each other, and say what their jobs wrote.

Each listens on an abstract Unix socket that is named after the file's device and inode. So they meet whatever path each
took to the file, whichever user or spool they belong to, and while the daemon is down. Nothing is left to clean up.
Locks on the file would do less, and would block a job that locks its own log.

Any user can reach such a socket. So a message is checked, and is heard only from a user who might write to the file.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import stat
import struct
import time
from typing import Callable, NamedTuple

from .output_span import Part, parse_parts

_PATIENCE = 5.0
_MOST_BYTES = 1 << 13
_UNWATCHED = "unwatched"
_CREDENTIALS = struct.Struct("iII")


class Claim(NamedTuple):
    """What one job has written to the file so far."""

    name: str
    """The name of its launcher's socket."""
    parts: tuple[Part, ...] | None
    """All that it wrote lies within these. None means that it may have written anywhere."""
    is_final: bool = False
    is_same_user: bool = False
    """The receiver sets this, from what the kernel says of the sender."""


def _prefix(device: int, inode: int) -> str:
    return f"spooler-output-{device}-{inode}-"


def _listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def announce_unwatched(device: int, inode: int) -> socket.socket:
    """Shows launchers that a job whose own launcher has died may write to this file, until the socket is closed."""
    return _listen(f"{_prefix(device, inode)}{os.urandom(8).hex()}-{_UNWATCHED}")


class Peers:
    """One launcher's line to the launchers of the other jobs that have its ``output`` file open."""

    def __init__(self, descriptor: int) -> None:
        found = os.fstat(descriptor)
        self._descriptor = descriptor
        self._prefix = _prefix(found.st_dev, found.st_ino)
        self.name = self._prefix + os.urandom(8).hex()
        self._listener = _listen(self.name)

    def names(self) -> set[str]:
        """Lists the other launchers' sockets."""
        with open("/proc/net/unix", "rb") as table:
            paths = {line.rpartition(b" @")[2].strip().decode("ascii", "replace") for line in table}
        return {path for path in paths if path.startswith(self._prefix)} - {self.name}

    def exchange(self, names: set[str], own: Claim) -> list[Claim]:
        """Tells these launchers our claim, and returns theirs. One that is gone gives none."""
        claims, deadline = [], time.monotonic() + _PATIENCE
        for name in names:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                connection.setblocking(False)
                try:
                    connection.connect(f"\0{name}")
                    if not self._might_write(_uid_of(connection)):
                        continue
                    if name.endswith(_UNWATCHED):
                        claims.append(Claim(name, None))
                        continue
                    connection.settimeout(max(0.01, deadline - time.monotonic()))
                    _send(connection, own)
                    claims.append(_receive(connection)._replace(name=name))
                except socket.timeout:
                    claims.append(Claim(name, None))
                except (OSError, ValueError):
                    continue
        return claims

    def serve(self, answer: Callable[[Claim], Claim]) -> None:
        """Replies to each claim that comes with what ``answer`` returns for it, until ``stop`` is called."""
        with self._listener, contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection, contextlib.suppress(OSError, ValueError):
                    if self._might_write(_uid_of(connection)):
                        connection.settimeout(_PATIENCE)
                        _send(connection, answer(_receive(connection)))

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _might_write(self, uid: int) -> bool:
        if uid in (0, os.geteuid()):
            return True
        found = os.fstat(self._descriptor)
        return uid == found.st_uid or bool(found.st_mode & (stat.S_IWGRP | stat.S_IWOTH))  # an ACL shows as IWGRP


def _uid_of(connection: socket.socket) -> int:
    return int(_CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1])


def _send(connection: socket.socket, claim: Claim) -> None:
    connection.send(json.dumps({"name": claim.name, "parts": claim.parts, "is_final": claim.is_final}).encode())


def _receive(connection: socket.socket) -> Claim:
    """Reads a claim, and raises a ValueError if something else comes."""
    try:
        fields = json.loads(connection.recv(_MOST_BYTES))
        parts = None if fields["parts"] is None else parse_parts(fields["parts"])
        return Claim(str(fields["name"]), parts, bool(fields["is_final"]), _uid_of(connection) == os.geteuid())
    except (TypeError, LookupError, RecursionError) as error:
        raise ValueError("this is not a claim") from error
