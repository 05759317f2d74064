"""Lays out the server's timeline: bars for each card, and an area for the CPUs. Places are percent of its width."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from spooler.model import api
from spooler.model.states import ReasonCode
from spooler.model.status import seconds_of
from spooler.model.units import format_duration
from spooler.web.templating import clock

_NARROW = 0.5
"""Narrower bars of one user that follow each other are drawn as one."""
_MOST_NARROW = 60
"""With more ended ones than this on a card, they are drawn as an area."""
_ROOMY = 8.0
"""A running bar of this width keeps its label, however long its likely rest is."""
_MOST_LANES = 8
_COLUMNS = 300
_IDLE = 0.01
_TICKS = (60, 120, 300, 900, 1800, 3600, 2 * 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 2 * 86400, 7 * 86400)
_MOST_TICKS = 11


@dataclass(frozen=True)
class Bar:
    """A stretch of time for which a user has cards and CPUs."""

    kind: Literal["ended", "running", "remaining", "planned"]
    """"remaining" is the likely rest of a running attempt."""
    user: str
    job: str | None
    """For several tasks of one sweep it is the sweep, and for several jobs None."""
    name: str | None
    start: float
    end: float
    cpus: float
    cards: Sequence[int]
    share: float | None = 1.0
    """The part of each card that it has, or None for a part that is not known. For several jobs it is the mean."""
    is_idle: bool = False
    count: int = 1
    detail: str = ""

    @property
    def label(self) -> str:
        return self.name or (self.user if self.job else f"{self.count:,} jobs")

    @property
    def sweep(self) -> str | None:
        """The sweep's id, if it stands for one task or more."""
        return self.job.partition(".")[0] if self.job and ("." in self.job or self.count > 1) else None

    @property
    def in_words(self) -> str:
        what = f"Job {self.job}" + (f" ({self.name})" if self.name else "") if self.job else f"{self.count:,} jobs"
        tasks = f"{self.count:,} tasks, " if self.job and self.count > 1 else ""
        end = f" to {clock(self.end)}" if self.end < math.inf else ", with no known end"
        times = f"{'likely from ' if self.kind == 'planned' else ''}{clock(self.start)}{end}"
        return f"{what} of {self.user}: {self.detail or tasks + times}"


class Placed(NamedTuple):
    """A bar in its card's row. Jobs that share the card lie in lanes, one above the other."""

    bar: Bar
    left: float
    width: float
    lane: int
    lanes: int
    has_label: bool = True
    """A running attempt has two bars, and one label."""


class Area(NamedTuple):
    """What one user has booked, stacked on the others', as the points of a polygon in a square of 100."""

    user: str
    points: str


@dataclass(frozen=True)
class Axis:
    """The period that is shown."""

    start: float
    now: float
    end: float

    def place(self, at: float) -> float:
        return round(100 * (min(max(at, self.start), self.end) - self.start) / (self.end - self.start), 2)

    def ticks(self) -> Iterator[tuple[float, str]]:
        """Yields the place and the label of round local times."""
        step = next((step for step in _TICKS if (self.end - self.start) / step <= _MOST_TICKS), _TICKS[-1])
        midnight = datetime.fromtimestamp(self.start).replace(hour=0, minute=0, second=0, microsecond=0)
        moments = (midnight + timedelta(seconds=step * number) for number in itertools.count())
        for moment in itertools.takewhile(lambda moment: moment.timestamp() < self.end, moments):
            if moment.timestamp() > self.start:
                is_day = not moment.hour and not moment.minute
                yield self.place(moment.timestamp()), moment.strftime("%a %-d" if is_day else "%H:%M")


def bars_of(spans: Iterable[api.Span], runs: Iterable[api.PlannedRun], now: float) -> Iterator[Bar]:
    """The attempts that have ended come from the history, and the others from the plan."""
    ended = set()
    for span in spans:
        if span.outcome != "running":
            ended.add((span.job, span.attempt))
            yield _of_span(span)
    for run in runs:
        if not run.is_under_way or (str(run.job.key), run.job.attempt) not in ended:
            yield from _of_run(run, now)


def _of_span(span: api.Span) -> Bar:
    is_idle = span.gpu_busy is not None and span.gpu_busy < _IDLE
    parts = [f"{clock(span.start)} to {clock(span.end)}"]
    if span.outcome:
        parts.append(f"{span.outcome.replace('_', ' ')} after {format_duration(span.end - span.start)}")
    if span.gpu_busy is not None:
        parts.append(f"GPU {span.gpu_busy:.0%} busy")
    return Bar(
        *("ended", span.user, span.job, span.name, span.start, span.end, span.cpus, span.cards),
        share=span.gpus / (len(span.cards) or 1),
        is_idle=is_idle,
        count=span.count,
        detail=", ".join(parts),
    )


def _of_run(run: api.PlannedRun, now: float) -> Iterator[Bar]:
    job, start, end = run.job, seconds_of(run.start), seconds_of(run.end) if run.end else math.inf
    ends = f"{'likely to end' if run.is_predicted else 'ends by'} {clock(end)}" if run.end else "no known end"
    name = None if job.is_redacted else job.name
    share = None if job.request.gpu_mem else 1.0
    bar = Bar("planned", job.user, str(job.key), name, start, end, job.booking.cpus, run.cards, share)
    if not run.is_under_way:
        yield replace(bar, start=max(start, now), detail=f"likely to start {clock(start)}, {ends}")
        return
    is_idle = job.reason_code == ReasonCode.GPU_IDLE
    detail = f"running since {clock(start)}, {ends}" + (f"; {job.reason}" if is_idle else "")
    yield replace(bar, kind="running", end=now, is_idle=is_idle, detail=detail)
    yield replace(bar, kind="remaining", start=now, detail=detail)


def row_of(card: int, bars: Iterable[Bar], axis: Axis) -> tuple[list[Placed], list[Area]]:
    """Returns a card's bars, and an area in place of its short attempts if there are too many to tell apart."""
    short: list[Bar] = []
    others: list[Bar] = []
    for bar in bars:
        if card in bar.cards and bar.end > axis.start and bar.start < axis.end:
            (short if bar.kind == "ended" and _is_narrow(bar, axis) else others).append(bar)
    if sum(bar.count for bar in short) <= _MOST_NARROW:
        return _placed(short + others, axis), []
    return _placed(others, axis), areas_of(((bar, bar.share or 0) for bar in short), axis, 1)


def _is_narrow(bar: Bar, axis: Axis) -> bool:
    return not bar.job or bar.end - bar.start < (axis.end - axis.start) * _NARROW / 100


def _placed(shown: Iterable[Bar], axis: Axis) -> list[Placed]:
    """A bar that shares its card gets the first lane that is free, and keeps that past now."""
    placed: list[Placed] = []
    lanes: list[Bar] = []
    """The latest bar in each lane, among bars that overlap one another. ``placed[first:]`` are those bars."""
    first = 0
    for bar in _merged(sorted(shown, key=lambda bar: (bar.start, bar.kind != "remaining")), axis):
        slack = (axis.end - axis.start) / 1000
        free = [lane for lane, last in enumerate(lanes) if last.end <= bar.start + slack]
        own = [lane for lane, last in enumerate(lanes) if bar.kind == "remaining" and last.job == bar.job]
        if not own and (len(free) == len(lanes) or all(each.share == 1 for each in (bar, *lanes))):
            lanes, free, first = [], [], len(placed)
        lane = next(iter(own or free), min(len(lanes), _MOST_LANES - 1))
        if lane == len(lanes):
            placed[first:] = [each._replace(lanes=lane + 1) for each in placed[first:]]
        lanes[lane : lane + 1] = [bar]
        left = axis.place(bar.start)
        placed.append(Placed(bar, left, round(axis.place(bar.end) - left, 2), lane, len(lanes)))
    return _labelled_once(placed)


def _labelled_once(placed: Sequence[Placed]) -> list[Placed]:
    """An attempt that has only just started has its label on its likely rest."""
    so_far = {each.bar.job: each.width for each in placed if each.bar.kind == "running"}
    rests = (each for each in placed if each.bar.kind == "remaining")
    young = {each.bar.job for each in rests if so_far.get(each.bar.job, 0) < min(each.width, _ROOMY)}
    return [
        each._replace(has_label=each.bar.kind != ("running" if each.bar.job in young else "remaining"))
        for each in placed
    ]


def _merged(bars: Iterable[Bar], axis: Axis) -> list[Bar]:
    """Joins bars that follow each other: the tasks of one sweep, and one user's narrow ones."""
    narrow, found, was_narrow = (axis.end - axis.start) * _NARROW / 100, list[Bar](), False
    for bar in bars:
        is_narrow = _is_narrow(bar, axis)
        last = found[-1] if found and _follows(bar, found[-1], narrow / 4) else None
        if last and bar.sweep and bar.sweep == last.sweep and bar.share == last.share == 1:
            found[-1] = _joined(last, bar, bar.sweep)
            was_narrow = _is_narrow(found[-1], axis)
        elif last and is_narrow and was_narrow:
            found[-1] = _joined(last, bar, None)
        else:
            found.append(bar)
            was_narrow = is_narrow
    return found


def _follows(bar: Bar, last: Bar, longest_gap: float) -> bool:
    is_alike = (last.kind, last.user, last.is_idle) == (bar.kind, bar.user, bar.is_idle)
    return is_alike and bar.kind in ("ended", "planned") and bar.start - last.end < longest_gap


def _joined(last: Bar, bar: Bar, sweep: str | None) -> Bar:
    count, end = last.count + bar.count, max(last.end, bar.end)
    return replace(last, job=sweep, name=last.name if sweep else None, end=end, count=count, detail="")


def areas_of(amounts: Iterable[tuple[Bar, float]], axis: Axis, capacity: int) -> list[Area]:
    """Stacks the mean of what each user's bars booked, in each of some narrow columns. The top is ``capacity``."""
    scale = _COLUMNS / (axis.end - axis.start)
    changes: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * (_COLUMNS + 2))
    for bar, amount in amounts:
        if amount and bar.end > axis.start and bar.start < axis.end:
            for at, change in ((max(bar.start, axis.start), amount), (min(bar.end, axis.end), -amount)):
                column, part = divmod((at - axis.start) * scale, 1)
                changes[bar.user][int(column)] += change * (1 - part)
                changes[bar.user][int(column) + 1] += change * part
    edges = [[0.0] * _COLUMNS]
    for user in sorted(changes):
        edges.append([below + own for below, own in zip(edges[-1], itertools.accumulate(changes[user]), strict=False)])

    def corners(heights: Sequence[float]) -> list[str]:
        found, column = [], 0
        for y, same in itertools.groupby(round(100 - 100 * min(1, height / (capacity or 1))) for height in heights):
            left, column = column, column + len(list(same))
            found += [f"{100 * x / _COLUMNS:.2f},{y}" for x in (left, column)]
        return found

    pairs = zip(sorted(changes), itertools.pairwise(edges), strict=True)
    return [Area(user, " ".join(corners(upper) + corners(lower)[::-1])) for user, (lower, upper) in pairs]
