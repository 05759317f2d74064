"""The queued jobs, sorted into those that wait for other jobs, those that back off, and the scheduler's lanes."""

import bisect
import heapq
import math
import time
from collections.abc import Iterable, Iterator, Mapping

from spooler.daemon.scheduling.scheduler import Wait
from spooler.daemon.store.jobs import JobStore
from spooler.model.states import State
from spooler.model.status import IN_LINE, Request, Status, seconds_of
from spooler.model.target import Key
from spooler.model.units import plural

MAX_BACKOFF = 600.0
DEPENDENCY = "dependency"

_EXPLAINED = 20
"""How far down a lane status.json follows the lane's reason. ``spoolctl status`` follows it all the way."""

_Lane = tuple[str, int, Request, float, tuple[int | str, ...]]


class PendingJobs:
    """A sweep stands here for its untouched tasks. One that has a status of its own is filed like a job."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._changed: dict[Key, None] = {}
        """Not a set: a restart notes a long queue in order, and sorting that costs next to nothing."""
        self._lanes: dict[_Lane, list[Key]] = {}
        self._lane_of: dict[Key, _Lane] = {}
        self._waits: dict[_Lane, Wait] = {}
        self._awaited: dict[Key, dict[Key, bool]] = {}
        """For each job, the jobs that it still waits for, and whether they must complete."""
        self._followers: dict[int, dict[Key, set[Key]]] = {}
        """By the id and then the key of what they follow."""
        self._backing_off: dict[Key, float] = {}
        self._alarms: list[tuple[float, Key]] = []

    def note(self, key: Key) -> None:
        self._changed[key] = None

    def reconsider(self, job: Status) -> None:
        """For when a job that this one follows is to run again."""
        for part in (job, *(self._store.live_tasks(job.id) if job.tasks and not job.state.is_final else ())):
            self._awaited.pop(part.key, None)
            self.note(part.key)

    def sort(self, now: float) -> float:
        """Catch up with the changes. Returns when the next back-off ends."""
        while self._alarms and self._alarms[0][0] <= now:
            self.note(heapq.heappop(self._alarms)[1])
        while self._changed:
            batch, self._changed = sorted(self._changed), {}
            for key in batch:
                self._file(key, now)
        return self._alarms[0][0] if self._alarms else math.inf

    def lanes(self) -> Iterator[Iterable[Status]]:
        return map(self._in_line, self._lanes.values())

    def _in_line(self, keys: Iterable[Key]) -> Iterator[Status]:
        for job in map(self._store.live.__getitem__, keys):
            yield from self._store.sweep_tasks(job.id).in_line(job) if job.tasks else (job,)

    def wants_cards(self) -> bool:
        return any(job.booking.gpus for job in self.firsts())

    def has_lanes(self) -> bool:
        return bool(self._lanes)

    def firsts(self) -> Iterator[Status]:
        return (job for keys in self._lanes.values() if (job := self._store.live.get(keys[0])))

    def explain(self, waits: Mapping[Key, Wait] | Wait) -> None:
        """Each wait is that of a lane's first job, or one is everybody's."""
        if isinstance(waits, Wait):
            self._waits = dict.fromkeys(self._lanes, waits)
        else:
            self._waits = {lane: wait for key, wait in waits.items() if (lane := self._lane_for(key))}
        for lane, wait in self._waits.items():
            for key in self._lanes[lane][:_EXPLAINED]:
                self._give_reason(self._store.live[key], wait.code, wait.reason)

    def explained(self, status: Status) -> Status:
        """With the reason of the moment, which for a job far down a lane is not on the disk."""
        if status.state is not State.QUEUED:
            return status
        if (lane := self._lane_for(status.key)) and (wait := self._waits.get(lane)):
            return status._replace(reason_code=wait.code, reason=wait.reason)
        if status.key not in self._store.live and (sweep := self._store.live.get(Key(status.id))):
            return (
                status._replace(reason_code=sweep.reason_code, reason=sweep.reason)
                if sweep.reason_code == DEPENDENCY
                else status
            )
        return status

    def _lane_for(self, key: Key) -> _Lane | None:
        return self._lane_of.get(key if key in self._store.live else Key(key.id))

    def _is_queued(self, status: Status) -> bool:
        if status.tasks:
            sweep_tasks = self._store.sweep_tasks(status.id)
            return sweep_tasks.rest.state == State.QUEUED and sweep_tasks.left > 0
        return status.state is State.QUEUED

    def _file(self, key: Key, now: float) -> None:
        status = self._store.live.get(key)
        lane = None
        if status and self._is_queued(status):
            if self._is_free_of_others(status) and self._has_backed_off(status, now):
                lane = status.user, status.priority, status.request, status.grace, status.groups
        else:
            self._awaited.pop(key, None)
            self._backing_off.pop(key, None)
        if lane != self._lane_of.get(key):
            self._move(key, lane)
            if status and lane and status.reason_code in (DEPENDENCY, "backoff"):
                self._give_reason(status, "queue", IN_LINE)
        if followed := self._followers.get(key.id):
            is_over = not status or self._store.has_ended_untouched(status)
            for other in () if not is_over else [key] if key.is_task else list(followed):
                for follower in followed.pop(other, ()) if self._has_ended(other) else ():
                    self._strike_off(follower, other)
                    self.note(follower)
            if not followed:
                del self._followers[key.id]

    def _has_ended(self, key: Key) -> bool:
        return not (status := self._store.get(key)) or status.state.is_final

    def _move(self, key: Key, lane: _Lane | None) -> None:
        if old := self._lane_of.pop(key, None):
            keys = self._lanes[old]
            del keys[bisect.bisect_left(keys, key)]
            if not keys:
                del self._lanes[old]
        if lane:
            keys = self._lanes.setdefault(lane, [])
            self._lane_of[key] = self._lane_of[keys[0]] if keys else lane  # one copy for all
            if not keys or keys[-1] < key:
                keys.append(key)
            else:
                bisect.insort(keys, key)

    def _is_free_of_others(self, status: Status) -> bool:
        """A task follows what its sweep does, until it has once started."""
        whole = self._store.live[Key(status.id)] if status.task is not None and status.attempt == 1 else status
        if not whole.after and not whole.after_any:
            return True
        if (key := status.key) not in self._awaited:
            self._awaited[key] = whole.followed
            for other in list(self._awaited[key]):
                if self._has_ended(other):
                    self._strike_off(key, other)
                else:
                    self._followers.setdefault(other.id, {}).setdefault(other, set()).add(key)
        if key not in self._store.live or not self._is_queued(self._store.live[key]):
            return False
        if awaited := self._awaited[key]:
            first, must_complete = next(iter(awaited.items()))
            more = f", and for {plural(len(awaited) - 1, 'other')}" if len(awaited) > 1 else ""
            self._give_reason(
                status, DEPENDENCY, f"waiting for job {first} to {'complete' if must_complete else 'end'}{more}"
            )
        return not awaited

    def _strike_off(self, follower: Key, ended: Key) -> None:
        must_complete = self._awaited.get(follower, {}).pop(ended, False)
        status, other = self._store.live.get(follower), self._store.get(ended)
        if must_complete and status and self._is_queued(status) and other and other.state is not State.COMPLETED:
            reason = f"job {ended}, which had to complete first, ended {other.state}"
            if status.tasks:
                self._store.change_untouched(status.id, State.CANCELLED, DEPENDENCY, reason)
            else:
                self._store.change(status.becomes(State.CANCELLED, DEPENDENCY, reason))

    def _has_backed_off(self, status: Status, now: float) -> bool:
        if not status.retry_at:
            return True
        if (key := status.key) not in self._backing_off:  # from here on, stepping the clock changes nothing
            self._backing_off[key] = now + min(seconds_of(status.retry_at) - time.time(), MAX_BACKOFF)
            heapq.heappush(self._alarms, (self._backing_off[key], key))
        return self._backing_off[key] <= now

    def _give_reason(self, status: Status, code: str, reason: str) -> None:
        if status.state is State.QUEUED and (status.reason_code, status.reason) != (code, reason):
            self._store.change(status.becomes(State.QUEUED, code, reason))
