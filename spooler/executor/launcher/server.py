"""Serves ``spoolctl run``, ``attach`` and ``exec`` for one attempt, on a socket that only the job's owner may use.

It works in the launcher's one loop and never blocks, so no client can keep the launcher from the job's deadline.
"""

from __future__ import annotations

import _socket
import contextlib
import ctypes
import math
import os
import select
import time
from collections.abc import Collection, Mapping, Sequence
from signal import SIGCONT, SIGHUP
from typing import Any

from ..protocol import Launch
from ..system import abstract_sockets, launcher_socket, procfs, recipients
from ..system.launcher_socket import Message
from . import exec_process
from .interactive import InteractiveJob, Refusal

_MOST_CLIENTS = 32
# These are made once, so that the launchers which a template forks share them.
_SignalSet = ctypes.c_char * 128
_libc = ctypes.CDLL(None, use_errno=True)
_sigaddset, _signalfd = _libc.sigaddset, _libc.signalfd


class Server:
    """The socket of one attempt, and the clients that are connected to it."""

    def __init__(
        self,
        launch: Launch,
        first: int,
        job: InteractiveJob | None,
        exec_sessions: exec_process.ExecSessions,
        inherited: Mapping[str, str],
        signals: Collection[int],
    ) -> None:
        assert launch.socket_prefix
        self.is_ending = False
        """Set once the job is being stopped or its first process has ended. No process is started from then on."""
        self._exec_sessions = exec_sessions
        self._launch = launch
        self._first = first
        self._job = job
        self._inherited = inherited
        self._clients: dict[_socket.socket, int | None] = {}
        """Each client with the pid of its process, which is None until its first message."""
        self._limit: tuple[float | None, float] = None, math.inf
        self._listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        self._listener.setblocking(False)
        self._listener.bind(f"\0{abstract_sockets.new_name(launch.socket_prefix)}")
        self._listener.listen(_socket.SOMAXCONN)
        self._signals = _signal_file(signals)

    def serve(self, seconds: float) -> None:
        """Waits up to ``seconds`` for a client, a stream or a signal, and serves them. A signal stays pending."""
        watched = dict.fromkeys([self._signals, *(c.fileno() for c in (self._listener, *self._clients))], select.POLLIN)
        for descriptor, event in self._job.watched() if self._job else ():
            watched[descriptor] = watched.get(descriptor, 0) | event
        poller = select.poll()
        for descriptor, events in watched.items():
            poller.register(descriptor, events)
        ready = dict(poller.poll(math.ceil(seconds * 1000)))
        for client in [client for client in self._clients if client.fileno() in ready]:
            if client in self._clients:  # or another has just replaced it
                self._read_from(client)
        if self._listener.fileno() in ready:
            self._accept()
        if self._job:
            self._job.copy()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            client = _socket.socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]
            client.setblocking(False)
            if not abstract_sockets.is_same_user(client):
                client.close()
            elif len(self._clients) >= _MOST_CLIENTS:
                _tell(client, launcher_socket.REFUSED, why=f"has {_MOST_CLIENTS} clients, which is the most")
                client.close()
            else:
                self._clients[client] = None

    def _read_from(self, client: _socket.socket) -> None:
        message = None
        try:
            if not (message := launcher_socket.receive(client)):
                self._hang_up(client)
            elif pid := self._clients[client]:
                self._obey(message, pid)
            elif message.kind == launcher_socket.SIGNAL_JOB:
                _tell(client, launcher_socket.ACCEPTED, count=self._signal_job(message))
                self._hang_up(client)
            else:
                self._begin(client, message)
        except BlockingIOError:
            pass
        except Exception as error:  # whatever a client provokes costs only its own connection
            why = str(error) if isinstance(error, Refusal) else f"cannot be entered: {error}"
            _tell(client, launcher_socket.REFUSED, why=why)
            self._hang_up(client)
        finally:
            for file in message.files if message else ():
                os.close(file)

    def _begin(self, client: _socket.socket, request: Message) -> None:
        is_first = not (self._job and self._job.has_started)
        if request.kind == launcher_socket.EXEC:
            if self.is_ending:
                raise Refusal("is ending")
            try:
                pid = exec_process.start(self._launch, self._inherited, request)
            except BlockingIOError:
                raise Refusal("cannot get another process, since its owner has too many") from None
            self._exec_sessions.add(pid)
        elif self._job and request.kind in (launcher_socket.ATTACH, launcher_socket.PIPE):
            self._job.connect(request)
            self._dismiss(pid := self._first, launcher_socket.REPLACED)
        else:
            raise Refusal("is not interactive")
        self._clients[client] = pid
        _tell(client, launcher_socket.ACCEPTED, is_shell=bool(self._job and self._job.is_shell), is_first=is_first)
        self._tell_limit([client])

    def _signal_job(self, request: Message) -> int:
        """Returns how many processes got the signal."""
        number, to, own = request.fields["number"], request.fields["to"], self._exec_sessions.all_processes()
        chosen = [pid for pid in recipients.choose(to, number, own, self._first) if pid in own]
        procfs.send(chosen, number)
        return len(chosen)

    def _obey(self, message: Message, pid: int) -> None:
        if message.kind == launcher_socket.SIGNAL:
            _signal_group(pid, message.fields["number"])
        elif self._job and pid == self._first:
            self._job.obey(message)

    def _hang_up(self, client: _socket.socket) -> None:
        pid = self._clients.pop(client, None)
        client.close()
        if self._job and pid == self._first:
            self._job.disconnect()
        elif pid:
            _signal_group(pid, SIGHUP, SIGCONT)

    def _dismiss(self, pid: int, kind: str, files: Sequence[int] = (), **fields: Any) -> None:
        """Sends the client of a process its last message."""
        for client in [client for client, own in self._clients.items() if own == pid]:
            _tell(client, kind, files, **fields)
            del self._clients[client]
            client.close()

    def set_limit(self, seconds: float | None, deadline: float) -> None:
        if self._limit != (seconds, deadline):
            self._limit = seconds, deadline
            self._tell_limit([client for client, pid in self._clients.items() if pid])

    def _tell_limit(self, clients: Collection[_socket.socket]) -> None:
        seconds, deadline = self._limit
        for client in clients:
            left = deadline - time.monotonic() if seconds else None
            _tell(client, launcher_socket.LIMIT, seconds=seconds or None, left=left)

    def on_exit(self, pid: int, code: int, is_stopped: bool) -> None:
        """Takes the exit of any of the launcher's children but the job's first process."""
        self._dismiss(pid, launcher_socket.EXITED, code=code, is_stopped=is_stopped)

    def close(self, code: int, is_stopped: bool, rests: Sequence[int]) -> None:
        """Tells the job's own client how the job has ended, and closes the socket."""
        self._dismiss(self._first, launcher_socket.EXITED, rests, code=code, is_stopped=is_stopped)
        for connection in (self._listener, *self._clients):
            connection.close()
        os.close(self._signals)


def _tell(client: _socket.socket, kind: str, files: Sequence[int] = (), **fields: Any) -> None:
    with contextlib.suppress(OSError):  # it has gone, which the next read finds out
        launcher_socket.send(client, kind, files, **fields)


def _signal_group(leader: int, *signals: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        send = os.killpg if _has_group(leader) else os.kill  # just after its fork, it has none of its own
        for number in signals:
            send(leader, number)


def _has_group(leader: int) -> bool:
    try:
        os.killpg(leader, 0)
    except ProcessLookupError:
        return False
    return True


def _signal_file(signals: Collection[int]) -> int:
    """Returns a descriptor that is readable while one of these blocked signals is pending."""
    mask = _SignalSet()
    for number in signals:
        _sigaddset(mask, int(number))
    if (descriptor := int(_signalfd(-1, mask, os.O_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
