"""Statuses as text. Names and reasons come from users, so each goes through ``printable``."""

import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from spooler.model.states import State
from spooler.model.status import Status, seconds_of
from spooler.model.text import printable
from spooler.model.units import format_duration, format_size, plural

_NAME_WIDTH = 24


def label(status: Status) -> str:
    return printable(f"job {status.id} ({status.name})" if status.id else f"the drop {status.name}")


def outcome(status: Status) -> str:
    """What the job is doing or how it ended, in a sentence."""
    reason = "" if status.reason == status.state else f": {printable(status.reason)}"
    return f"{label(status)} is {status.state}{reason}"


def table(jobs: Sequence[Status], width: int | None, with_users: bool) -> str:
    """With a ``width``, long names and reasons are cut to it."""
    rows = [("ID", "USER", "NAME", "STATE", "CPUS", "MEM", "GPUS", "TIME", "REASON")]
    for job in jobs:
        name = _cut(printable(job.name), width and _NAME_WIDTH)
        reason = "" if job.reason == job.state else printable(job.reason)
        request = job.request
        cpus = str(request.cpus) if job.id and job.state is not State.REJECTED else "-"
        mem = format_size(request.mem) if request.mem else "-"
        gpus = f"{request.gpus}x{format_size(request.gpu_mem)}" if request.gpu_mem else str(request.gpus or "-")
        rows.append(
            (str(job.id or "-"), printable(job.user), name, job.state, cpus, mem, gpus, _run_time(job) or "-", reason)
        )
    return "\n".join(_cut(line, width) for line in _aligned([row if with_users else row[:1] + row[2:] for row in rows]))


def users(found: Sequence[Mapping[str, Any]]) -> str:
    """Least use first, which is the order in which they are served."""
    total = sum(user["use"] for user in found)
    rows = [("USER", "RUNNING", "WAITING", "CPUS", "MEM", "GPUS", "USE", "SHARE")]
    for user in sorted(found, key=lambda user: user["use"]):
        mem = format_size(user["mem"]) if user["mem"] else "-"
        use, share = f"{user['use'] / 3600:.2f} CPU-h", f"{user['use'] / total if total else 0:.0%}"
        rows.append(
            (
                printable(user["user"]),
                str(user["running"]),
                str(user["waiting"]),
                str(user["cpus"]),
                mem,
                str(user["gpus"]),
                use,
                share,
            )
        )
    return "\n".join(_aligned(rows))


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    return ["  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in rows]


def details(job: Status, folder: Path | None) -> str:
    command = job.command if isinstance(job.command, str | None) else shlex.join(job.command)
    rows = [
        ("id", job.id),
        ("name", job.name),
        ("user", job.user),
        ("state", job.state),
        ("reason", job.reason),
        ("command", command),
        ("attempt", (job.attempt > 1 or job.retries_left) and f"{job.attempt}, with {job.retries_left} more allowed"),
        ("priority", job.priority),
        ("after", ", ".join(map(str, job.after))),
        ("after any", ", ".join(map(str, job.after_any))),
        ("submitted", _local(job.submitted)),
        ("started", _local(job.started)),
        ("ended", _local(job.ended)),
        *(_request_and_use(job) if job.id and job.state is not State.REJECTED else ()),
        ("folder", folder),
        *(("note", note) for note in job.notes),
    ]
    return columns((key, value) for key, value in rows if value)


def columns(rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"{key!s:<10} {printable(str(value))}" for key, value in rows)


def _request_and_use(job: Status) -> list[tuple[str, str]]:
    request, usage, allocation = job.request, job.usage, job.allocation
    cpu_time = None
    if usage.cpu_seconds is not None:
        cpu_time = f"used {format_duration(usage.cpu_seconds)} of CPU time"
        if request.cpus and (seconds := _seconds_run(job)) >= 1:
            cpu_time += f" ({usage.cpu_seconds / seconds / request.cpus:.0%} of the request)"
    cards = request.gpus and f"requested {request.gpus}" + (
        f" with {format_size(request.gpu_mem)} each" if request.gpu_mem else ""
    )
    rows = {
        "cpus": (f"requested {request.cpus}", _given("core", allocation.cpus), cpu_time),
        "mem": (
            f"requested {format_size(request.mem)}" if request.mem else "no limit",
            usage.peak_mem and f"peak {format_size(usage.peak_mem)}",
        ),
        "gpus": (cards, _given("card", allocation.gpus)),
        "time": (
            f"requested {format_duration(request.time)}" if request.time else "no limit",
            job.started and f"ran {_run_time(job)}",
        ),
    }
    return [(key, ", ".join(str(part) for part in parts if part)) for key, parts in rows.items()]


def _given(noun: str, numbers: Sequence[int]) -> str:
    return f"on {plural(len(numbers), noun).partition(' ')[2]} {' '.join(map(str, numbers))}" if numbers else ""


def _cut(text: str, width: int | None) -> str:
    return text[: width - 3] + "..." if width and len(text) > width else text


def _local(stamp: str | None) -> str | None:
    return stamp and datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _seconds_run(job: Status) -> float:
    return max(0, (seconds_of(job.ended) if job.ended else time.time()) - seconds_of(job.started)) if job.started else 0


def _run_time(job: Status) -> str | None:
    return job.started and format_duration(_seconds_run(job))
