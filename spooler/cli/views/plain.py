"""Formats statuses as plain text. Names and reasons come from users, so each goes through ``printable``."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from spooler.cli import forecast
from spooler.cli.views import history, use
from spooler.client.attempts import JobHistory
from spooler.client.output import state_in_words
from spooler.model import api
from spooler.model.layout import Boxes
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status
from spooler.model.text import printable
from spooler.model.units import format_duration, format_size

_HEADINGS = ("ID", "USER", "NAME", "STATE", "CPUS", "MEM", "GPUS", "TIME", "REASON")


def label(status: Status) -> str:
    """Returns the words that name a job in a message, such as "job 7 (train)"."""
    return printable(f"job {status.key} ({status.name})" if status.id else f"the drop {status.name}")


def outcome(status: Status) -> str:
    """Returns a sentence that says what the job is doing or how it ended."""
    return f"{label(status)} {printable(state_in_words(status))}"


def ended_tasks(sweep: Status) -> int:
    return sum(count for state, count in (sweep.tasks or {}).items() if State(state).is_final)


def progress(sweep: Status) -> str:
    """Returns a sweep's counts of tasks. Failures come before running tasks, since a narrow table cuts off the end."""
    counts = sweep.tasks or {}
    states = [state for state in State if state.is_final and state is not State.COMPLETED] + [State.RUNNING, State.HELD]
    parts = [f"{counts[state]} {state}" for state in states if state in counts]
    total = f"{sum(counts.values())}{'+' if sweep.growing else ''}"
    return ", ".join([f"{counts.get(State.COMPLETED, 0)}/{total} done", *parts])


def headings(with_users: bool) -> list[str]:
    return [heading for heading in _HEADINGS if with_users or heading != "USER"]


def cells(job: Status, now: api.JobUse | None = None) -> dict[str, str]:
    """Returns a job's row in the table, by heading. What it uses ``now`` follows the reason."""
    request = job.request
    reason = "" if job.reason == job.state or (job.tasks and job.reason_code == ReasonCode.TASKS) else job.reason
    values = (
        str(job.key) if job.id else "-",
        job.user,
        job.name,
        job.state,
        str(request.cpus) if job.id and job.state is not State.REJECTED else "-",
        format_size(request.mem) if request.mem else "-",
        f"{request.gpus}x{format_size(request.gpu_mem)}" if request.gpu_mem else str(request.gpus or "-"),
        _run_time(job) or "-",
        "; ".join(filter(None, (progress(job) if job.tasks else "", reason, use.in_brief(now) if now else ""))),
    )
    return dict(zip(_HEADINGS, map(printable, values), strict=True))


def table(jobs: Sequence[Status], with_users: bool, live: Mapping[str, api.JobUse] = {}) -> str:
    """Returns the table of jobs for a pipe, with every column and with nothing cut off."""
    shown, rows = headings(with_users), (cells(job, live.get(str(job.key))) for job in jobs)
    return "\n".join(_aligned([shown, *([row[heading] for heading in shown] for row in rows)]))


def users(found: Sequence[api.UserLoad]) -> str:
    """Returns the table of users, in the order in which they are served. It has weights if any user has one."""
    total = sum(user.use for user in found)
    rows = [["USER", "RUNNING", "WAITING", "CPUS", "MEM", "GPUS", "USE", "SHARE"]]
    rows[0] += ["WEIGHT"] if any(user.weight != 1 for user in found) else []
    for user in sorted(found, key=lambda user: user.use / user.weight):
        mem = format_size(user.mem) if user.mem else "-"
        use, share = f"{user.use / 3600:.2f} CPU-h", f"{user.use / total if total else 0:.0%}"
        row = user.user, user.running, user.waiting, user.cpus, mem, user.gpus, use, share, f"{user.weight:g}"
        rows.append([printable(str(value)) for value in row[: len(rows[0])]])
    return "\n".join(_aligned(rows))


def disk_use(found: Sequence[api.UserDisk]) -> str:
    """Returns the table of what each user's finished jobs take, largest first."""
    rows = [["USER", "JOBS", "SIZE", "OLDEST", "KEPT"]]
    for user in sorted(found, key=lambda user: -user.size):
        age = format_duration(history.seconds_between(user.oldest, None))
        kept = f"for {format_duration(user.keep_for)}" if user.keep_for else "until cleaned"
        rows.append([printable(user.user), str(user.jobs), format_size(user.size), age, kept])
    return "\n".join(_aligned(rows))


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    return ["  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in rows]


def details(
    job: Status,
    folder: Path | None,
    failed: Sequence[Status],
    past: JobHistory | None,
    now: api.JobUse | None,
    ahead: api.JobForecast | None,
    calls: tuple[int, int] | None = None,
) -> str:
    """Returns the text of ``status JOB``.

    For a sweep, ``failed`` are some of the tasks that failed, and ``calls`` is how many of how many have been begun.
    """
    command = job.command if isinstance(job.command, str | None) else shlex.join(job.command)
    rows = [
        ("id", job.id and job.key),
        ("name", job.name),
        ("user", job.user),
        ("state", job.state),
        ("reason", job.reason),
        ("forecast", forecast.in_full(job, ahead)),
        ("tasks", job.tasks and progress(job) + (f"; at most {job.at_once} at once" if job.at_once else "")),
        ("calls", calls and f"{calls[0]}/{calls[1]} begun"),
        *((str(task.key), state_in_words(task)) for task in failed),
        ("command", command),
        *(("input", f"{name} = {value}") for name, value in (job.inputs or {}).items()),
        ("directory", job.cwd),
        ("git", job.git),
        ("snapshot", _snapshot(job, folder)),
        ("attempt", history.attempt_number(job)),
        ("locked", job.locked_by and f"by {job.locked_by}; only an admin can release or retry it"),
        ("priority", job.priority),
        ("after", ", ".join(map(str, job.after))),
        ("after any", ", ".join(map(str, job.after_any))),
        ("notify", job.notify_on and f"on {', '.join(job.notify_on)}"),
        ("on end", job.on_end),
        ("submitted", history.local_time(job.submitted)),
        ("begin", history.local_time(job.begin)),
        ("started", history.local_time(job.started)),
        ("ended", history.local_time(job.ended)),
        *(_request_and_use(job) if job.id and job.state is not State.REJECTED else ()),
        ("now", now and job.state is State.RUNNING and use.in_full(now)),
        *(history.rows(past, job) if past else ()),
        ("folder", folder),
        *(("note", note) for note in job.notes),
    ]
    return columns((key, value) for key, value in rows if value)


def _snapshot(job: Status, folder: Path | None) -> str | None:
    """Says of which project the job has a copy, and where its new files are."""
    if not job.snapshot or not folder:
        return job.snapshot and f"of {job.snapshot}"
    if job.state.is_final:
        return f"of {job.snapshot}"
    outbox = (folder if job.task is None else folder.parents[2]).parent
    copy = Boxes(outbox, outbox).copy_base(job.key) + (".TASK" if job.tasks else "") + job.snapshot
    until = f"; until then they are in {copy}" if job.state is State.RUNNING else ""
    return f"of {job.snapshot}, where new files go at the end{until}"


def columns(rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"{key!s:<10} {printable(str(value))}" for key, value in rows)


def _request_and_use(job: Status) -> list[tuple[str, str]]:
    request, usage, allocation = job.request, job.usage, job.allocation
    cpu_time = None
    if usage.cpu_seconds is not None:
        cpu_time = f"used {format_duration(usage.cpu_seconds)} of CPU time"
        if request.cpus and not job.tasks and (seconds := seconds_run(job)) >= 1:
            cpu_time += f" ({usage.cpu_seconds / seconds / request.cpus:.0%} of the request)"
    each = f" with {format_size(request.gpu_mem)} each" if request.gpu_mem else ""
    rows = {
        "cpus": (f"requested {request.cpus}", _given("core", allocation.cpus), cpu_time),
        "mem": (
            f"requested {format_size(request.mem)}" if request.mem else "no limit",
            usage.peak_mem and f"peak {format_size(usage.peak_mem)}",
        ),
        "gpus": (
            request.gpus and f"requested {request.gpus}{each}",
            _given("card", allocation.gpus),
            *use.of_cards(usage),
        ),
        "time": (
            f"requested {format_duration(request.time)}" if request.time else "no limit",
            job.started and f"ran {_run_time(job)}",
        ),
    }
    return [(key, ", ".join(str(part) for part in parts if part)) for key, parts in rows.items()]


def _given(noun: str, numbers: Sequence[int]) -> str:
    return f"on {listed(noun, numbers)}" if numbers else ""


def listed(noun: str, items: Sequence[object]) -> str:
    """Returns a noun with its items, such as ``core 3`` or ``cores 3 4``."""
    return " ".join([noun if len(items) == 1 else f"{noun}s", *map(str, items)])


def seconds_run(job: Status) -> float:
    return history.seconds_between(job.started, job.ended)


def _run_time(job: Status) -> str | None:
    return job.started and format_duration(seconds_run(job))
