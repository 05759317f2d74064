"""Reads jobs' statuses from the spool's files, for when the daemon is down.

The files may be out of date: a job shown as running may have ended since.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from spooler.model.errors import SpoolError
from spooler.model.layout import Boxes, JobFolder, id_in, is_drop
from spooler.model.options import Options, parse_options
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, incomplete
from spooler.model.target import RECENT, Key, find_target
from spooler.model.text import read_start, read_toml

_DOWN_CODE, _DOWN_REASON = ReasonCode.DAEMON_DOWN, "waiting for the daemon to start"


def listing(boxes: Boxes, everything: bool, newest: int | None = None) -> list[Status]:
    """Returns the live jobs, the newest finished ones (or all, with ``everything``), and the drops in the inbox.

    With ``newest``, it reads only so many folders.
    """
    jobs = [status for _, name in _folders(boxes)[-(newest or 0) :] if (status := read_status(boxes.outbox / name))]
    old = set() if everything else set([job.id for job in jobs if job.state.is_final][:-RECENT])
    return [job for job in jobs if job.id not in old] + _drops(boxes)


def find(boxes: Boxes, job: str) -> Status:
    """Returns the job, task or drop that a JOB argument names."""
    return find_target(job, partial(_by_key, boxes), partial(_by_name, boxes))


def _by_name(boxes: Boxes, name: str) -> Status | None:
    jobs = filter(None, (read_status(boxes.outbox / folder) for _, folder in reversed(_folders(boxes))))
    return next((job for job in itertools.chain(reversed(_drops(boxes)), jobs) if name in (job.name, job.drop)), None)


def _by_key(boxes: Boxes, key: Key) -> Status | None:
    for job_id, name in reversed(_folders(boxes)):
        if job_id == key.id and (status := read_status(folder := boxes.outbox / name)):
            return _task(status, JobFolder(folder), key.task) if key.is_task else status
    return None


def tasks(boxes: Boxes, sweep: Status) -> Iterator[Status]:
    """Yields the tasks of a sweep that have started. The others have no folder."""
    folder = boxes.folder(sweep.name, sweep.id)
    numbers = (name for thousand in _names(folder.tasks) for name in _names(folder.tasks / thousand))
    for number in sorted(map(int, filter(str.isdecimal, numbers))):
        if status := read_status(folder.task(number).path, sweep.id):
            yield status


def _task(sweep: Status, folder: JobFolder, number: int) -> Status | None:
    """Returns a task's status. A task of a live sweep that has no folder yet is taken to be queued."""
    if status := read_status(folder.task(number).path, sweep.id):
        return status
    if not sweep.tasks or sweep.state.is_final:
        return None
    return sweep._replace(
        state=State.QUEUED,
        reason_code=_DOWN_CODE,
        reason=_DOWN_REASON,
        task=number,
        tasks=None,
        started=None,
        attempt=1,
    )


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _folders(boxes: Boxes) -> list[tuple[int, str]]:
    return sorted((job_id, name) for name in _names(boxes.outbox) if (job_id := id_in(name)))


def read_status(folder: Path, job_id: int | None = None) -> Status | None:
    """Returns the status in a job's folder, or None if it is missing, damaged or that of another job."""
    try:
        status = Status.from_json(json.loads(read_start(JobFolder(folder).status, 32 << 20)))
    except (OSError, ValueError, LookupError, TypeError):
        return None  # the daemon writes it again when it starts
    return status if status.id == (job_id or id_in(folder.name)) else None


def _drops(boxes: Boxes) -> list[Status]:
    """Returns a status for each drop that has not been accepted, oldest first."""
    stages = [boxes.intake / name for name in _names(boxes.intake)]
    drops = []
    for entry in (folder / name for folder in (*stages, boxes.inbox) for name in _names(folder) if is_drop(name)):
        with contextlib.suppress(FileNotFoundError):
            arrived = entry.lstat().st_ctime_ns
            status = incomplete(entry.name, _owner(entry), _DOWN_CODE, _DOWN_REASON)
            with contextlib.suppress(OSError, SpoolError):
                status = status._replace(name=_options(entry).name or entry.name)
            drops.append((arrived, status))
    return [status for _, status in sorted(drops, key=lambda drop: drop[0])]


def _options(entry: Path) -> Options:
    from spooler.model.script import read_script  # a plain submit does not pay for it

    if entry.is_dir() or entry.suffix.lower() == ".toml":
        return parse_options(read_toml(JobFolder(entry).manifest if entry.is_dir() else entry, entry.name))
    return read_script(entry).options


def _owner(entry: Path) -> str:
    try:
        return entry.parent.owner()
    except KeyError:
        return str(entry.parent.stat().st_uid)
