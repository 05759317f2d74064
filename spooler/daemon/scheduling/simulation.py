"""Runs the scheduler forward on a machine that exists only as a clock. Forecasts and trace replays are made of this."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from spooler.daemon.scheduling.bookings import Capacity, Running
from spooler.daemon.scheduling.fair_share import FairShare
from spooler.daemon.scheduling.outlook import outlook_of
from spooler.daemon.scheduling.scheduler import lane_of, schedule
from spooler.daemon.scheduling.turn import UserState
from spooler.daemon.scheduling.waits import Window
from spooler.model.settings import Settings
from spooler.model.status import Allocation, Status
from spooler.model.target import Key

_NO_MORE: Iterator[Status] = iter(())


@dataclass(frozen=True)
class Situation:
    """All that the scheduler goes by at one moment, except for the queue."""

    capacity: Capacity
    now: float = 0.0
    running: Sequence[Running] = ()
    settings: Settings = field(default_factory=Settings)
    shares: FairShare = field(default_factory=lambda: FairShare({}, 0.0))
    users: Callable[[str], UserState] = lambda _: UserState()
    """The users' caps and bars. Their use is taken from ``shares``."""
    window: Window | None = None
    run_time: Callable[[Status], float | None] = lambda job: None
    queued_at: Callable[[Status], float] | None = None
    """Since when the jobs that wait at this moment have done so."""
    claimed: Mapping[Key, Allocation] = field(default_factory=dict)


class Step(NamedTuple):
    """What happened at one moment of a simulation."""

    now: float
    ended: list[Running]
    preempted: list[Running]
    arrived: list[Status]
    started: list[Running]


class _Lane:
    """A lane that reads no more of a long queue than the scheduler asks for."""

    def __init__(self) -> None:
        self.read: deque[Status] = deque()
        self._unread: list[tuple[Key, Status, Iterator[Status]]] = []
        """A heap with the next job of each series that has been added, and the rest of that series."""

    def __iter__(self) -> Iterator[Status]:
        yield from self.read
        while self._unread:
            _, job, rest = heapq.heappop(self._unread)
            self.read.append(job)
            if following := next(rest, None):
                heapq.heappush(self._unread, (following.key, following, rest))
            yield job

    def __bool__(self) -> bool:
        return bool(self.read or self._unread)

    def add(self, job: Status, rest: Iterator[Status]) -> None:
        while self.read and job.key < self.read[-1].key:
            later = self.read.pop()
            heapq.heappush(self._unread, (later.key, later, _NO_MORE))
        heapq.heappush(self._unread, (job.key, job, rest))


class _Arrival(NamedTuple):
    """A job that joins the queue at a time, and for a sweep's task the tasks that come with it."""

    at: float
    key: Key
    job: Status
    rest: Iterator[Status]


class Simulation:
    """A machine and its queue. ``ends_at`` says when a job will end, which the scheduler is not told.

    A job that is pre-empted stops at once, and later starts from its beginning.
    """

    def __init__(
        self,
        situation: Situation,
        ends_at: Callable[[Running], float],
        lanes: Iterable[Iterable[Status]] = (),
        arrivals: Iterable[tuple[float, Status]] = (),
        on_end: Callable[[Running, float], None] = lambda job, now: None,
    ) -> None:
        """``on_end`` is called with a job and the time of its end, before the pass that follows it."""
        self.now = situation.now
        self.running: dict[Key, Running] = {}
        self.is_over = False
        self._at_first = situation
        self._claimed = situation.claimed
        self._ends_at, self._on_end = ends_at, on_end
        self._shares = FairShare(situation.shares.use, situation.shares.at, situation.shares.served_at)
        self._arrivals = sorted(_Arrival(at, job.key, job, _NO_MORE) for at, job in arrivals)
        """A heap."""
        self._arrived_at: dict[Key, float] = {}
        self._ends: list[tuple[float, Key]] = []
        self._lanes: dict[tuple[object, ...], _Lane] = {}
        for lane in map(iter, lanes):
            if first := next(lane, None):
                self._line_up(first, lane)
        for job in situation.running:
            self._run(job)

    @property
    def lanes(self) -> list[Iterable[Status]]:
        return list(self._lanes.values())

    @property
    def situation(self) -> Situation:
        """The present moment, from which another simulation can begin."""
        present = replace(self._at_first, now=self.now, running=list(self.running.values()), claimed=self._claimed)
        return replace(present, shares=self._shares, queued_at=self._queued_at)

    def submit(self, jobs: Iterable[Status], at: float) -> None:
        """Queues a job at that time, or the tasks of one sweep."""
        if first := next(rest := iter(jobs), None):
            heapq.heappush(self._arrivals, _Arrival(at, first.key, first, rest))

    def steps(self) -> Iterator[Step]:
        """Yields after each pass, until nothing more can happen."""
        first, due = self._at_first, self.now
        while due < math.inf:
            self.now = max(self.now, due)
            self._shares.advance(self.now, self.running.values(), first.capacity, first.settings.shares_half_life)
            step = Step(self.now, self._end_jobs(), [], self._let_jobs_arrive(), [])
            due = self._schedule(step) if self._lanes else math.inf
            yield step
            next_end = self._ends[0][0] if self._ends else math.inf
            if next_end == math.inf and not self._arrivals:
                due = math.inf  # or jobs that never end would outlive one prediction after another
            window_end = first.window.end if first.window and first.window.end > self.now else math.inf
            due = min(due, next_end, self._arrivals[0][0] if self._arrivals else math.inf, window_end)
        self.is_over = True

    def _end_jobs(self) -> list[Running]:
        ended = []
        while self._ends and self._ends[0][0] <= self.now:
            ended.append(job := self.running.pop(heapq.heappop(self._ends)[1]))
            self._shares.note_end(job.job, self.now)
            self._on_end(job, self.now)
        return ended

    def _let_jobs_arrive(self) -> list[Status]:
        arrived = []
        while self._arrivals and self._arrivals[0][0] <= self.now:
            _, key, job, rest = heapq.heappop(self._arrivals)
            arrived.append(job)
            self._arrived_at[key if job.started else Key(job.id)] = self.now  # new tasks arrive with their sweep
            self._line_up(job, rest)
        return arrived

    def _line_up(self, job: Status, rest: Iterator[Status]) -> None:
        if (name := lane_of(job)) not in self._lanes:
            self._lanes[name] = _Lane()
        self._lanes[name].add(job, rest)

    def _queued_at(self, job: Status) -> float:
        if (arrived_at := self._arrived_at.get(job.key, self._arrived_at.get(Key(job.id)))) is not None:
            return arrived_at
        return self._at_first.queued_at(job) if self._at_first.queued_at else self._at_first.now

    def _state_of(self, user: str) -> UserState:
        return self._shares.added_to(self._at_first.users(user), user)

    def _schedule(self, step: Step) -> float:
        """Carries out passes until no job has to give way, and returns when the next is due."""
        first, now = self._at_first, self.now
        outlook = outlook_of(first.settings, first.capacity, first.run_time, self._queued_at)
        while True:
            running = list(self.running.values())
            decisions = schedule(
                self.lanes, running, first.capacity, now, self._state_of, first.window, outlook, self._claimed
            )
            self._claimed = decisions.claimed
            for job, allocation in decisions.starts:
                lane = self._lanes[name := lane_of(job)]
                lane.read.remove(job)
                if not lane:
                    del self._lanes[name]
                step.started.append(Running.of(job, allocation, now, first.run_time(job)))
                self._run(step.started[-1])
            if not (victims := [key for claim in decisions.claims for key in claim.victims]):
                return decisions.valid_until
            for key in victims:
                step.preempted.append(self.running.pop(key))
                self._arrived_at[key] = now
                self._line_up(step.preempted[-1].job, _NO_MORE)
            self._ends = sorted(end for end in self._ends if end[1] not in victims)

    def _run(self, job: Running) -> None:
        self.running[job.job.key] = job
        heapq.heappush(self._ends, (self._ends_at(job), job.job.key))
