"""The view Server: how full the machine is, when each card is likely to be free, and the timeline."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from starlette.responses import Response

from spooler.client import usage
from spooler.model import api
from spooler.model.states import ReasonCode
from spooler.model.status import seconds_of, timestamp
from spooler.web.views import timeline
from spooler.web.views.timeline import Axis
from spooler.web.visit import Visit

_SPANS = {"10m": 600, "1h": 3600, "6h": 6 * 3600, "24h": 86400, "7d": 7 * 86400}
"""How far the timeline can look back. It looks half as far ahead."""
_MOST_SPANS, _MOST_NEXT = 2000, 6
_NO_GAP = 60.0
"""A card that is without a job for no longer than this is of no use to anyone, and does not count as free."""


class Opening(NamedTuple):
    """When a card is next without a job, if nothing more is submitted."""

    at: str | None
    """None if that is now."""
    is_predicted: bool
    """Otherwise a time limit went into it, and it may well be sooner."""
    until: str | None
    """If a job is likely to take it later, when that or the maintenance before it begins."""

    def lasts(self, now: float) -> float:
        return seconds_of(self.until) - (seconds_of(self.at) if self.at else now) if self.until else math.inf


class Card(NamedTuple):
    """One card's row."""

    load: api.CardLoad
    bars: list[timeline.Placed]
    areas: list[timeline.Area]
    opening: Opening | None
    """None if it is not known."""
    is_idle: bool
    note: str | None


class _Answers(NamedTuple):
    """What the daemon said at one moment."""

    now: float
    plan: api.Planned
    past: api.Spans
    load: api.MachineLoad
    users: list[api.UserLoad]


def page(visit: Visit) -> Response:
    visit.need_daemon()
    span = visit.choice("span", _SPANS) or visit.site.answers.get("span", lambda: _fitting_span(visit), at_least=10)
    now, plan, past, load, users = visit.site.answers.get(("server", span), lambda: _ask(visit, _SPANS[span]))
    axis = Axis(now - _SPANS[span], now, now + _SPANS[span] / 2)
    bars = list(timeline.bars_of(past.spans, plan.runs, now))
    cards = [_card(card, bars, plan, axis) for card in load.cards]
    openings = [(card.opening, card) for card in cards if card.opening]
    notes = {card.note for card in load.cards}
    return visit.render(
        "server.html",
        span=span,
        spans=_SPANS,
        axis=axis,
        load=load,
        cards=cards,
        first_free=min(openings, key=lambda pair: pair[0].at or "", default=(None, None))[1],
        areas=timeline.areas_of(((bar, bar.cpus) for bar in bars), axis, load.cpus[1]),
        shown_users=sorted({bar.user for bar in bars if bar.end > axis.start and bar.start < axis.end}),
        maintenance=[(seconds_of(a), seconds_of(b) if b else math.inf, why) for a, b, why in plan.maintenance],
        known_until=plan.known_until and seconds_of(plan.known_until),
        complete_from=seconds_of(past.complete_from),
        users=sorted((user for user in users if user.running or user.waiting), key=lambda user: user.user),
        upcoming=[run for run in plan.runs if not run.is_under_way][:_MOST_NEXT],
        notices=[notice for notice in visit.notices() if notice not in notes],
    )


def _fitting_span(visit: Visit) -> str:
    """Returns the shortest span that shows all of the last day's jobs, so that a new spool's are not mere lines."""
    now = time.time()
    spans = usage.timeline(visit.client, now - _SPANS["24h"], now, most=1).spans
    age = now - min((span.start for span in spans), default=now - _SPANS["24h"])
    return next(name for name, seconds in _SPANS.items() if age <= seconds or name == "24h")


def _ask(visit: Visit, seconds: float) -> _Answers:
    """The plan comes before the history, so that an attempt which ends in between is in both, and not in neither."""
    client = visit.client
    load, users, plan = client.send(api.Load()), client.send(api.Users()).users, client.send(api.Plan())
    now = time.time()
    return _Answers(now, plan, usage.timeline(client, now - seconds, now, _MOST_SPANS), load, users)


def _card(load: api.CardLoad, bars: Sequence[timeline.Bar], plan: api.Planned, axis: Axis) -> Card:
    runs = [run for run in plan.runs if load.index in run.cards]
    running = [run.job for run in runs if run.is_under_way]
    return Card(
        load,
        *timeline.row_of(load.index, bars, axis),
        None if load.note else opening_among(runs, plan, axis.now),
        is_idle=bool(running) and all(job.reason_code == ReasonCode.GPU_IDLE for job in running),
        note=load.note and load.note.removeprefix(f"GPU {load.index} is "),
    )


def opening_among(runs: Sequence[api.PlannedRun], plan: api.Planned, now: float) -> Opening | None:
    """Finds the first gap between a card's runs and the maintenance window."""
    taken = [(run.start, run.end, run.is_predicted) for run in runs]
    taken += [(start, end, True) for start, end, _ in plan.maintenance]
    free, is_taken, is_predicted = now, False, True
    for start, end, is_likely in sorted(taken, key=lambda each: each[0]):
        if seconds_of(start) > free + _NO_GAP:
            break
        if not end:
            return None
        free, is_taken, is_predicted = max(free, seconds_of(end)), True, is_predicted and is_likely
    if is_taken and plan.known_until and free >= seconds_of(plan.known_until) - _NO_GAP:
        return None
    later = [start for start, _, _ in taken if seconds_of(start) > free + _NO_GAP]
    until = min(later) if any(run.start in later for run in runs) else None
    return Opening(timestamp(free) if is_taken else None, is_predicted, until)
