"""Draws the progress line that ``wait`` shows at a terminal."""

import time
from collections import deque
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from spooler.cli import forecast
from spooler.cli.views import plain, styled
from spooler.client.call_count import CallCount, call_count
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.states import State
from spooler.model.status import Status, seconds_of
from spooler.model.text import printable
from spooler.model.units import format_duration, plural

_EVERY = 0.25
_FORECAST_EVERY = 10.0
_MOST_ASKED = 200  # jobs looked at in one round
_SAMPLES_KEPT = 200  # the time left is estimated from this many of the latest changes in the count


def wait_with_progress(client: SpoolClient, jobs: Sequence[Status], deadline: float | None) -> list[Status]:
    """Draws the jobs' progress until they have ended or the monotonic ``deadline`` has come, and returns them."""
    jobs, console = list(jobs), Console(stderr=True, highlight=False)
    first = min((seconds_of(job.started) for job in jobs if job.started and job.attempt == 1), default=None)
    samples: deque[tuple[float, int]] = deque([(first, 0)] if first else [], _SAMPLES_KEPT)
    samples_of_calls = samples.copy()
    ahead, asked_about, asked_at = None, None, 0.0
    with Live(console=console, transient=True, auto_refresh=False) as live:
        while pending := [index for index, job in enumerate(jobs) if not job.state.is_final]:
            if deadline is not None and time.monotonic() >= deadline:
                break
            done = sum(plain.ended_tasks(job) if job.tasks else job.state.is_final for job in jobs)
            if any(job.started for job in jobs) and (not samples or samples[-1][1] != done):
                samples.append((time.time(), done))
            shown = jobs[pending[0]]
            calls = call_count(client, shown) if len(jobs) == 1 and shown.growing else None
            if calls and calls.begun and (not samples_of_calls or samples_of_calls[-1][1] != calls.begun):
                samples_of_calls.append((time.time(), calls.begun))
            if (shown.key, shown.state) != asked_about or time.monotonic() > asked_at + _FORECAST_EVERY:
                is_of_use = shown.state is State.QUEUED or (len(jobs) == 1 and not shown.tasks)
                ahead = client.forecasts([shown]).get(str(shown.key)) if is_of_use else None
                asked_about, asked_at = (shown.key, shown.state), time.monotonic()
            line = _line(jobs, shown, ahead, done, calls, samples_of_calls if calls else samples, console.width)
            live.update(line, refresh=True)
            client.wait(jobs[pending[0]], _EVERY)
            for index in pending[:_MOST_ASKED]:
                jobs[index] = client.refresh(jobs[index])
    return jobs


def _line(
    jobs: Sequence[Status],
    first: Status,
    ahead: api.JobForecast | None,
    done: int,
    calls: CallCount | None,
    samples: Sequence[tuple[float, int]],
    width: int,
) -> Text:
    """Returns the progress line, which counts ``calls`` if they are given, and otherwise jobs and tasks.

    ``samples`` are (time, that count) pairs, from which it estimates the time left.
    """
    total = sum(sum(job.tasks.values()) if job.tasks else 1 for job in jobs)
    completed = sum(job.tasks.get(State.COMPLETED, 0) if job.tasks else job.state is State.COMPLETED for job in jobs)
    parts, whole = [(float(done - completed), "red"), (completed, "green")], float(total)
    is_growing = any(job.growing for job in jobs)
    words, to_do = [f"{done}/{total}{'+' * is_growing}"], total - done
    if calls:
        parts, whole, to_do = [(calls.begun, "cyan")], calls.total, calls.total - calls.begun
        words = [f"{calls.begun}/{calls.total} calls begun"]
    elif is_growing:  # nearly all of the tasks so far are always done
        parts = []
    if done > completed:
        words.append(f"{plural(done - completed, 'task') if calls else done - completed} did not complete")
    if total == 1 and not is_growing:  # the bar of a single job shows how much of its time limit it has used
        ran, limit = plain.seconds_run(first), first.request.time
        parts, whole = [(ran if limit else 0, "cyan")], limit or 1
        words = [f"ran {format_duration(round(ran))}"] if first.started else []
        if first.started and ahead and ahead.end:
            words.append(f"likely {forecast.in_brief(ahead)}")
        if limit and first.started:
            words.append(f"at most {format_duration(round(max(0, limit - ran)))} left")
    elif (calls or not is_growing) and len(samples) > 1 and (gained := samples[-1][1] - samples[0][1]) > 0:
        left = to_do * (samples[-1][0] - samples[0][0]) / gained - (time.time() - samples[-1][0])
        words.append(_estimate(left))
    if not any(job.state is State.RUNNING for job in jobs):
        if ahead and ahead.start:
            words.append(forecast.of_start(ahead))
        words.append(printable(first.reason))
        if ahead and not ahead.start and first.state is State.QUEUED:
            words.append(forecast.of_start(ahead))
    label = Text(plain.label(first) if len(jobs) == 1 else f"{len(jobs)} jobs")
    label.truncate(width // 3, overflow="ellipsis")
    line = Text.assemble(label, " ", styled.bar(parts, whole, width // 5), " ", ", ".join(words))
    line.truncate(width, overflow="ellipsis")
    return line


def _estimate(left: float) -> str:
    if left >= 1:
        return f"about {format_duration(round(left))} left"
    return "nearly done" if left > -5 else "taking longer"
