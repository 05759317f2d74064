"""The path worker: a process of a user's that runs those of the daemon's functions which follow that user's paths.

Each call has a thread, so one that hangs holds up no other. A call is one message on descriptor 0, with its number and
three files in memory: the request, which the reply then replaces; the path that it is following; and room for bulk
data. The worker sends the number back when the reply is written, and exits when the daemon closes the socket.

A daemon from before an upgrade starts the new file, so these messages must not change.
"""

import importlib
import json
import os
import socket
import threading

from spooler.model import following
from spooler.model.errors import Refused, explain

FILES = 3


class _PathNote(following.Watcher):
    """Keeps the path that a call is following in a file, where the daemon looks if the call takes long."""

    def __init__(self, file: int) -> None:
        self._file = file

    def before_path(self, path: str) -> None:
        os.pwrite(self._file, path.encode(errors="surrogateescape") + b"\0", 0)

    def after_path(self) -> None:
        os.pwrite(self._file, b"\0", 0)


def main() -> None:
    daemon = socket.socket(fileno=0)
    while True:
        number, files, _, _ = socket.recv_fds(daemon, 32, FILES)
        if not number:
            os._exit(0)  # without waiting for the threads
        threading.Thread(target=_serve, args=(daemon, number, *files), daemon=True).start()


def _serve(daemon: socket.socket, number: bytes, exchange: int, note: int, bulk: int) -> None:
    with open(exchange, "r+b") as file, open(note, "rb"), open(bulk, "wb") as bulk_file:
        following.watcher.set(_PathNote(note))
        try:
            module, name, arguments, has_bulk = json.load(file)
            function = getattr(importlib.import_module(module), name)
            reply = json.dumps({"value": function(*arguments, *[bulk_file] * has_bulk)})
        except Exception as error:
            reply = json.dumps({"error": explain(error), "code": error.code if isinstance(error, Refused) else None})
        file.seek(0)
        file.truncate()
        file.write(reply.encode())
    daemon.send(number)
