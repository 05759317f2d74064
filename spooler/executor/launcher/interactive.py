"""Connects an interactive job to its client: through a terminal that the launcher holds, or through pipes.

The job's first process waits for its streams, so that it begins with the client's window size and none of its output is
missed. A job with a terminal outlives its client. One with pipes does not, since its input may have been cut short.
"""

from __future__ import annotations

import _socket
import contextlib
import math
import os
import time
from collections.abc import Iterator, Sequence

from .. import protocol
from ..protocol import Launch
from ..system import launcher_socket
from ..system.launcher_socket import Message
from .streams import Output, Terminal

_STARTS_ALONE_AFTER = 5.0
_PATIENCE = {protocol.PIPES: 60.0, protocol.SHELL: 600.0}
"""How many seconds a job keeps its resources for a client that never comes. A command at a terminal needs none."""


class Refusal(Exception):
    """Says why a client cannot have what it asks for, in words that follow the job's name."""


class InteractiveJob:
    """The streams of one interactive attempt. It is made before the fork, and the job's process calls ``streams``."""

    def __init__(self, launch: Launch) -> None:
        self.is_shell = launch.interactive == protocol.SHELL
        self._launch = launch
        self._sender, self._receiver = _socket.socketpair()
        self.has_started = False
        self._terminal: Terminal | None = None
        self._outputs: list[Output] = []
        self._has_terminal = launch.interactive != protocol.PIPES
        self._starts_at = time.monotonic() + _STARTS_ALONE_AFTER if self._has_terminal else math.inf
        self._abandoned_at = time.monotonic() + _PATIENCE.get(launch.interactive or "", math.inf)

    def streams(self) -> list[int]:
        """In the job's process, waits for its stdin, stdout and stderr."""
        self._sender.close()
        if not (message := launcher_socket.receive(self._receiver)):
            raise OSError("its launcher did not give it its streams")
        if not message.files:
            raise OSError(message.fields["why"])
        return message.files

    @property
    def is_abandoned(self) -> bool:
        return time.monotonic() >= self._abandoned_at

    @property
    def unlogged(self) -> int:
        return sum(output.unlogged for output in self._outputs)

    def connect(self, request: Message) -> None:
        """Gives the streams to a client, in the place of any other."""
        if not self._has_terminal and (request.kind != launcher_socket.PIPE or self.has_started):
            raise Refusal("has no terminal, since spoolctl run was given none")
        if self._has_terminal:
            self._attach(request)
        else:
            self._pipe(*request.files)
        self._abandoned_at = math.inf

    def _attach(self, request: Message) -> None:
        if not (terminal := self._terminal or self._open_terminal()):
            raise Refusal("could not get a terminal")
        terminal.resize(request.fields["size"])
        terminal.disconnect()
        terminal.connect(os.dup(request.files[0]))
        if not self.has_started:
            terminal.set_modes(request.fields["modes"])
            self._start([terminal.slave] * 3)

    def _open_terminal(self) -> Terminal | None:
        try:
            self._terminal = Terminal(self._launch.stdout)
            self._outputs = [self._terminal]
        except OSError as error:
            self._start([], why=f"cannot open a terminal: {error.strerror}")
        return self._terminal

    def _pipe(self, stdin: int, *clients: int) -> None:
        written = []
        for log, client in zip((self._launch.stdout, self._launch.stderr), clients):
            source, job_end = os.pipe()
            written.append(job_end)
            self._outputs.append(output := Output(source, log))
            output.connect(os.dup(client))
        self._start([stdin, written[0], written[-1]])
        for job_end in written:
            os.close(job_end)

    def _start(self, streams: Sequence[int], why: str = "") -> None:
        self.has_started = True
        with contextlib.suppress(OSError):  # the job has been killed meanwhile
            launcher_socket.send(self._sender, "streams", streams, why=why)
        self._sender.close()
        self._receiver.close()

    def obey(self, message: Message) -> None:
        if message.kind == launcher_socket.RESIZE and self._terminal:
            self._terminal.resize(message.fields["size"])
        elif message.kind == launcher_socket.CLOSE and not self._terminal:
            self._outputs[message.fields["output"]].close()

    def disconnect(self) -> None:
        if self._terminal:
            self._terminal.copy()  # the keys that came just before
        else:
            self._abandoned_at = 0.0
        for output in self._outputs:
            output.disconnect()

    def watched(self) -> Iterator[tuple[int, int]]:
        for output in self._outputs:
            yield from output.watched()

    def copy(self) -> None:
        if not self.has_started and time.monotonic() >= self._starts_at and (terminal := self._open_terminal()):
            self._start([terminal.slave] * 3)
        for output in self._outputs:
            output.copy()

    def finish(self) -> list[int]:
        """Closes the streams, and returns for each output a file with what the client has not been sent."""
        try:
            return [output.finish() for output in self._outputs]
        finally:
            for output in self._outputs:
                output.close()
            self._sender.close()
            self._receiver.close()
