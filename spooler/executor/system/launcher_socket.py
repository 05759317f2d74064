"""The messages between a launcher and its job's owner, who reaches it with ``spoolctl run``, ``attach`` or ``exec``.

The daemon takes no part, so a connection outlives it. Each message is a JSON object with a ``kind``, and may carry open
files. The job's input and output go through those files, never through the messages. A launcher may be a week older
than its client, so each side passes over the kinds and the fields that it does not know.
"""

from __future__ import annotations

import _socket
import array
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

# A client's first message is one of these four.
ATTACH = "attach"
"""Asks for the job's terminal. It has ``size``, ``modes`` and a socket, which carries keys in and output out."""
PIPE = "pipe"
"""Gives a job without a terminal its stdin, and a pipe for its output. A third file takes its stderr apart."""
EXEC = "exec"
"""Starts ``argv`` inside the job, with ``env`` added and three files as its streams. See also ``has_terminal``."""
SIGNAL_JOB = "signal_job"
"""Sends the signal ``number`` to the ``recipients`` that ``to`` names. It is accepted with their ``count``."""

RESIZE = "resize"
"""Gives the terminal's new ``size``, as lines and columns."""
SIGNAL = "signal"
"""Sends the signal ``number`` to the process group, as a terminal would."""
CLOSE = "close"
"""Says that nobody reads the ``output`` with this index any more, so that writing to it is to fail."""

# A launcher answers the first message with one of these two.
ACCEPTED = "accepted"
"""It has ``is_shell``, which is true for a job that is only the user's shell, and ``is_first`` if it begins now."""
REFUSED = "refused"
"""It has ``why``, in words that follow the job's name."""

LIMIT = "limit"
"""Gives the job's time limit and what is ``left`` of it, in ``seconds``, at first and whenever it changes."""
REPLACED = "replaced"
"""Says that another client has attached."""
EXITED = "exited"
"""The last message. It has the ``code``, which is negative for a signal, and ``is_stopped``.

For each output there is a file with what had not been sent yet, so that a slow reader keeps no resources booked.
"""

MOST_BYTES = 128 << 10
_MOST_FILES = 3
_FILE_SIZE = array.array("i").itemsize


class Message(NamedTuple):
    """One message. Whoever receives it must close its files."""

    kind: str
    fields: dict[str, Any]
    files: list[int]


def send(connection: _socket.socket, kind: str, files: Sequence[int] = (), **fields: Any) -> None:
    attached = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array.array("i", files))] if files else []
    connection.sendmsg([json.dumps({"kind": kind, **fields}).encode()], attached, _socket.MSG_NOSIGNAL)


def receive(connection: _socket.socket) -> Message | None:
    """Returns the next message, or None once the other end has closed."""
    room = _socket.CMSG_SPACE(_MOST_FILES * _FILE_SIZE)
    try:
        data, attached, _, _ = connection.recvmsg(MOST_BYTES, room, _socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:  # it closed with a message of ours unread; its own last ones are still to come
        return receive(connection)
    if not data:
        return None
    files = list(array.array("i", attached[0][2])) if attached else []
    try:
        fields = json.loads(data)
        return Message(fields.pop("kind"), fields, files)
    except Exception:
        for file in files:
            os.close(file)
        raise
