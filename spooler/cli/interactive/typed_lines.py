"""Gives a job that has no terminal of its own the lines that are typed at the user's.

The job cannot simply have that terminal as its stdin. It is in another session, where job control does not reach it, so
it would take the shell's keys while ``spoolctl`` is suspended or in the background.
"""

import contextlib
import os
import select
import signal
import termios
import threading
from collections.abc import Iterator

from spooler.cli.interactive.copying import write_all

_POLL = 0.1
_LONGEST_LINE = 4096
_LOCAL_FLAGS, _CHARACTERS = 3, 6


@contextlib.contextmanager
def stdin_for_job() -> Iterator[int]:
    """Yields this process's stdin, or for its terminal another one, to which the typed lines are copied meanwhile."""
    if not _is_own_terminal(0):
        yield 0
        return
    master, slave = os.openpty()  # not a pipe, which a program such as ripgrep would take for its input
    modes = termios.tcgetattr(slave)
    modes[_LOCAL_FLAGS] &= ~termios.ECHO
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    is_over = threading.Event()
    threading.Thread(target=_copy_lines, args=(master, modes[_CHARACTERS][termios.VEOF], is_over), daemon=True).start()
    try:
        yield slave
    finally:
        is_over.set()
        os.close(slave)


def _is_own_terminal(descriptor: int) -> bool:
    try:
        os.tcgetpgrp(descriptor)
    except OSError:
        return False
    return True


def _copy_lines(master: int, end_of_file: bytes, is_over: threading.Event) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])  # a read from the background then only fails
    with contextlib.suppress(OSError, termios.error):  # the terminal has hung up
        while select.select([0], [], []) and not is_over.is_set():
            if (line := _read_line()) is None:
                is_over.wait(_POLL)
            else:
                write_all(master, line if line.endswith(b"\n") else line + end_of_file)
    os.close(master)


def _read_line() -> bytes | None:
    """Returns None if the keys are another program's: the shell's, or those of a pager later in the pipe."""
    if termios.tcgetattr(0)[_LOCAL_FLAGS] & termios.ICANON:
        with contextlib.suppress(OSError):
            return os.read(0, _LONGEST_LINE)
    return None
