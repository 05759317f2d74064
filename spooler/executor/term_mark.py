"""Lets a process show that it reads ``spooler.current.stopping``, so that it gets its own SIGTERM at a stop.

/proc shows which signals a process catches, and not why. A forked worker may only have inherited its parent's handler.
So the mark is to catch one real-time signal, which nobody sends, and not its neighbour, as a runtime that catches every
signal would. It needs no file, and an exec clears it.
"""

from __future__ import annotations

import signal

_CAUGHT, _NOT_CAUGHT = signal.SIGRTMAX - 5, signal.SIGRTMAX - 6


def _do_nothing(number: int, frame: object) -> None:
    pass


def mark() -> None:
    """Marks this process. Only the main thread may call it."""
    if signal.getsignal(_CAUGHT) == signal.SIG_DFL:
        signal.signal(_CAUGHT, _do_nothing)


def unmark() -> None:
    if signal.getsignal(_CAUGHT) is _do_nothing:
        signal.signal(_CAUGHT, signal.SIG_DFL)


def is_in(caught: frozenset[int]) -> bool:
    """Tells whether a process that catches these signals is marked."""
    return _CAUGHT in caught and _NOT_CAUGHT not in caught
