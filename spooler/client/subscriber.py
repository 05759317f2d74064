"""One thread and one connection that keep a process's futures up to date, through restarts of the daemon."""

import contextlib
import itertools
import json
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from spooler.client import offline
from spooler.client.boxes import own_boxes
from spooler.client.connection import connect
from spooler.model import wire
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.status import Status

log = logging.getLogger("spooler")

_RECONNECT_EVERY = 0.1
_READ_FILES_EVERY = 1.0
_WARN_AFTER = 5.0
_LINGER = 0.2  # before an idle thread ends


@dataclass(frozen=True)
class Listener:
    job: Callable[[], str]
    """A ticket gives way to an id."""
    notify: Callable[[Status | SpoolError], None]
    only_end: bool


class Subscriber:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._lock = threading.Lock()
        self._listeners: dict[int, Listener] = {}
        self._tokens = itertools.count(1)
        self._thread: threading.Thread | None = None
        self._connection: socket.socket | None = None
        self._unsent = bytearray()

    @staticmethod
    def of(layout: Layout) -> "Subscriber":
        return _subscribers.get(str(layout.root)) or _subscribers.setdefault(str(layout.root), Subscriber(layout))

    def is_current_thread(self) -> bool:
        """True in a future's callback, which must not wait for this thread."""
        return threading.current_thread() is self._thread

    def is_connected(self) -> bool:
        return bool(self._connection)

    def subscribe(self, listener: Listener) -> None:
        """``notify`` is called in the thread, until it has had a final status or an error."""
        with self._lock:
            token = next(self._tokens) * (-1 if listener.only_end else 1)  # see daemon/control/subscriptions.py
            self._listeners[token] = listener
            if self._connection:
                self._unsent += _line(token, listener)
                self._send()
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="spooler", daemon=True)
                self._thread.start()

    def _send(self) -> None:
        """What does not fit now is left to the thread."""
        with contextlib.suppress(OSError):
            if self._connection and self._unsent:
                del self._unsent[: self._connection.send(self._unsent, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)]

    def _run(self) -> None:
        down_since, files_due, has_warned = None, 0.0, False
        while not self._is_finished():
            with contextlib.suppress(OSError), connect(self._layout) as connection:
                if self._listen(connection):
                    return
                down_since, has_warned = None, False
            down_since = down_since or time.monotonic()
            if time.monotonic() >= files_due:
                began = time.monotonic()
                self._read_files()
                files_due = time.monotonic() + max(_READ_FILES_EVERY, 10 * (time.monotonic() - began))
            if not has_warned and time.monotonic() > down_since + _WARN_AFTER:
                log.warning("the daemon of %s is not running; waiting for it (spoolctl start)", self._layout.root)
                has_warned = True
            time.sleep(_RECONNECT_EVERY)

    def _is_finished(self) -> bool:
        with self._lock:
            if not self._listeners:
                self._thread = self._connection = None
            return not self._listeners

    def _listen(self, connection: socket.socket) -> bool:
        """True once there is nothing left to follow, and False if the daemon goes."""
        with self._lock:
            self._connection = connection
            self._unsent = bytearray(wire.FOLLOW + b"".join(itertools.starmap(_line, self._listeners.items())))
        received, poller = b"", select.poll()
        try:
            while True:
                with self._lock:
                    self._send()
                    poller.register(connection, select.POLLIN | (select.POLLOUT if self._unsent else 0))
                events = sum(event for _, event in poller.poll(_LINGER * 1000))
                if not events and self._is_finished():
                    return True
                if events & ~select.POLLOUT:
                    if not (data := connection.recv(1 << 18)):
                        return False
                    *lines, received = (received + data).split(b"\n")
                    for line in lines:
                        self._handle_message(json.loads(line))
        finally:
            with self._lock:
                if self._connection is connection:
                    self._connection = None

    def _handle_message(self, message: list[object] | dict[str, str]) -> None:
        if isinstance(message, dict):  # a refusal, which may pass
            log.warning("cannot follow the jobs of %s, and will keep trying: %s", self._layout.root, message["error"])
            time.sleep(_WARN_AFTER)
            return
        token, update = message
        assert isinstance(token, int)
        try:
            self._notify(token, Status.from_json(update) if isinstance(update, dict) else SpoolError(update))
        except SpoolError as error:
            self._notify(token, error)

    def _read_files(self) -> None:
        """A job may have ended just before the daemon did."""
        with self._lock:
            listeners = list(self._listeners.items())
        for token, listener in listeners:
            with contextlib.suppress(OSError, SpoolError):
                if (status := offline.find(own_boxes(self._layout), listener.job())).state.is_final:
                    self._notify(token, status)

    def _notify(self, token: int, update: Status | SpoolError) -> None:
        with self._lock:
            is_last = isinstance(update, SpoolError) or update.state.is_final
            listener = self._listeners.pop(token, None) if is_last else self._listeners.get(token)
        try:
            if listener:
                listener.notify(update)
        except BaseException:  # a callback's sys.exit must not leave the other futures waiting for ever
            log.exception("a future's callback raised")


def _line(token: int, listener: Listener) -> bytes:
    return json.dumps([token, listener.job()]).encode() + b"\n"


_subscribers: dict[str, Subscriber] = {}
os.register_at_fork(after_in_child=_subscribers.clear)
