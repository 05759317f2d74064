"""Runs one batch of joblib's calls in its job. ``integrations/joblib/`` submits these functions."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import sys
import threading
import time
from typing import Any, Callable

from .system import disk

LOCK = "caller"

BatchResult = tuple[list[Any], float]
"""The calls' values, and the seconds that they took."""


def run(calls: Callable[[], list[Any]], folder: str) -> BatchResult:
    threading.Thread(target=_end_with_caller, args=(folder,), daemon=True).start()
    return timed(calls)


def timed(calls: Callable[[], list[Any]]) -> BatchResult:
    began = time.perf_counter()
    return calls(), time.perf_counter() - began


def load(path: str, mmap_mode: str | None) -> Any:
    """Loads a value that several batches share. An array is mapped, but has the type that it had in the caller."""
    import joblib

    if not os.path.isdir(folder := os.path.dirname(path)):
        _end_with_caller(folder)
    value, numpy = joblib.load(path, mmap_mode=mmap_mode), sys.modules.get("numpy")
    return numpy.asarray(value) if numpy and isinstance(value, numpy.memmap) else value


def _end_with_caller(folder: str) -> None:
    """Waits until the caller is gone, which after a SIGKILL could not kill its jobs, and then ends this one."""
    try:
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, LOCK), "rb") as lock:
            fcntl.lockf(lock, fcntl.LOCK_SH)
    except OSError:  # the filesystem has no locks
        return
    shutil.rmtree(folder, ignore_errors=True)
    disk.warn(f"the program that waited for this batch has ended, or its folder {folder} is gone")
    os._exit(1)
