"""Finds abstract Unix sockets by the start of their names, and tells who is at the other end of one.

Such a socket needs no room on a disk and leaves nothing to clean up. It has no permissions either: any user can reach
it, or take a name that they can guess. So each name ends in random digits, and both ends check the other's uid.
"""

from __future__ import annotations

import _socket
import os
import struct

_CREDENTIALS = struct.Struct("iII")


def new_name(prefix: str) -> str:
    return prefix + os.urandom(8).hex()


def names_with(prefix: str) -> set[str]:
    with open("/proc/net/unix", "rb") as table:
        names = {line.rpartition(b" @")[2].strip().decode("ascii", "replace") for line in table}
    return {name for name in names if name.startswith(prefix)}


def ids_of(connection: _socket.socket) -> tuple[int, int]:
    """Returns the uid and gid of the other end, as the kernel gives them."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
    _, uid, gid = _CREDENTIALS.unpack(credentials)
    return uid, gid


def is_same_user(connection: _socket.socket) -> bool:
    return ids_of(connection)[0] == os.geteuid()
