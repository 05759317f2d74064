"""Passes a job's open ``output`` or ``error`` file from the job's process to its launcher.

The job's process opens the file, so that a FIFO or a hung filesystem holds up only a process that can be killed. The
launcher needs that very open file, because its position is where the job's last write ended.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import struct

_TWO_FILES = struct.Struct("ii")


class Handover:
    """A pair of sockets that a launcher makes once, and that each of its forks inherits and closes."""

    def __init__(self) -> None:
        self._sender, self._receiver = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)

    def give(self, stream: int) -> None:
        """In the job's process, sends stdout or stderr, and waits until the launcher has noted where the job begins."""
        self._receiver.close()  # or, if the launcher is dead, this copy would keep the message and we would wait
        wait, release = os.pipe()
        with contextlib.suppress(OSError):
            files = _TWO_FILES.pack(stream, release)
            self._sender.sendmsg([bytes([stream])], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, files)])
        os.close(release)
        os.read(wait, 1)
        os.close(wait)

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()

    def take(self) -> tuple[int, ...]:
        """In the launcher, waits for a stream's number, its file and a descriptor whose closing lets the job go on.

        It returns nothing after ``end``.
        """
        stream, attached, *_ = self._receiver.recvmsg(1, _socket.CMSG_SPACE(_TWO_FILES.size))
        return (stream[0], *_TWO_FILES.unpack(attached[0][2])) if attached else ()

    def end(self) -> None:
        """In the launcher, makes one call of ``take`` return nothing."""
        self._sender.send(b"\0")
