"""Catches SIGTERM for ``spooler.current.stopping``.

The handler is installed only for code that uses ``stopping``. All other code must still die of SIGTERM.
"""

from __future__ import annotations

import contextlib
import functools
import opcode
import os
import signal
import threading
from types import FrameType
from typing import Any

from . import term_mark

_IMPORTS = ("IMPORT_FROM", "IMPORT_STAR", "CALL_INTRINSIC_1")  # the last is `import *` from 3.12 on

_has_come = False
_forking_threads: set[int] = set()


class _Handler:
    """A SIGTERM handler that remembers the signal, and then calls the handler that it replaced."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = signal.SIG_DFL if earlier is None else earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _has_come
        _has_come = True
        if callable(self.earlier):
            self.earlier(number, frame)


class _Live:
    """An object that is true once SIGTERM has arrived.

    ``from spooler.current import stopping`` binds one, because a plain bool would stay false for ever. Users' pickles
    name this class, so it cannot move.
    """

    def __bool__(self) -> bool:
        _install_handler()
        return _has_come

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __repr__(self) -> str:
        return repr(_has_come)


def has_come() -> bool:
    """Tells whether SIGTERM was caught. ``call/chunk.py`` calls this by name, maybe from another version of Spooler."""
    return _has_come


def stopping_for(frame: FrameType) -> bool | _Live:
    """Returns the value of ``stopping`` for the code in ``frame``: a ``_Live`` if it is importing, and else a bool."""
    return _Live() if opcode.opname[frame.f_code.co_code[frame.f_lasti]] in _IMPORTS else bool(_Live())


def catch_if_mentioned(frame: FrameType | None) -> None:
    """Installs the handler if the code of this frame, or of one of its callers, uses the name ``stopping``."""
    while frame and "stopping" not in frame.f_code.co_names:
        frame = frame.f_back
    if frame:
        _install_handler()


def _install_handler() -> None:
    """Installs our handler unless it is in place. It checks each time, since a library may have replaced it."""
    if not isinstance(earlier := signal.getsignal(signal.SIGTERM), _Handler):
        _register_fork_hooks()
        with contextlib.suppress(ValueError):  # only the main thread may set a handler
            signal.signal(signal.SIGTERM, _Handler(earlier))
            term_mark.mark()


@functools.cache
def _register_fork_hooks() -> None:
    os.register_at_fork(before=_block_term, after_in_parent=_unblock_term, after_in_child=_restore_handler_in_child)


def _block_term() -> None:
    """Blocks SIGTERM during a fork. One that reached the child before it had the earlier handler back would be lost."""
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]):
        _forking_threads.add(threading.get_ident())


def _unblock_term() -> None:
    if threading.get_ident() in _forking_threads:
        _forking_threads.remove(threading.get_ident())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _restore_handler_in_child() -> None:
    """Gives a forked child the earlier handler back, because ``Pool.terminate`` waits for workers to die of SIGTERM."""
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
        signal.signal(signal.SIGTERM, handler.earlier)
    term_mark.unmark()
    _unblock_term()
    _forking_threads.clear()
