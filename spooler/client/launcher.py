"""Connects to the launcher of a running job. It needs no daemon, and reaches only a process of the same user."""

import contextlib
import socket
import time

from spooler.executor.system import abstract_sockets, launcher_socket
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.status import Status

_LISTENS_WITHIN = 5.0


def connect(layout: Layout, job: Status) -> socket.socket | None:
    """Returns None if the launcher does not listen. It begins to a moment after the job's start."""
    for name in abstract_sockets.names_with(layout.launcher_socket_prefix(job.key, job.attempt)):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with contextlib.suppress(OSError):
            connection.setblocking(False)  # another user's socket of such a name may never accept
            connection.connect(f"\0{name}")
            if abstract_sockets.is_same_user(connection):
                connection.setblocking(True)
                return connection
        connection.close()
    return None


def send_signal(layout: Layout, job: Status, number: int, to: str) -> int:
    """Signals one of the caller's running jobs or tasks, and returns how many of its processes got the signal.

    ``to`` is one of the names in ``executor.system.recipients``.
    """
    deadline = time.monotonic() + _LISTENS_WITHIN
    while not (connection := connect(layout, job)):
        if time.monotonic() > deadline:
            raise SpoolError(f"job {job.key} cannot be signalled: it has ended, is not yours, or has lost its launcher")
        time.sleep(0.05)
    with connection, contextlib.suppress(ConnectionError):
        launcher_socket.send(connection, launcher_socket.SIGNAL_JOB, number=number, to=to)
        if answer := launcher_socket.receive(connection):
            if answer.kind == launcher_socket.REFUSED:
                raise SpoolError(f"job {job.key} cannot be signalled: it {answer.fields['why']}")
            return int(answer.fields["count"])
    return 0  # it has just ended
