"""Keeps a process's futures up to date, with one thread and one subscription for each spool."""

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
_LINGER = 0.2  # seconds for which an idle thread stays


@dataclass(frozen=True)
class Listener:
    """One future's wish to be told when its job changes."""

    job: Callable[[], str]
    """Returns the job's ticket, or its id once it has one. It is asked again on each new connection."""
    notify: Callable[[Status | SpoolError], None]
    only_end: bool


class Subscriber:
    """Holds the subscription to one spool's daemon, and passes each change on to its listener.

    Its thread runs only while there are listeners. It reconnects after a restart of the daemon, and meanwhile reads the
    spool's files.
    """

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
        """Returns this process's subscriber for the spool."""
        return _subscribers.get(str(layout.root)) or _subscribers.setdefault(str(layout.root), Subscriber(layout))

    def is_current_thread(self) -> bool:
        """Returns whether the caller is in the subscriber's thread, as a callback is, and so must not wait for it."""
        return threading.current_thread() is self._thread

    def is_connected(self) -> bool:
        return bool(self._connection)

    def subscribe(self, listener: Listener) -> None:
        """Adds a listener. The thread calls its ``notify`` until it has passed on a final status or an error."""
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
        """Sends as much as the socket takes without blocking, and leaves the rest to the thread."""
        with contextlib.suppress(OSError):
            if self._connection and self._unsent:
                del self._unsent[: self._connection.send(self._unsent, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)]

    def _run(self) -> None:
        down_since, files_due, has_warned = None, 0.0, False
        while not self._is_finished():
            with contextlib.suppress(OSError), socket.socket(fileno=connect(self._layout).detach()) as connection:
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
        """Returns whether no listener is left, and if so marks the thread as ended."""
        with self._lock:
            if not self._listeners:
                self._thread = self._connection = None
            return not self._listeners

    def _listen(self, connection: socket.socket) -> bool:
        """Serves one connection. Returns True once no listener is left, and False if the daemon goes away."""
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
                    if not (data := connection.recv(1 << 16)):
                        return False
                    *lines, received = (received + data).split(b"\n")
                    for line in lines:
                        self._handle_message(json.loads(line))
        finally:
            with self._lock:
                if self._connection is connection:
                    self._connection = None

    def _handle_message(self, message: list[object] | dict[str, str]) -> None:
        if isinstance(message, dict):  # the daemon refused the subscription, perhaps only for now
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
        """Looks for final statuses on the disk, since a job may have ended just before the daemon did."""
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
