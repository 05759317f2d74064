"""Tells running code which folder its files go in and which attempt it is, whether it runs in a job or not."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

_IMPORTING_PID = os.getpid()


def folder() -> Path:
    """Returns the folder of the job or of the chunk's current call, or ``./spool-local`` outside a job.

    In a job it is never cached, because one process runs every call of a chunk.
    """
    job, call = os.environ.get("SPOOL_JOB_DIR"), os.environ.get("SPOOL_CALL")
    if job and not call:
        return Path(job)
    path = Path(job, "calls", call) if job and call else _local()
    if not path.is_dir():
        path.mkdir(parents=True, exist_ok=True)
    return path


@functools.cache
def _local() -> Path:
    return Path.cwd() / "spool-local"


def attempt() -> int | None:
    """Returns the number of this attempt, or None outside a job."""
    return int(os.environ.get("SPOOL_ATTEMPT") or 1) if os.environ.get("SPOOL_JOB_DIR") else None


def run_identity() -> str:
    """Returns a text that is the same in all processes of one attempt, and differs between attempts.

    Outside a job it names the program's process, and ``multiprocessing`` workers share their parent's.
    """
    if number := attempt():
        return f"job {os.environ.get('SPOOL_JOB_ID')} attempt {number}"
    parent = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)()
    return _process_identity(parent.pid if parent else _IMPORTING_PID)


@functools.cache
def _process_identity(pid: int) -> str:
    """Names a process by its pid and its start time, since a container gives every run the same pid."""
    from ..system import procfs  # only code outside a job pays for this import

    found = procfs.identify(pid)
    return f"process {pid} started {found.start if found else 0}"
