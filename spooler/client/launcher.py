"""Connects to the launcher of a running job. It needs no daemon, and reaches only a process of the same user."""

import contextlib
import socket

from spooler.executor.system import abstract_sockets
from spooler.model.layout import Layout
from spooler.model.status import Status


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
