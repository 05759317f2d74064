"""The view Job: its use against its request, its details, and its attempts and events. The log and curves are parts."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from starlette.responses import Response

from spooler.cli import forecast
from spooler.cli.views import advice, history, plain
from spooler.client.attempts import history_of
from spooler.model import api
from spooler.model.history import HistoryEntry
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.units import format_duration, format_size, plural
from spooler.web.views.actions import offered
from spooler.web.views.jobs import use_of_running
from spooler.web.visit import Visit

_MOST_SHOWN = 50
_NEARLY_ALL = 0.9


class Meter(NamedTuple):
    """What a job uses of one resource, beside what it asked for."""

    title: str
    value: str | None
    """None if it has not been measured."""
    of: str
    share: float | None
    is_near_limit: bool = False


def page(visit: Visit) -> Response:
    job, client = visit.job, visit.client
    past = None if job.is_redacted else history_of(client, job)
    now = use_of_running(visit).get(str(job.key)) if job.state is State.RUNNING else None
    return visit.render(
        "job.html",
        **heading_and_details(visit),
        meters=[] if job.state is State.REJECTED else list(_meters(visit, now)),
        attempts=past.attempts[-_MOST_SHOWN:] if past else [],
    )


def heading_and_details(visit: Visit) -> dict[str, object]:
    """Returns the values for what the views of a job and of a sweep have in common."""
    job, client, events = visit.job, visit.client, list[HistoryEntry]()
    ahead, hint = None, ""
    if not visit.outage:
        key = job.key, job.state, job.attempt, job.request
        ahead = visit.site.answers.get(("forecast", key), lambda: client.forecasts([job])).get(str(job.key))
        if not job.is_redacted:
            events = client.send(api.History(job=str(job.key))).entries
        if job.state.is_final:
            hint = visit.site.answers.get(("advice", key, job.ended), lambda: _advice(visit), at_least=60)
    return {
        "job": job,
        "actions": [] if visit.outage else offered(job),
        "forecast": forecast.in_full(job, ahead),
        "advice": hint,
        "command": job.command if isinstance(job.command, str | None) else shlex.join(job.command),
        "folder": None if job.is_redacted else str(client.folder(job).path),
        "attempt_number": history.attempt_number(job),
        "events": events[-_MOST_SHOWN:],
        "earlier_events": max(0, len(events) - _MOST_SHOWN),
    }


def _advice(visit: Visit) -> str:
    used = advice.use_advice(visit.client, visit.job)
    return f"it {used}" if used else advice.retry_advice(visit.client, visit.job).removeprefix("; ")


def _meters(visit: Visit, now: api.JobUse | None) -> Iterator[Meter]:
    """A running job's figures are those of this moment, and an ended one's its means and peaks."""
    job = visit.job
    request, usage, ran = job.request, job.usage, plain.seconds_run(job)
    limit = f"of {format_duration(request.time)}" if request.time else "with no limit"
    yield _limited("Time", ran if job.started else None, request.time, format_duration(ran), limit, job)

    cpus = now.cpus if now else usage.cpu_seconds / ran if usage.cpu_seconds is not None and ran else None
    share = cpus / request.cpus if cpus is not None and request.cpus else None
    title = "CPUs busy" if now or cpus is None else "CPUs busy, mean"
    yield Meter(title, None if cpus is None else f"{cpus:.1f}", f"of {request.cpus}", share)

    mem = now.mem if now else usage.peak_mem
    limit = f"of {format_size(request.mem)}" if request.mem else "with no limit"
    yield _limited("Memory" if now or not mem else "Memory, peak", mem, request.mem, format_size(mem or 0), limit, job)
    if not job.booking.gpus:
        return

    busy = now.gpu_busy if now else usage.gpu_busy
    cards = (
        f"on GPU {given}"
        if (given := ", ".join(map(str, job.allocation.gpus)))
        else f"of {plural(request.gpus, 'GPU')}"
    )
    title = "GPU load" if now or busy is None else "GPU load, mean"
    yield Meter(title, None if busy is None else f"{busy:.0%}", cards, busy)

    mem, size = now.gpu_mem if now else usage.peak_gpu_mem, request.gpu_mem or _card_size(visit)
    title = "GPU memory" if now or mem is None else "GPU memory, peak"
    limit = f"of {format_size(size)}" if size else "whole cards"
    yield _limited(title, mem, size, format_size(mem or 0), limit, job)._replace(is_near_limit=False)


def _limited(title: str, used: float | None, limit: float | None, value: str, of: str, job: Status) -> Meter:
    share = used / limit if used is not None and limit else None
    is_near = bool(share and share >= _NEARLY_ALL and job.state is not State.COMPLETED)
    return Meter(title, None if used is None else value, of, share, is_near)


def _card_size(visit: Visit) -> int | None:
    if visit.outage or not (given := visit.job.allocation.gpus):
        return None
    cards = visit.site.answers.get("cards", lambda: visit.client.send(api.Load()).cards, at_least=60)
    return max((card.mem for card in cards if card.index in given and card.mem), default=None)
