"""The queued jobs that are free to start, in the lanes that the scheduler takes, and those that are backing off.

A lane holds the jobs of one user with the same priority and request, in order of arrival.
"""

import bisect
import heapq
import math
import time
from collections.abc import Container, Iterable, Iterator, Mapping

from spooler.daemon.scheduling.begin_times import BeginTimes, why_not_yet
from spooler.daemon.scheduling.maintenance import Maintenance
from spooler.daemon.scheduling.scheduler import lane_of
from spooler.daemon.scheduling.waits import Wait
from spooler.daemon.store.jobs import JobStore
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, seconds_of
from spooler.model.target import Key

MAX_BACKOFF = 600.0

_LATE = 60.0
_EXPLAINED = 20
"""How many jobs of each lane get the lane's reason in their status.json. ``spoolctl status`` shows it for all."""
_EXPLAIN_EVERY = 1.0
"""Jobs that move up a longer lane get its reason this often. Otherwise each short job would cost one more write."""

_Lane = tuple[object, ...]


class PendingJobs:
    """Sorts jobs into lanes, and changes none of them.

    A sweep stands here for its untouched tasks. A task that has a status of its own is sorted like a job.
    """

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self.withheld: set[Key] = set()
        """Queued jobs that are kept out of their lanes for a moment."""
        self.begins = BeginTimes()
        self.outside: dict[Key, None] = {}
        """The queued jobs that wait outside the lanes: for other jobs, a time or a path. The oldest comes first."""
        self._lanes: dict[_Lane, list[Key]] = {}
        self._lane_of: dict[Key, _Lane] = {}
        self._waits: dict[_Lane, Wait] = {}
        self._explained_at: dict[_Lane, float] = {}
        self.next_explanation = math.inf
        """When ``set_waits`` has to be called again for the jobs that it has put off."""
        self._joined_late: dict[Key, float] = {}
        self._is_loaded = False
        self._backing_off: dict[Key, float] = {}
        self._backoff_ends: list[tuple[float, Key]] = []

    def add(self, job: Status, now: float) -> bool:
        """Puts a queued job in its lane. False if it has to back off first, or is withheld."""
        is_free = self._has_backed_off(job, now) and job.key not in self.withheld
        if is_free and self._is_loaded and job.key not in self._lane_of and self.queued_at(job) < now - _LATE:
            self._joined_late[job.key] = now
        self._move(job.key, lane_of(job) if is_free else None)
        if is_free:
            self.outside.pop(job.key, None)
        else:
            self.outside[job.key] = None
        return is_free

    def remove(self, key: Key, is_still_queued: bool = False) -> None:
        if is_still_queued:
            self.outside[key] = None
        else:
            self.outside.pop(key, None)
        self._backing_off.pop(key, None)
        self._joined_late.pop(key, None)
        self._move(key, None)

    def note_loaded(self) -> None:
        """Says that the jobs which the last daemon left have been added. They count as waiting since their submit."""
        self._is_loaded = True

    def queued_at(self, job: Status) -> float:
        """Since when a job has been free to start, on the monotonic clock. It does not age while held or dependent."""
        if self._joined_late and (joined := self._joined_late.get(job.key) or self._joined_late.get(Key(job.id))):
            return joined
        since = max(job.submitted or "", job.begin or "", job.retry_at or "")
        return time.monotonic() - (time.time() - seconds_of(since) if since else 0)

    def has(self, key: Key) -> bool:
        return key in self._lane_of

    def take_backed_off(self, now: float) -> list[Key]:
        """The jobs whose back-off has ended since the last call, or whose ``begin`` has come."""
        keys = self.begins.take_due()
        while self._backoff_ends and self._backoff_ends[0][0] <= now:
            keys.append(heapq.heappop(self._backoff_ends)[1])
        return keys

    @property
    def next_backoff_end(self) -> float:
        return min(self._backoff_ends[0][0] if self._backoff_ends else math.inf, self.begins.next_look)

    def has_lanes(self) -> bool:
        return bool(self._lanes)

    def lanes(self, except_of: Container[str] = ()) -> Iterator[Iterable[Status]]:
        return (self._in_line(keys) for lane, keys in self._lanes.items() if lane[0] not in except_of)

    def copy_of_lanes(self) -> list[Iterable[Status]]:
        """Lanes that may be read in later turns of the loop. They lack the jobs that have left them by then."""
        return [self._in_line(self._still_in(lane, list(keys))) for lane, keys in self._lanes.items()]

    def _still_in(self, lane: _Lane, keys: list[Key]) -> Iterator[Key]:
        return (key for key in keys if (job := self._store.live.get(key)) and lane_of(job) == lane)

    def _in_line(self, keys: Iterable[Key]) -> Iterator[Status]:
        for job in map(self._store.live.__getitem__, keys):
            yield from self._store.sweep_tasks(job.id).in_line(job) if job.tasks else (job,)

    def firsts(self) -> Iterator[Status]:
        """The first job of each lane."""
        return (job for keys in self._lanes.values() if (job := self._store.live.get(keys[0])))

    def set_waits(
        self, waits: Mapping[Key, Wait] | Wait, maintenance: Maintenance | None, now: float
    ) -> list[tuple[Status, Wait]]:
        """Stores why each lane waits, given by its first job or as one reason for all.

        Returns the jobs whose status should get that reason.
        """
        before = self._waits
        if isinstance(waits, Wait):
            self._waits = dict.fromkeys(self._lanes, waits)
        else:
            self._waits = {lane: wait for key, wait in waits.items() if (lane := self._lane_for(key))}
        live = self._store.live
        if maintenance:
            for lane, wait in self._waits.items():
                self._waits[lane] = maintenance.explained(live[self._lanes[lane][0]], wait)
        put_off = {
            lane: at
            for lane, at in self._explained_at.items()
            if now < at + _EXPLAIN_EVERY
            and len(self._lanes.get(lane, ())) > _EXPLAINED
            and self._waits.get(lane) == before[lane]
        }
        self._explained_at = {lane: put_off.get(lane, now) for lane in self._waits}
        self.next_explanation = min(put_off.values(), default=math.inf) + _EXPLAIN_EVERY
        due = (lane for lane in self._waits if lane not in put_off)
        return [(live[key], self._waits[lane]) for lane in due for key in self._lanes[lane][:_EXPLAINED]]

    def explained(self, status: Status) -> Status:
        """The status with its present reason, which the ledger does not have for a job far down a lane."""
        if status.state is not State.QUEUED:
            return status
        if (lane := self._lane_for(status.key)) and (wait := self._waits.get(lane)):
            return status._replace(reason_code=wait.code, reason=wait.reason)
        sweep = status.key not in self._store.live and self._store.live.get(Key(status.id))
        if sweep and sweep.reason_code in (ReasonCode.DEPENDENCY, ReasonCode.PATH):
            return status._replace(reason_code=sweep.reason_code, reason=sweep.reason)
        if sweep and (reason := why_not_yet(status)):
            return status._replace(reason_code=ReasonCode.BEGIN, reason=reason)
        return status

    def _lane_for(self, key: Key) -> _Lane | None:
        return self._lane_of.get(key if key in self._store.live else Key(key.id))

    def _move(self, key: Key, lane: _Lane | None) -> None:
        if lane == self._lane_of.get(key):
            return
        if old := self._lane_of.pop(key, None):
            keys = self._lanes[old]
            del keys[bisect.bisect_left(keys, key)]
            if not keys:
                del self._lanes[old]
        if lane:
            keys = self._lanes.setdefault(lane, [])
            self._lane_of[key] = self._lane_of[keys[0]] if keys else lane  # one tuple for all, to save memory
            if not keys or keys[-1] < key:
                keys.append(key)
            else:
                bisect.insort(keys, key)

    def _has_backed_off(self, job: Status, now: float) -> bool:
        if not job.retry_at:
            return True
        if (key := job.key) not in self._backing_off:  # from here on, stepping the clock changes nothing
            self._backing_off[key] = now + min(seconds_of(job.retry_at) - time.time(), MAX_BACKOFF)
            heapq.heappush(self._backoff_ends, (self._backing_off[key], key))
        return self._backing_off[key] <= now
