"""Records which of Lightning's log folders a job writes to, and checks later that the folder is still that job's.

Runs that share a directory number their ``version_N`` folders as they come, so nothing in a folder says whose it is. A
**claim** is a random token that is written both in the log folder and in the job's. The job keeps the log folder's copy
locked while it lives. A later run that reuses the folder replaces the token, and one that meets the lock adds its own.
A folder is a job's only while it has that job's token alone.

A job with a snapshot writes in a private copy of its project, whose files move to the real one at its end. It claims
the real folder, so that no other job's files are in the way by then.

When training ends, the job saves a copy of the metrics in its own folder, for when the log folder is no longer its own.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import shutil
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

_IN_LOG_FOLDER, _IN_JOB_FOLDER, _FILE = ".spool-claim", ".lightning-claims", "metrics.csv"
_NUMBERS, _MOST_TRIED = ".spool-versions", 100_000


class _Held(NamedTuple):
    """A claim of this process, with the locked file."""

    job: Path
    token: str
    file: BinaryIO


_held: dict[str, _Held] = {}
"""By the real log folder."""


class Claim(NamedTuple):
    """A log folder that a job has claimed."""

    metrics: Path
    """The logger's file, which is in the copy while a job with a snapshot runs."""
    since: float
    is_alone: bool
    """Whether no other job has claimed it, then or later."""
    saved: Path
    """Where the job's copy of that file is, if it saved one. It has the file's time."""


def reserve(parent: str, first: int) -> int:
    """Returns the first number from ``first`` on that has no ``version_N`` in the real project, and is no other run's.

    It locks that byte of a file while this process lives. It does not make the folder, which the script may want to.
    """
    parent = _outside_the_copy(os.path.realpath(parent))
    numbers = _numbers_file(parent)
    for number in range(first, first + _MOST_TRIED):
        with contextlib.suppress(BlockingIOError):
            fcntl.lockf(numbers, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
            if not os.path.lexists(f"{parent}/version_{number}"):
                return number
            fcntl.lockf(numbers, fcntl.LOCK_UN, 1, number)
    return first


@functools.cache
def _numbers_file(parent: str) -> int:
    """The descriptor is never closed, since that would drop all of this process's locks on the file."""
    os.makedirs(parent, exist_ok=True)
    return os.open(f"{parent}/{_NUMBERS}", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def claim(job: Path, log_folder: str) -> None:
    """Claims a log folder for the job, or the call of a chunk, whose folder is ``job``."""
    written, token = os.path.realpath(log_folder), os.urandom(16).hex()
    log_folder = _outside_the_copy(written)
    if earlier := _held.get(log_folder):
        if earlier.job == job and os.fstat(earlier.file.fileno()).st_nlink:
            return
        _held.pop(log_folder).file.close()
    os.makedirs(log_folder, exist_ok=True)
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW  # others may be able to write in the folder
    file = open(os.open(os.path.join(log_folder, _IN_LOG_FOLDER), flags, 0o666), "ab", buffering=0)  # noqa: SIM115
    with contextlib.suppress(OSError):  # another run has the lock, or the filesystem has none
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.truncate(0)
    _held[log_folder] = _Held(job, token, file)
    file.write(token.encode())
    with open(job / _IN_JOB_FOLDER, "a") as claims:
        claims.write(json.dumps([log_folder, written, token, time.time()]) + "\n")


def save_copy(log_folder: str) -> None:
    """Copies a claimed folder's metrics to the job's folder, unless another run may have written to them."""
    written = os.path.realpath(log_folder)
    held = _held[real := _outside_the_copy(written)]
    if os.path.isfile(source := f"{written}/{_FILE}") and (written != real or _has_only(real, held.token)):
        saved = _saved(held.job, held.token)
        os.rename(shutil.copy2(source, saved.with_suffix(".new")), saved)


def _saved(job: Path, token: str) -> Path:
    return job / f".lightning-{token}.csv"


def _outside_the_copy(path: str) -> str:
    """Returns the real path for one in the job's copy of its project, and any other path as it is."""
    copy, project = os.environ.get("SPOOL_SNAPSHOT"), os.environ.get("SPOOL_PROJECT")
    base = os.path.realpath(copy.removesuffix(project)) if copy and project else ""
    return path[len(base) :] if path.startswith(base + "/") else path


def claims_of(job: Path) -> list[Claim]:
    """Returns the job's latest claim on each log folder."""
    claims = {}
    with contextlib.suppress(OSError):
        for line in (job / _IN_JOB_FOLDER).read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # a line that a kill cut short
                folder, written, token, since = json.loads(line)
                is_in_copy = written != folder and os.path.isdir(written) and os.path.realpath(written) == written
                metrics = Path(written if is_in_copy else folder, _FILE)
                claims[folder] = Claim(
                    metrics, float(since), is_in_copy or _has_only(folder, token), _saved(job, token)
                )
    return list(claims.values())


def _has_only(log_folder: str, token: object) -> bool:
    with contextlib.suppress(OSError):
        return Path(log_folder, _IN_LOG_FOLDER).read_bytes() == str(token).encode()
    return False
