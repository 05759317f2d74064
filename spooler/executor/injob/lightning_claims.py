"""Records which of Lightning's log folders a job writes to, and checks later that the folder is still that job's.

Runs that share a directory number their ``version_N`` folders as they come, so nothing in a folder says whose it is. A
**claim** is a random token that is written both in the log folder and in the job's. The job keeps the log folder's copy
locked while it lives. A later run that reuses the folder replaces the token, and one that meets the lock adds its own.
A folder is a job's only while it has that job's token alone.

A job with a snapshot writes in a private copy of its project, whose files move to the real one at its end. It claims
the real folder, so that no other job's files are in the way by then.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

_IN_LOG_FOLDER, _IN_JOB_FOLDER = ".spool-claim", ".lightning-claims"

_held: dict[str, tuple[Path, BinaryIO]] = {}
"""For each log folder that this process has claimed, the job's folder and the locked file."""


class Claim(NamedTuple):
    """A log folder that a job has claimed."""

    folder: Path
    """Where its files are now, which is in the copy while a job with a snapshot runs."""
    since: float
    is_alone: bool
    """Whether no other job has claimed it, then or later."""


def claim(job: Path, log_folder: str, only_if_free: bool = False) -> bool:
    """Claims a log folder for the job, or the call of a chunk, whose folder is ``job``.

    With ``only_if_free`` it leaves a folder alone that another run has taken, and returns False.
    """
    written, token = os.path.realpath(log_folder), os.urandom(16).hex()
    log_folder = _outside_the_copy(written)
    if log_folder in _held:
        earlier, file = _held[log_folder]
        if earlier == job and os.fstat(file.fileno()).st_nlink:
            return True
        _held.pop(log_folder)[1].close()
    if log_folder != written:
        try:
            os.makedirs(log_folder, exist_ok=not only_if_free or bool(os.listdir(written)))
        except FileExistsError:  # it was made after the copy was
            return False
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW  # others may be able to write in the folder
    file = open(os.open(os.path.join(log_folder, _IN_LOG_FOLDER), flags, 0o666), "ab", buffering=0)  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.truncate(0)
    except OSError as error:  # another run has the lock, or the filesystem has none
        if only_if_free and isinstance(error, BlockingIOError):
            file.close()
            return False
    _held[log_folder] = job, file
    file.write(token.encode())
    with open(job / _IN_JOB_FOLDER, "a") as claims:
        claims.write(json.dumps([log_folder, written, token, time.time()]) + "\n")
    return True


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
                is_alone = _token_in(Path(folder)) == str(token).encode()
                claims[folder] = Claim(Path(written if os.path.isdir(written) else folder), float(since), is_alone)
    return list(claims.values())


def _token_in(log_folder: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        return (log_folder / _IN_LOG_FOLDER).read_bytes()
    return None
