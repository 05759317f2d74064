"""File locks with which a job's processes and threads take turns at its files."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_holders: set[tuple[int, int, Path]] = set()


@contextlib.contextmanager
def held(path: Path) -> Iterator[BinaryIO]:
    """Holds an exclusive lock on ``path``, and yields that file, open for reading and appending."""
    holder = (os.getpid(), threading.get_ident(), path)
    with open(path, "a+b", buffering=0) as file:
        if holder in _holders:  # we are in a signal handler, which would wait for ever for the code that it interrupted
            yield file
            return
        try:
            _holders.add(holder)
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if another thread has forked meanwhile
            _holders.discard(holder)
