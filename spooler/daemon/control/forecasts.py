"""Answers a request for forecasts from the daemon's present state. The work is done in turns, and is cut short."""

import math
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import TypeVar

from spooler.daemon.control.services import Services
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.scheduling.bookings import lacks_cards
from spooler.daemon.scheduling.forecast import Forecasting, Later, Run, Unknown
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.turns import in_turns
from spooler.model import api
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, seconds_of, timestamp
from spooler.model.target import Key, parse_target

_Step = TypeVar("_Step")

_FORECAST_CPU_TIME = 0.4
"""For how many seconds the scheduler is run forward. A job that it has not reached by then gets no forecast."""
_PLAN_CPU_TIME, _MOST_PLANNED = 0.1, 500
"""Where a plan is cut short. It needs only one of a forecast's three simulations."""
_MOST_OUTSIDE = 1000
"""How many of the jobs that wait outside the lanes take part."""
_MOST_DEPENDENCIES = 20_000
_HOPELESS = {
    ReasonCode.ACCOUNT: "waits for an admin",
    ReasonCode.TOO_LARGE: "does not fit the spool",
    ReasonCode.PATH: "waits for a path to answer",
}
_NO_START = {
    Unknown.TOO_FAR: "too many jobs are ahead of it",
    Unknown.NO_HISTORY: "nothing to go on; what it waits for has no time limit, and nothing like that has ended yet",
    Unknown.NO_END: "what it waits for has no known end",
}
_NO_END = {
    Unknown.TOO_FAR: "its last task is too far ahead",
    Unknown.NO_END: "what some of its tasks wait for has no known end",
}


async def _for_cpu_time(steps: Iterator[_Step], seconds: float) -> AsyncIterator[_Step]:
    """Yields the steps in turns, until the daemon's loop has used this much CPU time on them or on anything else.

    By the wall clock, a forecast would come and go with the machine's load.
    """
    ends = time.thread_time() + seconds
    async for step in in_turns(steps):
        yield step
        if time.thread_time() > ends:
            return


async def forecasts(daemon: Services, named: Sequence[str]) -> list[api.JobForecast]:
    """The forecast of each of these that is queued or running. Anyone may have it, since it tells only times."""
    store, keys = daemon.context.store, map(parse_target, named[: api.MAX_FORECASTS])
    found = [store.get(key) async for key in in_turns(keys) if isinstance(key, Key)]
    jobs = [store.live.get(job.key, job) for job in found if job and job.state in (State.QUEUED, State.RUNNING)]
    request = _Request(daemon.dispatcher, store, jobs)
    async for _ in _for_cpu_time(request.forecasting.steps(), _FORECAST_CPU_TIME):
        pass
    return [request.answer(job) async for job in in_turns(jobs)]


async def plan(daemon: Services) -> api.Planned:
    """What runs, and what is likely to start next on which cards. The statuses are redacted on their way out."""
    dispatcher, store = daemon.dispatcher, daemon.context.store
    request, runs, reached = _Request(dispatcher, store, []), list[Run](), math.inf
    under_way = [attempt.status for attempt in dispatcher.attempts.values()]
    async for reached in _for_cpu_time(request.forecasting.likely_runs(runs), _PLAN_CPU_TIME):  # noqa: B007
        if len(runs) > len(under_way) + _MOST_PLANNED:
            break
    present = {job.key: job for job in under_way}

    def planned(run: Run) -> api.PlannedRun:
        running, job = run.running, present.pop(run.running.job.key, None)  # a second run follows a pre-emption
        return api.PlannedRun(
            job=job or running.job,
            is_under_way=bool(job),
            start=(job and job.started) or request.stamp(running.started),
            end=request.stamp(run.end) if run.end < math.inf else None,
            is_predicted=run.is_predicted,
            cards=list(running.allocation.gpus),
        )

    windows = filter(None, [dispatcher.maintenance])
    return api.Planned(
        runs=[planned(run) async for run in in_turns(runs)],
        known_until=request.stamp(reached) if reached < math.inf else None,
        maintenance=[(timestamp(start), timestamp(end) if end else None, reason) for start, end, reason in windows],
    )


class _Request:
    """What one request's forecasts are made from, and the words for those that cannot be given."""

    def __init__(self, dispatcher: Dispatcher, store: JobStore, jobs: Sequence[Status]) -> None:
        self._dispatcher, self._store = dispatcher, store
        self._situation = situation = dispatcher.situation()
        self._offset = time.time() - situation.now
        self._is_blocked = bool(dispatcher.blocker())
        codes = ReasonCode.PREEMPTED, ReasonCode.REQUEUED
        self._victims = {key for key, attempt in dispatcher.attempts.items() if attempt.status.reason_code in codes}
        self._awaited: dict[Key, frozenset[Key]] = {}
        """The jobs outside the lanes that take part, each with the jobs that it still waits for."""
        self._is_whole = self._find_awaited(jobs)
        self._stuck_behind = cache(self._find_stuck)
        hopeful = [job for job in jobs if job.state is State.RUNNING or not (self._is_blocked or self._hopeless(job))]
        awaited = map(store.live.get, set().union(*self._awaited.values()))
        self.forecasting = Forecasting(
            hopeful,
            situation,
            () if self._is_blocked else dispatcher.pending.copy_of_lanes(),
            dispatcher.predictor.predict,
            [] if self._is_blocked else list(self._later()),
            [job for job in awaited if job and job.tasks],
            self._victims,
        )

    def _stands_for(self, key: Key) -> Key:
        """The key of an untouched task's sweep, and otherwise the same."""
        return key if key in self._store.live else Key(key.id)

    def _find_awaited(self, jobs: Sequence[Status]) -> bool:
        """Takes these jobs and what they come after, and then others that may go ahead. False if some had no room."""
        outside, room = self._dispatcher.pending.outside, _MOST_DEPENDENCIES
        for first in chain((job.key for job in jobs), islice(outside, _MOST_OUTSIDE + 1)):
            keys = [first]
            while keys:
                if (key := self._stands_for(keys.pop())) in outside and key not in self._awaited:
                    if len(self._awaited) >= _MOST_OUTSIDE or room < 0:
                        return False
                    self._awaited[key] = frozenset(self._dispatcher.dependencies.awaited_by(key))
                    room -= len(self._awaited[key])
                    keys += self._awaited[key]
        return True

    def _later(self) -> Iterator[Later]:
        for key, after in self._awaited.items():
            if (job := self._store.live[key]).reason_code != ReasonCode.PATH:
                at = max(seconds_of(stamp) if stamp else 0 for stamp in (job.begin, job.retry_at))
                parts = self._store.sweep_tasks(job.id).in_line(job) if job.tasks else [job]
                yield Later(parts, at - self._offset, after)

    def _hopeless(self, job: Status) -> str | None:
        return _HOPELESS.get(ReasonCode.parse(self._dispatcher.pending.explained(job).reason_code, ReasonCode.QUEUE))

    def stamp(self, at: float) -> str:
        """The timestamp of a time on the scheduler's clock."""
        return timestamp(at + self._offset)

    def answer(self, job: Status) -> api.JobForecast:
        times = self.forecasting.of(job)
        start, earliest, latest, end = (None if at is None else self.stamp(at) for at in times)
        why = None if start or end else self._why_no_start(job) if job.state is State.QUEUED else self._why_no_end(job)
        return api.JobForecast(job=str(job.key), start=start, earliest=earliest, latest=latest, end=end, why_none=why)

    def _why_no_end(self, job: Status) -> str:
        if job.key in self._victims:
            return "it is giving way, and will be queued again"
        if not self._dispatcher.predictor.predict(job):
            return "nothing like it has ended yet"
        if not job.tasks:
            return "it is held up"
        if job.growing:
            return "it is not known yet how many tasks its calls need"
        if job.tasks.get(State.HELD):
            return "some of its tasks are held"
        return "no job starts at present" if self._is_blocked else _NO_END[self.forecasting.why_unknown(job)]

    def _why_no_start(self, job: Status) -> str:
        if self._is_blocked:
            return "no job starts at present"
        if obstacle := self._obstacle(job):
            return f"it {obstacle}"
        if behind := self._stuck_behind().get(key := self._stands_for(job.key)):
            return f"it comes after {behind}"
        unknown, window = self.forecasting.why_unknown(job), self._situation.window
        was_left_out = key in self._dispatcher.pending.outside and not self._is_whole
        if unknown is Unknown.TOO_FAR or (unknown is Unknown.NO_END and was_left_out):
            return _NO_START[Unknown.TOO_FAR]
        if window and window.end == math.inf:
            return "it may have to wait out maintenance that has no set end"
        if job.backend_group and not self._awaited.get(key):
            return "it waits for its Dask cluster"
        return _NO_START[unknown]

    def _obstacle(self, job: Status) -> str | None:
        """What keeps the job from running, however soon the other jobs end."""
        if job.state is State.HELD:
            return "is held"
        if job.state is not State.QUEUED:
            return "has tasks that are held" if job.tasks and job.tasks.get(State.HELD) else None
        if hopeless := self._hopeless(job):
            return hopeless
        if job.booking.gpus and lacks_cards(job.booking, self._situation.capacity, ()):
            return "needs cards that are out of service, or in use outside the queue"
        return None

    def _find_stuck(self) -> dict[Key, str]:
        """For each job that comes after one with an obstacle, however indirectly, that job and its obstacle."""

        @cache
        def in_words(key: Key) -> str | None:
            job = self._store.live.get(self._stands_for(key))
            obstacle = job and self._obstacle(job)
            return f"job {job.key}, which {obstacle}" if job and obstacle else None

        stuck: dict[Key, str] = {}
        for key in sorted(self._awaited):  # a job can come only after earlier ones
            causes = (in_words(other) or stuck.get(self._stands_for(other)) for other in sorted(self._awaited[key]))
            if cause := next(filter(None, causes), None):
                stuck[key] = cause
        return stuck
