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
class Interest:
    job: Callable[[], str]
    """A ticket gives way to an id."""
    tell: Callable[[Status | SpoolError], None]
    only_end: bool


class Subscriber:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._lock = threading.Lock()
        self._interests: dict[int, Interest] = {}
        self._tokens = itertools.count(1)
        self._thread: threading.Thread | None = None
        self._connection: socket.socket | None = None
        self._unsent = bytearray()

    @staticmethod
    def of(layout: Layout) -> "Subscriber":
        return _followers.get(str(layout.root)) or _followers.setdefault(str(layout.root), Subscriber(layout))

    def is_here(self) -> bool:
        """True in a future's callback, which must not wait for this thread."""
        return threading.current_thread() is self._thread

    def is_connected(self) -> bool:
        return bool(self._connection)

    def follow(self, interest: Interest) -> None:
        """``tell`` is called in the thread, until it has had a final status or an error."""
        with self._lock:
            token = next(self._tokens) * (-1 if interest.only_end else 1)  # see daemon/control/subscriptions.py
            self._interests[token] = interest
            if self._connection:
                self._unsent += _line(token, interest)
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
            if not self._interests:
                self._thread = self._connection = None
            return not self._interests

    def _listen(self, connection: socket.socket) -> bool:
        """True once there is nothing left to follow, and False if the daemon goes."""
        with self._lock:
            self._connection = connection
            self._unsent = bytearray(wire.FOLLOW + b"".join(itertools.starmap(_line, self._interests.items())))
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
                        self._hear(json.loads(line))
        finally:
            with self._lock:
                if self._connection is connection:
                    self._connection = None

    def _hear(self, message: list[object] | dict[str, str]) -> None:
        if isinstance(message, dict):  # a refusal, which may pass
            log.warning("cannot follow the jobs of %s, and will keep trying: %s", self._layout.root, message["error"])
            time.sleep(_WARN_AFTER)
            return
        token, news = message
        assert isinstance(token, int)
        try:
            self._tell(token, Status.from_json(news) if isinstance(news, dict) else SpoolError(news))
        except SpoolError as error:
            self._tell(token, error)

    def _read_files(self) -> None:
        """A job may have ended just before the daemon did."""
        with self._lock:
            interests = list(self._interests.items())
        for token, interest in interests:
            with contextlib.suppress(OSError, SpoolError):
                if (status := offline.find(own_boxes(self._layout), interest.job())).state.is_final:
                    self._tell(token, status)

    def _tell(self, token: int, news: Status | SpoolError) -> None:
        with self._lock:
            is_last = isinstance(news, SpoolError) or news.state.is_final
            interest = self._interests.pop(token, None) if is_last else self._interests.get(token)
        try:
            if interest:
                interest.tell(news)
        except BaseException:  # a callback's sys.exit must not leave the other futures waiting for ever
            log.exception("a future's callback raised")


def _line(token: int, interest: Interest) -> bytes:
    return json.dumps([token, interest.job()]).encode() + b"\n"


_followers: dict[str, Subscriber] = {}
os.register_at_fork(after_in_child=_followers.clear)
