"""Turns an attempt into its row of the ledger's table ``attempts``, from which use is reported."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from spooler.host.gpus import Card
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, seconds_of

_MOST_CPUS = 8192
"""More CPUs than Linux can have. The CPU time comes from the attempt's record, where its owner can write anything."""
_INTERRUPTIONS = frozenset({ReasonCode.PREEMPTED, ReasonCode.REQUEUED})


class AttemptRow(NamedTuple):
    """What one attempt booked and used on this machine. Times are in milliseconds, and None means unknown."""

    job: int
    task: int | None
    attempt: int
    user: str
    name: bytes
    outcome: str
    """The state that it ended in, or ``preempted``, ``requeued`` or ``running``."""
    started: int
    ended: int
    previous: int | None
    """When the job's previous attempt ended, if it had one."""
    wait: int | None
    cpus: int
    gpus: float
    """How many cards it booked, with a part of a shared card as a fraction."""
    cards: str
    """Their indices, joined by commas."""
    cpu_seconds: float | None
    gpu_use: float | None
    """How many cards it kept busy, on average."""


def milliseconds_of(stamp: str) -> int:
    return round(seconds_of(stamp) * 1000)


def milliseconds_or_none(stamp: object) -> int | None:
    """For a field that a rebuild may have taken from a status.json which its owner had edited."""
    try:
        return milliseconds_of(stamp) if isinstance(stamp, str) else None
    except (ValueError, OverflowError):
        return None


def row_of(job: Status, ready: int | None, gpus: float) -> AttemptRow:
    """The row of the attempt that this status describes. ``ready`` is from when only the scheduler held it back."""
    assert job.started and job.ended
    started, cards, usage = milliseconds_of(job.started), job.allocation.gpus, job.usage_here
    ended = max(started, milliseconds_of(job.ended))
    previous = milliseconds_or_none(job.earlier_attempts[-1].get("ended")) if job.earlier_attempts else None
    is_interrupted = job.state is State.CANCELLED and job.reason_code in _INTERRUPTIONS
    cpu_seconds = _within(usage.cpu_seconds, _MOST_CPUS * ((ended - started) / 1000 + 1))
    busy = _within(usage.gpu_busy, 1) if cards else None
    return AttemptRow(
        job.id,
        job.task,
        job.attempt,
        job.user,
        os.fsencode(job.name),
        str(job.reason_code if is_interrupted else job.state),
        started,
        ended,
        previous and min(started, previous),
        None if ready is None else max(0, started - ready),
        min(job.booking.cpus, _MOST_CPUS),
        min(gpus, _MOST_CPUS),
        _joined(cards),
        cpu_seconds,
        None if busy is None else busy * len(cards),
    )


def following(first: AttemptRow, tasks: Iterable[Status]) -> Iterator[tuple[object, ...]]:
    """The columns that are set in the rows of a lease's further tasks, each of which starts as the one before ends.

    This runs for every short task. The sqlite3 module binds a bytearray several times as fast as bytes or None.
    """
    job, _, _, user, name, outcome, started, ended, _, wait, cpus, gpus, cards, *_ = first
    ready, quick_name = started - (wait or 0), bytearray(name)
    for task in tasks:
        started, ended = ended, max(ended, milliseconds_of(str(task.ended)))
        used = _within(task.usage.cpu_seconds, _MOST_CPUS)
        yield job, task.task, user, quick_name, outcome, started, ended, started - ready, cpus, gpus, cards, used


def _within(value: float | None, most: float) -> float | None:
    return value if value is not None and 0 <= value <= most else None


@lru_cache(maxsize=64)
def _joined(cards: tuple[int, ...]) -> str:
    return ",".join(map(str, cards))


class CardShares:
    """Works out how many cards an attempt booked. Its ``gpu_mem`` is a part of each card's nominal size."""

    def __init__(self, cards: Callable[[], Iterable[Card]]) -> None:
        self.cards = cards
        """Gives the cards that were last seen, until the daemon replaces it with its own inventory."""

    def of(self, job: Status) -> float:
        booked = job.booking
        return self._share(job.allocation.gpus, booked.gpus, booked.gpu_mem) if booked.gpu_mem else booked.gpus

    def in_sql(self, cards: str | None, gpus: int, gpu_mem: int) -> float:
        """The function ``card_share`` of the migrations."""
        return self._share(json.loads(cards or "[]"), gpus, gpu_mem)

    def _share(self, cards: Sequence[int], gpus: int, gpu_mem: int) -> float:
        """A card of unknown size counts whole. A rebuild may not know which cards an attempt had."""
        sizes = {card.index: card.size for card in self.cards()}
        return sum(min(1.0, gpu_mem / (sizes.get(index) or gpu_mem)) for index in cards or list(sizes)[:gpus]) or gpus
