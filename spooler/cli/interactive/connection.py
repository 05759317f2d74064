"""Connects this process's terminal or streams to a process of a job, through the job's launcher, until that ends."""

import contextlib
import fcntl
import os
import re
import select
import signal
import socket
import struct
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from spooler.cli.interactive.copying import Copier, write_all
from spooler.cli.interactive.typed_lines import stdin_for_job
from spooler.cli.terminal import is_in_foreground
from spooler.cli.views import plain
from spooler.executor.system import launcher_socket
from spooler.executor.system.launcher_socket import Message
from spooler.executor.system.terminal_modes import TerminalModes
from spooler.model.errors import SpoolError
from spooler.model.status import Status
from spooler.model.units import format_duration

DETACH_KEY = "Ctrl-]"
_DETACH = re.compile(rb"\x1d|\x1b\[27;5;93~|\x1b\[93;5(:1)?u")  # as it is, and as vim or fish have a terminal send it
_WARN_BEFORE = 600.0, 60.0
_TERMINAL_BUFFER = 8 << 10  # what is under way when Ctrl-C is pressed is still shown
_REDRAW_TAKES = 0.1


class End(Enum):
    """Why a connection is over."""

    EXITED = auto()
    DETACHED = auto()
    REPLACED = auto()
    BROKEN = auto()
    """The launcher closed it without a word: the job had just ended, or the launcher has died."""


class Parting(NamedTuple):
    """How a connection ended."""

    end: End
    code: int = 0
    """The process's exit code, or minus the signal that killed it."""
    is_stopped: bool = False
    """Whether the process ended because the job was being stopped."""
    rests: Sequence[int] = ()
    """For each output, a file with its last part."""


def has_terminal() -> bool:
    """Tells whether the job should get a terminal. That merges the streams, so none may be redirected."""
    return all(map(is_in_foreground, (sys.stdin, sys.stdout, sys.stderr)))


def unless_ignored(*numbers: int) -> list[int]:
    """Returns those of the signals that this process does not ignore, as it does SIGHUP under nohup."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


class Connection:
    """One connection to a job's launcher. It serves one call of ``attach``, ``pipe`` or ``execute``."""

    def __init__(self, launcher: socket.socket, job: Status) -> None:
        self.is_shell = False
        """Whether the job is only the user's shell, once the launcher has said."""
        self.is_accepted = False
        self._launcher = launcher
        self._job = job
        self._has_detached = False
        self._deadline = 0.0
        self._warn_at: list[float] = []

    def attach(self) -> Parting:
        """Connects this terminal to the one that the launcher holds."""
        ours, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _TERMINAL_BUFFER)
        *flags, characters = termios.tcgetattr(0)
        modes = [*flags, [each if isinstance(each, int) else ord(each) for each in characters]]
        with theirs:
            accepted = self._request(launcher_socket.ATTACH, [theirs.fileno()], size=_size(), modes=modes)
        if not accepted:
            return Parting(End.BROKEN)
        if not accepted.fields["is_first"]:  # a program such as vim draws its whole screen only for a new size
            lines, columns = _size()
            self._send(launcher_socket.RESIZE, size=(lines, max(1, columns - 1)))
            time.sleep(_REDRAW_TAKES)
        with ours:
            resize = lambda: self._send(launcher_socket.RESIZE, size=_size())  # noqa: E731
            return self._at_terminal(ours.fileno(), partial(self._send_keys, ours.fileno()), resize)

    def pipe(self) -> Parting:
        """Gives the job this process's stdin, and copies its output to this process's."""
        targets = [1] if os.path.sameopenfile(1, 2) else [1, 2]  # one pipe keeps the order of the two
        sources, job_ends = zip(*(os.pipe() for _ in targets), strict=True)
        with self._forwarding_signals(), stdin_for_job() as stdin:
            accepted = self._request(launcher_socket.PIPE, [stdin, *job_ends])
            for end in job_ends:
                os.close(end)
            copiers = [
                Copier(source, partial(write_all, target), partial(self._send, launcher_socket.CLOSE, output=index))
                for index, (source, target) in enumerate(zip(sources, targets, strict=True))
            ]
            parting = self._follow() if accepted else Parting(End.BROKEN)
        for index, copier in enumerate(copiers):
            copier.finish(parting.rests[index] if parting.rests else None)
        for error in filter(None, (copier.error for copier in copiers)):
            if not isinstance(error, BrokenPipeError):  # which the job has met itself, unless it was done
                raise SpoolError(f"cannot write the output of {plain.label(self._job)}: {error.strerror}")
        return parting

    def execute(self, argv: Sequence[str]) -> Parting:
        """Starts a process inside the job, with a terminal that this process holds or else with its very streams."""
        if sum(map(len, map(ascii, argv))) > launcher_socket.MOST_BYTES // 4:
            raise SpoolError(f"the command is longer than {launcher_socket.MOST_BYTES >> 12}K; put it in a script")
        env = {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}
        request = partial(self._request, launcher_socket.EXEC, argv=argv, env=env)
        if not has_terminal():
            with self._forwarding_signals(), stdin_for_job() as stdin:
                return self._follow() if request([stdin, 1, 2], has_terminal=False) else Parting(End.BROKEN)
        master, slave = os.openpty()
        resize = partial(_set_size, master)
        try:
            termios.tcsetattr(slave, termios.TCSANOW, termios.tcgetattr(0))
            resize()
            if not request([slave] * 3, has_terminal=True):
                return Parting(End.BROKEN)
            return self._at_terminal(master, partial(write_all, master), resize)
        finally:
            os.close(slave)
            os.close(master)

    def _send(self, kind: str, files: Sequence[int] = (), **fields: Any) -> None:
        with contextlib.suppress(ConnectionError):  # the launcher's last message is still to be read
            launcher_socket.send(self._launcher, kind, files, **fields)

    def _request(self, kind: str, files: Sequence[int], **fields: Any) -> Message | None:
        """Returns the launcher's consent, or None if it closed the connection instead."""
        self._send(kind, files, **fields)
        answer = launcher_socket.receive(self._launcher)
        if answer and answer.kind == launcher_socket.REFUSED:
            raise SpoolError(f"{plain.label(self._job)} {answer.fields['why']}")
        self.is_accepted = bool(answer)
        self.is_shell = bool(answer and answer.fields["is_shell"])
        return answer

    def _at_terminal(self, output: int, send_keys: Callable[[bytes], None], resize: Callable[[], None]) -> Parting:
        """Shows ``output`` and sends the keys until the connection is over, and leaves the terminal as it found it."""
        modes = TerminalModes()

        def show(data: bytes) -> None:
            modes.feed(data)
            write_all(1, data)

        with _raw_terminal(modes), _handling([signal.SIGWINCH], lambda _: resize()):
            resize()
            screen, keyboard = Copier(output, show, self._hang_up), Copier(0, send_keys)
            try:
                parting = self._follow()
            finally:
                keyboard.stop()
            screen.finish(next(iter(parting.rests), None))
        return parting

    def _send_keys(self, terminal: int, keys: bytes) -> None:
        detach = _DETACH.search(keys)
        write_all(terminal, keys[: detach.start()] if detach else keys)
        if detach:
            self._hang_up()

    def _hang_up(self) -> None:
        self._has_detached = True
        self._launcher.shutdown(socket.SHUT_RDWR)

    def _forwarding_signals(self) -> contextlib.AbstractContextManager[None]:
        """Passes on Ctrl-C, Ctrl-\\, USR1 and USR2. Any other fatal signal ends this process, and the connection."""
        numbers = unless_ignored(signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
        return _handling(numbers, lambda number: self._send(launcher_socket.SIGNAL, number=number))

    def _follow(self) -> Parting:
        """Reads the launcher's messages up to the last, and warns of the time limit."""
        while True:
            pause = max(0, self._warn_at[0] - time.monotonic()) if self._warn_at else None
            if not select.select([self._launcher], [], [], pause)[0]:
                self._warn_of_limit()
            elif not (message := launcher_socket.receive(self._launcher)):
                return Parting(End.DETACHED if self._has_detached else End.BROKEN)
            elif message.kind == launcher_socket.EXITED:
                return Parting(End.EXITED, message.fields["code"], message.fields["is_stopped"], message.files)
            elif message.kind == launcher_socket.REPLACED:
                return Parting(End.REPLACED)
            elif message.kind == launcher_socket.LIMIT:
                self._plan_warnings(message.fields["seconds"], message.fields["left"])

    def _plan_warnings(self, limit: float | None, left: float | None) -> None:
        self._deadline, self._warn_at = time.monotonic() + (left or 0), []
        if limit and left and left > 0:
            self._warn_at = sorted({self._deadline - min(before, limit / 2) for before in _WARN_BEFORE})

    def _warn_of_limit(self) -> None:
        now, key = time.monotonic(), self._job.key
        self._warn_at = [moment for moment in self._warn_at if moment > now]
        left = format_duration(max(1, round(self._deadline - now)))
        text = f"spoolctl: job {key} has {left} left; for more, run: spoolctl update {key} --time +1h"
        with contextlib.suppress(OSError):
            write_all(2, (f"\r\n\a{text}\r\n" if os.isatty(2) else f"{text}\n").encode())


def _size() -> tuple[int, int]:
    columns, lines = os.get_terminal_size(0)
    return lines, columns


def _set_size(terminal: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", *_size(), 0, 0))


@contextlib.contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextlib.contextmanager
def _raw_terminal(modes: TerminalModes) -> Iterator[None]:
    """Has the terminal pass every key on as it is. It is put back, with ``modes``, also if a signal ends this."""
    before = termios.tcgetattr(0)
    fatal = unless_ignored(signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
    with _handling(fatal, lambda number: sys.exit(128 + number)):
        tty.setraw(0, termios.TCSADRAIN)  # keeps what was typed ahead
        try:
            yield
        finally:
            with contextlib.suppress(OSError, termios.error):  # it has hung up
                write_all(1, modes.undo())
                termios.tcsetattr(0, termios.TCSADRAIN, before)
