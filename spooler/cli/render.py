"""Statuses as text. Names and reasons come from users, so each goes through ``printable``."""

import shlex
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from spooler.model.status import Status, seconds_of
from spooler.model.text import printable
from spooler.model.units import format_duration, format_size

_NAME_WIDTH = 24


def label(status: Status) -> str:
    return printable(f"job {status.id} ({status.name})" if status.id else f"the drop {status.name}")


def outcome(status: Status) -> str:
    """What the job is doing or how it ended, in a sentence."""
    reason = "" if status.reason == status.state else f": {printable(status.reason)}"
    return f"{label(status)} is {status.state}{reason}"


def table(jobs: Sequence[Status], width: int | None) -> str:
    """With a ``width``, long names and reasons are cut to it."""
    rows = [("ID", "NAME", "STATE", "CPUS", "TIME", "REASON")]
    for job in jobs:
        name = _cut(printable(job.name), width and _NAME_WIDTH)
        reason = "" if job.reason == job.state else printable(job.reason)
        cpus = str(job.request.cpus) if job.kind else "-"
        rows.append((str(job.id or "-"), name, job.state, cpus, _run_time(job) or "-", reason))
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    lines = ("  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in rows)
    return "\n".join(_cut(line, width) for line in lines)


def details(job: Status, folder: Path | None) -> str:
    command = job.command if isinstance(job.command, str | None) else shlex.join(job.command)
    usage = job.usage
    rows = [
        ("id", job.id),
        ("name", job.name),
        ("state", job.state),
        ("reason", job.reason),
        ("command", command),
        ("cpus", job.kind and str(job.request.cpus)),
        ("submitted", _local(job.submitted)),
        ("started", _local(job.started)),
        ("ended", _local(job.ended)),
        ("time", _run_time(job)),
        ("cpu time", usage.cpu_seconds is not None and format_duration(usage.cpu_seconds)),
        ("peak mem", usage.peak_mem and format_size(usage.peak_mem)),
        ("folder", folder),
        *(("note", note) for note in job.notes),
    ]
    return "\n".join(f"{key:<10} {printable(str(value))}" for key, value in rows if value)


def _cut(text: str, width: int | None) -> str:
    return text[: width - 3] + "..." if width and len(text) > width else text


def _local(stamp: str | None) -> str | None:
    return stamp and datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _run_time(job: Status) -> str | None:
    if not job.started:
        return None
    return format_duration(max(0, (seconds_of(job.ended) if job.ended else time.time()) - seconds_of(job.started)))
