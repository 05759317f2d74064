"""Records which of Lightning's log folders a job writes to, and checks later that the folder is still that job's.

Runs that share a directory number their ``version_N`` folders as they come, so nothing in a folder says whose it is. A
**claim** is a random token that is written both in the log folder and in the job's. The job keeps the log folder's copy
locked while it lives. A later run that reuses the folder replaces the token, and one that meets the lock adds its own.
A folder is a job's only while it has that job's token alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import BinaryIO

_IN_LOG_FOLDER, _IN_JOB_FOLDER = ".spool-claim", ".lightning-claims"

_held: dict[str, tuple[Path, BinaryIO]] = {}
"""For each log folder that this process has claimed, the job's folder and the locked file."""


def claim(job: Path, log_folder: str, only_if_free: bool = False) -> bool:
    """Claims a log folder for the job, or the call of a chunk, whose folder is ``job``.

    With ``only_if_free`` it leaves a folder alone that a live run has, and returns False.
    """
    log_folder, token = os.path.realpath(log_folder), os.urandom(16).hex()
    if log_folder in _held:
        earlier, file = _held[log_folder]
        if earlier == job and os.fstat(file.fileno()).st_nlink:
            return True
        _held.pop(log_folder)[1].close()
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
        claims.write(json.dumps([log_folder, token]) + "\n")
    return True


def claimed(job: Path) -> dict[Path, bool]:
    """Returns the log folders that the job has claimed and that still exist, each with whether it is its alone."""
    tokens = {}
    with contextlib.suppress(OSError):
        for line in (job / _IN_JOB_FOLDER).read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # a line that a kill cut short
                folder, token = json.loads(line)
                tokens[Path(folder)] = str(token).encode()
    return {folder: _token_in(folder) == token for folder, token in tokens.items() if os.path.isdir(folder)}


def _token_in(log_folder: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        return (log_folder / _IN_LOG_FOLDER).read_bytes()
    return None
