"""The queued jobs, sorted into those that wait for other jobs, those that back off, and the scheduler's lanes."""

import bisect
import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from spooler.daemon.books import Books
from spooler.daemon.scheduler import Wait
from spooler.model.states import State
from spooler.model.status import IN_LINE, Request, Status, seconds_of
from spooler.model.units import plural

MAX_BACKOFF = 600.0
DEPENDENCY = "dependency"

_EXPLAINED = 20
"""How far down a lane status.json follows the lane's reason. ``spoolctl status`` follows it all the way."""

_Lane = tuple[str, int, Request, float]


class Backlog:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._changed: set[int] = set()
        self._lanes: dict[_Lane, list[int]] = {}
        self._lane_of: dict[int, _Lane] = {}
        self._waits: dict[_Lane, Wait] = {}
        self._awaited: dict[int, dict[int, bool]] = {}
        """For each job, the jobs that it still waits for, and whether they must complete."""
        self._followers: dict[int, set[int]] = {}
        self._backing_off: dict[int, float] = {}
        self._alarms: list[tuple[float, int]] = []

    def note(self, job_id: int) -> None:
        self._changed.add(job_id)

    def reconsider(self, job_id: int) -> None:
        """For when a job that this one follows is to run again."""
        self._awaited.pop(job_id, None)
        self.note(job_id)

    def sort(self, now: float) -> float:
        """Catch up with the changes. Returns when the next back-off ends."""
        while self._alarms and self._alarms[0][0] <= now:
            self.note(heapq.heappop(self._alarms)[1])
        while self._changed:
            batch, self._changed = sorted(self._changed), set()
            for job_id in batch:
                self._file(job_id, now)
        return self._alarms[0][0] if self._alarms else math.inf

    def lanes(self) -> Iterator[Iterable[Status]]:
        return (map(self._books.live.__getitem__, ids) for ids in self._lanes.values())

    def wants_cards(self) -> bool:
        return any(request.gpus for _, _, request, _ in self._lanes)

    def explain(self, wait_of_first: Callable[[int], Wait | None]) -> None:
        self._waits = {lane: wait for lane, ids in self._lanes.items() if (wait := wait_of_first(ids[0]))}
        for lane, wait in self._waits.items():
            for job_id in self._lanes[lane][:_EXPLAINED]:
                self._give_reason(self._books.live[job_id], wait.code, wait.reason)

    def explained(self, status: Status) -> Status:
        """With the reason of the moment, which for a job far down a lane is not on the disk."""
        lane = self._lane_of.get(status.id) if status.state is State.QUEUED else None
        wait = self._waits.get(lane) if lane else None
        return replace(status, reason_code=wait.code, reason=wait.reason) if wait else status

    def _file(self, job_id: int, now: float) -> None:
        status = self._books.live.get(job_id)
        lane = None
        if status and status.state is State.QUEUED:
            if self._is_free_of_others(status) and self._has_backed_off(status, now):
                lane = status.user, status.priority, status.request, status.grace
        else:
            self._awaited.pop(job_id, None)
            self._backing_off.pop(job_id, None)
        if lane != self._lane_of.get(job_id):
            self._move(job_id, lane)
            if status and lane:
                self._give_reason(status, "queue", IN_LINE)
        if not status:
            for follower in self._followers.pop(job_id, ()):
                self._strike_off(follower, job_id)
                self.note(follower)

    def _move(self, job_id: int, lane: _Lane | None) -> None:
        if old := self._lane_of.pop(job_id, None):
            ids = self._lanes[old]
            del ids[bisect.bisect_left(ids, job_id)]
            if not ids:
                del self._lanes[old]
        if lane:
            self._lane_of[job_id] = lane
            bisect.insort(self._lanes.setdefault(lane, []), job_id)

    def _is_free_of_others(self, status: Status) -> bool:
        if not status.after and not status.after_any:
            return True
        if status.id not in self._awaited:
            self._awaited[status.id] = dict.fromkeys(status.after_any, False) | dict.fromkeys(status.after, True)
            for other in list(self._awaited[status.id]):
                if other in self._books.live:
                    self._followers.setdefault(other, set()).add(status.id)
                else:
                    self._strike_off(status.id, other)
        if status.id not in self._books.live:
            return False
        if awaited := self._awaited[status.id]:
            first, must_complete = next(iter(awaited.items()))
            more = f", and for {plural(len(awaited) - 1, 'other')}" if len(awaited) > 1 else ""
            self._give_reason(
                status, DEPENDENCY, f"waiting for job {first} to {'complete' if must_complete else 'end'}{more}"
            )
        return not awaited

    def _strike_off(self, follower: int, ended: int) -> None:
        must_complete = self._awaited.get(follower, {}).pop(ended, False)
        status, other = self._books.live.get(follower), self._books.get(ended)
        if must_complete and status and status.state is State.QUEUED and other and other.state is not State.COMPLETED:
            reason = f"job {ended}, which had to complete first, ended {other.state}"
            self._books.change(status.becomes(State.CANCELLED, DEPENDENCY, reason))

    def _has_backed_off(self, status: Status, now: float) -> bool:
        if not status.retry_at:
            return True
        if status.id not in self._backing_off:  # from here on, stepping the clock changes nothing
            self._backing_off[status.id] = now + min(seconds_of(status.retry_at) - time.time(), MAX_BACKOFF)
            heapq.heappush(self._alarms, (self._backing_off[status.id], status.id))
        return self._backing_off[status.id] <= now

    def _give_reason(self, status: Status, code: str, reason: str) -> None:
        if (status.reason_code, status.reason) != (code, reason):
            self._books.change(status.becomes(State.QUEUED, code, reason))
