"""Formats a job's attempts, and the actions taken on it, as rows for ``spoolctl status JOB``."""

import re
import time
from collections.abc import Iterator, Sequence

from spooler.client.attempts import JobHistory
from spooler.client.output import state_in_words
from spooler.model.events import Event
from spooler.model.history import HistoryEntry
from spooler.model.states import State
from spooler.model.status import Request, Status, seconds_of
from spooler.model.units import format_duration, format_size, plural

_MOST_SHOWN = 10
_VERBS: dict[str, str] = {
    Event.HOLD: "held",
    Event.RELEASE: "released",
    Event.UPDATE: "updated",
    Event.KILL: "killed",
    Event.WITHDRAW: "killed",
    Event.CANCEL: "cancelled",
    Event.RETRY: "retried",
    Event.RETRY_FAILED_TASKS: "retried",
}


def rows(history: JobHistory, job: Status) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each attempt, for their total, and for each action.

    The attempts are left out while the job is at its first, which the rest of the status describes.
    """
    attempts = history.attempts
    if attempts and job.attempt > 1:
        if len(attempts) > _MOST_SHOWN:
            yield "attempts", f"these are the last {_MOST_SHOWN}; --json has them all"
        for attempt in attempts[-_MOST_SHOWN:]:
            yield f"attempt {attempt.attempt}", f"{_outcome(attempt)}; {_use([attempt])}"
        made = job.attempt if job.started else job.attempt - 1
        known = f"{len(attempts)} of " if len(attempts) < made else ""
        yield "total", f"{known}{plural(made, 'attempt')}; {_use(attempts)}"
    for action in history.actions[-_MOST_SHOWN:]:
        what = f": {action.reason}" if action.event == Event.UPDATE else ""
        yield _VERBS.get(action.event, action.event), f"by {action.by} at {local_time(action.time)}{what}"


def attempt_number(job: Status) -> str | None:
    """Returns the present attempt's number with how many more are allowed, unless it is the first and only one."""
    allowed = [
        *([f"{job.retries_left} more allowed"] if job.retries_left else ()),
        *([f"{plural(job.requeues_left, 'requeue')} left"] if job.requeues_left else ()),
    ]
    if job.tasks or not (job.attempt > 1 or allowed):
        return None
    return f"{job.attempt}, with {' and '.join(allowed)}" if allowed else str(job.attempt)


def _outcome(attempt: HistoryEntry) -> str:
    """Returns how an attempt ended or what it is doing, with the reason in brackets unless that repeats the state."""
    state = State(attempt.state)
    job = Status(0, "", "", state, attempt.reason, attempt.reason_code, request=Request(time=attempt.time_limit))
    words, *detail = re.split("[:;] ", state_in_words(job), maxsplit=1)
    return f"{words} ({detail[0]})" if detail else words


def _use(attempts: Sequence[HistoryEntry]) -> str:
    """Returns the run time and CPU time of these attempts added up, and their highest peak of memory."""
    measured = [attempt.cpu_seconds for attempt in attempts if attempt.cpu_seconds is not None]
    peak = max(attempt.peak_mem or 0 for attempt in attempts)
    parts = (
        f"ran {format_duration(sum(seconds_between(attempt.started, attempt.time) for attempt in attempts))}",
        measured and f"used {format_duration(sum(measured))} of CPU time",
        peak and f"peak {format_size(peak)}",
    )
    return ", ".join(str(part) for part in parts if part)


def seconds_between(started: str | None, ended: str | None) -> float:
    """Returns the seconds between two timestamps. With no end it counts until now, and with no start it is 0."""
    return max(0, (seconds_of(ended) if ended else time.time()) - seconds_of(started)) if started else 0


def local_time(stamp: str | None) -> str | None:
    return stamp and time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds_of(stamp)))
