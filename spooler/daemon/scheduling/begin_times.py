"""Keeps queued jobs out of their lanes until the time in their ``begin`` option."""

import heapq
import math
import time
from functools import lru_cache

from spooler.model.events import Change, Event
from spooler.model.moment import format_moment
from spooler.model.states import ReasonCode
from spooler.model.status import Status, seconds_of
from spooler.model.target import Key

LOOK_AT_CLOCK_EVERY = 60.0
"""The daemon sleeps by the monotonic clock, which follows neither a step of the wall clock nor a suspend."""
_DUE_AT_ONCE = 50


class BeginTimes:
    """The jobs whose time has not come, by the wall clock. It proposes changes, which the dispatcher applies."""

    def __init__(self) -> None:
        self._waiting: dict[Key, tuple[float, int, Key]] = {}
        self._heap: list[tuple[float, int, Key]] = []
        """The values of ``_waiting``, and stale ones. Jobs with the same time come out by priority, then by id."""

    def obstacle(self, job: Status) -> Change | None:
        """None if this queued job may start by now. Otherwise the change that explains its wait."""
        if not job.begin or not (reason := why_not_yet(job)):
            return None
        entry = seconds_of(job.begin), -job.priority, job.key
        if self._waiting.get(job.key) != entry:
            self._waiting[job.key] = entry
            heapq.heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self._waiting):
                self._heap = sorted(self._waiting.values())
        return Change(Event.EXPLAIN, ReasonCode.BEGIN, reason)

    def forget(self, key: Key) -> None:
        self._waiting.pop(key, None)

    def take_due(self) -> list[Key]:
        """Some of the jobs whose time has come. Thousands may have the same time, so they are taken in turns."""
        keys: list[Key] = []
        while self._heap and self._heap[0][0] <= time.time() and len(keys) < _DUE_AT_ONCE:
            entry = heapq.heappop(self._heap)
            if self._waiting.get(key := entry[2]) == entry:
                del self._waiting[key]
                keys.append(key)
        return keys

    @property
    def next_look(self) -> float:
        """When to call ``take_due`` again, on the monotonic clock."""
        if not self._waiting:
            return math.inf
        return time.monotonic() + min(self._heap[0][0] - time.time(), LOOK_AT_CLOCK_EVERY)


def why_not_yet(job: Status) -> str | None:
    """The reason of a job whose time has not come, and otherwise None."""
    return _reason(job.begin) if job.begin and seconds_of(job.begin) > time.time() else None


@lru_cache(maxsize=64)
def _reason(begin: str) -> str:
    return f"waiting for its begin time, {format_moment(seconds_of(begin))}"
