"""Sends requests to the daemon over the spool's Unix socket.

The exceptions here can end up pickled in a job's result, so they must not be moved or renamed.
"""

import _socket  # importing socket, with its enums, would make a submit a tenth slower
import contextlib
import json
from typing import Any, TypeVar, cast

from spooler.model import wire
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.messages import Message, SocketRequest

PATIENCE = 60.0
_AT_ONCE = 64 << 10

_Reply = TypeVar("_Reply", bound=Message)


class DaemonDown(SpoolError):
    """Raised when the daemon cannot be reached."""

    def __init__(self, layout: Layout, how: str = "is not running") -> None:
        super().__init__(f"the daemon of {layout.root} {how}")


class NoAnswerYet(DaemonDown):
    """Raised when the daemon did not answer in time. It may still be running, and may still carry out the request."""


class NotYours(SpoolError):
    """Raised when the spool is another user's personal one."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(f"{layout.root} is another user's spool; name your own with --spool or SPOOL_DIR")


def connect(layout: Layout) -> _socket.socket:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        with wire.address(layout.socket) as address:
            connection.connect(address)
    except BaseException:
        connection.close()
        raise
    return connection


def send(layout: Layout, request: SocketRequest[_Reply], patience: float | None = PATIENCE) -> _Reply:
    """Makes a request on a connection of its own. An error that the daemon replies with is raised as a SpoolError."""
    reply = exchange(layout, {"ask": request.ask, **request.to_json()}, patience)
    return cast(_Reply, request.reply_type.from_json(reply))


def exchange(layout: Layout, message: dict[str, Any], patience: float | None = PATIENCE) -> dict[str, Any]:
    """Sends one JSON message and returns the reply. ``patience`` is the timeout in seconds, or None for none."""
    if len(request := wire.encode(message)) > wire.MAX_REQUEST:
        raise SpoolError(f"the request is larger than {wire.MAX_REQUEST >> 20}M; name fewer jobs at a time")
    try:
        with contextlib.closing(connect(layout)) as connection:
            connection.settimeout(patience)
            with contextlib.suppress(BrokenPipeError):  # it may have refused us already, and said why
                connection.sendall(request)
            line = _read_line(connection)
    except PermissionError:
        raise NotYours(layout) from None
    except TimeoutError:
        raise NoAnswerYet(layout, "does not answer") from None
    except (FileNotFoundError, NotADirectoryError, ConnectionError):
        raise DaemonDown(layout, "is not running" + " (there is no such folder)" * (not layout.root.exists())) from None
    if not line.endswith(b"\n"):
        raise DaemonDown(layout)
    answer: dict[str, Any] = json.loads(line)
    if "error" in answer:
        raise SpoolError(answer["error"])
    return answer


def _read_line(connection: _socket.socket) -> bytes:
    """Returns the daemon's one line, or as much of it as came before the connection's end."""
    parts = [connection.recv(_AT_ONCE)]
    while parts[-1] and not parts[-1].endswith(b"\n"):
        parts.append(connection.recv(_AT_ONCE))
    return b"".join(parts)
