"""What the spool's files say of its jobs, for when the daemon is down. A job shown as running may have ended since."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path

from spooler.model.errors import SpoolError
from spooler.model.layout import Boxes, JobFolder, id_in, is_drop
from spooler.model.options import Options, parse_options
from spooler.model.script import read_script
from spooler.model.status import Status, incomplete
from spooler.model.target import RECENT, no_such_job, parse_target
from spooler.model.text import read_start, read_toml


def listing(boxes: Boxes, everything: bool) -> list[Status]:
    jobs = [status for _, folder in _folders(boxes) if (status := _read(folder))]
    old = set() if everything else set([job.id for job in jobs if job.state.is_final][:-RECENT])
    return [job for job in jobs if job.id not in old] + _drops(boxes)


def find(boxes: Boxes, job: str) -> Status:
    target = parse_target(job)
    for drop in reversed(_drops(boxes)):
        if target in (drop.name, drop.drop):
            return drop
    for job_id, folder in reversed(_folders(boxes)):
        if (status := _read(folder) if target == job_id or isinstance(target, str) else None) and target in (
            status.id,
            status.name,
            status.drop,
        ):
            return status
    raise no_such_job(job)


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _folders(boxes: Boxes) -> list[tuple[int, Path]]:
    return sorted((job_id, boxes.outbox / name) for name in _names(boxes.outbox) if (job_id := id_in(name)))


def _read(folder: Path) -> Status | None:
    try:
        status = Status.from_json(json.loads(read_start(JobFolder(folder).status, 32 << 20)))
    except (OSError, ValueError, LookupError, TypeError):
        return None  # the daemon writes it again when it starts
    return status if status.id == id_in(folder.name) else None


def _drops(boxes: Boxes) -> list[Status]:
    stages = [boxes.intake / name for name in _names(boxes.intake)]
    drops = []
    for entry in (folder / name for folder in (*stages, boxes.inbox) for name in _names(folder) if is_drop(name)):
        with contextlib.suppress(FileNotFoundError):
            arrived = entry.lstat().st_ctime_ns
            status = incomplete(entry.name, _owner(entry), "daemon_down", "waiting for the daemon to start")
            with contextlib.suppress(OSError, SpoolError):
                status = replace(status, name=_options(entry).name or entry.name)
            drops.append((arrived, status))
    return [status for _, status in sorted(drops, key=lambda drop: drop[0])]


def _options(entry: Path) -> Options:
    if entry.is_dir() or entry.suffix.lower() == ".toml":
        return parse_options(read_toml(JobFolder(entry).manifest if entry.is_dir() else entry, entry.name))
    return read_script(entry).options


def _owner(entry: Path) -> str:
    try:
        return entry.parent.owner()
    except KeyError:
        return str(entry.parent.stat().st_uid)
