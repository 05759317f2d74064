"""Sends and receives a launch over a Unix socket: a line of JSON, with the descriptor of its record attached."""

from __future__ import annotations

import _socket
import json
import os
import select
import sys
from typing import Any

from ..protocol import Cgroup, Launch

_READ_SIZE, _DESCRIPTOR_SIZE = 1 << 16, 4
_CGROUP = Launch._fields.index("cgroup")


def stays_idle(channel: _socket.socket, seconds: float) -> bool:
    """Waits up to ``seconds`` for something to arrive, and returns True if nothing did."""
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    return not poller.poll(seconds * 1000)


def receive(channel: _socket.socket) -> tuple[bytes, int] | None:
    """Waits for a launch, and returns its line and its record's descriptor, or None once the other end has closed."""
    try:
        data, attached, _, _ = channel.recvmsg(_READ_SIZE, _socket.CMSG_LEN(_DESCRIPTOR_SIZE), _socket.MSG_CMSG_CLOEXEC)
        parts = [data]
        while data and not data.endswith(b"\n"):
            data = channel.recv(_READ_SIZE)
            parts.append(data)
    except ConnectionError:
        return None
    return (b"".join(parts), int.from_bytes(attached[0][2], sys.byteorder)) if data else None


def send(channel: _socket.socket, line: bytes, record: int) -> None:
    attached = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, record.to_bytes(_DESCRIPTOR_SIZE, sys.byteorder)
    if rest := line[channel.sendmsg([line], [attached]) :]:
        channel.sendall(rest)


def parse_launch(line: bytes) -> Launch:
    fields = json.loads(line.decode())
    if sys.getfilesystemencoding() != "utf-8":
        fields = in_own_encoding(fields)
    if fields[_CGROUP]:
        fields[_CGROUP] = Cgroup(*fields[_CGROUP])
    return Launch(*fields)


def in_own_encoding(value: Any) -> Any:
    """Decodes every string again in this process's filesystem encoding.

    The daemon uses UTF-8, and a job's locale may not. The bytes of a path must be the same for both.
    """
    if isinstance(value, list):
        return [in_own_encoding(item) for item in value]
    if isinstance(value, dict):
        return dict(map(in_own_encoding, map(list, value.items())))
    return os.fsdecode(value.encode("utf-8", "surrogateescape")) if isinstance(value, str) else value
