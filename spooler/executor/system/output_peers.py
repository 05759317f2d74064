"""Lets the launchers of jobs that have the same ``output`` file open find each other, and say what their jobs wrote.

Each listens on an abstract Unix socket that is named after the file's device and inode. So they meet whatever path each
took to the file, whichever user or spool they belong to, and while the daemon is down. Nothing is left to clean up.
Locks on the file would do less, and would block a job that locks its own log.

Any user can reach such a socket, and can stop or change their own launchers. So launchers of different users send each
other nothing and never wait for each other. A connection from another user says only that their job has the file open,
and counts only if that user might write to it.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import stat
import time
from typing import Callable, NamedTuple

from .abstract_sockets import ids_of, is_same_user, names_with, new_name
from .output_span import Part, parse_parts

_PATIENCE = 1.0
_MOST_BYTES = 1 << 13
_UNWATCHED = "unwatched"
_SO_PEERGROUPS, _MOST_OPTION_BYTES = 59, 1024


class Claim(NamedTuple):
    """What one job has written to the file so far."""

    name: str
    """The name of its launcher's socket."""
    parts: tuple[Part, ...] | None
    """All that it wrote lies within these. None means that it may have written anywhere."""
    is_final: bool = False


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
    """Shows launchers that a job whose own launcher has died may write to this file, until the socket is closed.

    Call it with the rights of the job's owner, which are what the launchers then judge it by.
    """
    return _listen(f"{new_name(_prefix(device, inode))}-{_UNWATCHED}")


class Peers:
    """One launcher's line to the launchers of the other jobs that have its ``output`` file open."""

    def __init__(self, descriptor: int) -> None:
        found = os.fstat(descriptor)
        self._descriptor = descriptor
        self._prefix = _prefix(found.st_dev, found.st_ino)
        self.name = new_name(self._prefix)
        self._listener = _listen(self.name)

    def names(self) -> set[str]:
        """Lists the other launchers' sockets."""
        return names_with(self._prefix) - {self.name}

    def exchange(self, names: set[str], own: Claim, wants_replies: bool) -> list[Claim]:
        """Tells these launchers our claim, and returns theirs.

        One that is gone gives none. One that does not reply in time, or is not waited for, may have written anywhere.
        """
        claims, deadline = [], time.monotonic() + (_PATIENCE if wants_replies else 0)
        for name in names:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                connection.setblocking(False)
                try:
                    connection.connect(f"\0{name}")
                    if is_same_user(connection) and not name.endswith(_UNWATCHED):
                        _send(connection, own)
                        connection.settimeout(max(0, deadline - time.monotonic()))
                        claims.append(_receive(connection)._replace(name=name))
                    elif self._might_write(connection):
                        claims.append(Claim(name, None))
                except (socket.timeout, BlockingIOError):
                    claims.append(Claim(name, None))
                except (OSError, ValueError):
                    continue
        return claims

    def serve(self, answer: Callable[[Claim], Claim]) -> None:
        """Replies to each claim with what ``answer`` returns for it. After ``stop``, it ends once none is waiting."""
        with self._listener, contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection, contextlib.suppress(OSError, ValueError):
                    if is_same_user(connection):
                        connection.settimeout(_PATIENCE)
                        _send(connection, answer(_receive(connection)))
                    elif self._might_write(connection):
                        answer(Claim("", None, is_final=True))

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _might_write(self, connection: socket.socket) -> bool:
        """Tells whether the file's permissions may let the user at the other end write to it."""
        found, (uid, gid) = os.fstat(self._descriptor), ids_of(connection)
        if uid in (0, os.geteuid(), found.st_uid) or found.st_mode & stat.S_IWOTH:
            return True
        if not found.st_mode & stat.S_IWGRP:  # with an ACL, this bit is the most that any entry gives
            return False
        with contextlib.suppress(OSError):
            return bool(os.getxattr(self._descriptor, "system.posix_acl_access"))
        try:
            groups = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MOST_OPTION_BYTES)
        except OSError:  # the user is in too many groups to tell
            return True
        return found.st_gid in (gid, *memoryview(groups).cast("I"))


def _send(connection: socket.socket, claim: Claim) -> None:
    connection.send(json.dumps({"name": claim.name, "parts": claim.parts, "is_final": claim.is_final}).encode())


def _receive(connection: socket.socket) -> Claim:
    """Reads a claim, and raises a ValueError if something else comes."""
    try:
        fields = json.loads(connection.recv(_MOST_BYTES))
        parts = None if fields["parts"] is None else parse_parts(fields["parts"])
        return Claim(str(fields["name"]), parts, bool(fields["is_final"]))
    except (TypeError, LookupError, RecursionError) as error:
        raise ValueError("this is not a claim") from error
