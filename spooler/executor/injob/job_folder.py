"""Where the running code keeps its files, and which attempt it is, in a job or outside one."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

_IMPORTING_PID = os.getpid()


def folder() -> Path:
    """Never cached in a job: one process runs every call of a chunk."""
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
    """None outside a job."""
    return int(os.environ.get("SPOOL_ATTEMPT") or 1) if os.environ.get("SPOOL_JOB_DIR") else None


def run_identity() -> str:
    """What the processes of one attempt have in common. Outside a job, workers count with their parent."""
    if number := attempt():
        return f"job {os.environ.get('SPOOL_JOB_ID')} attempt {number}"
    parent = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)()
    return _process_identity(parent.pid if parent else _IMPORTING_PID)


@functools.cache
def _process_identity(pid: int) -> str:
    """With its start time, since a container gives every run the same pid."""
    from ..system import procfs  # a job does not pay for it

    found = procfs.identify(pid)
    return f"process {pid} started {found.start if found else 0}"
