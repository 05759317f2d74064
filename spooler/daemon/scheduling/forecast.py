"""Forecasts when jobs will start and end, by running the scheduler forward. It is pure, like the scheduler.

There are three simulations: with short, likely and long run times. A job with neither a prediction nor a limit never
ends in the last two, so whatever has to wait for it gets no forecast.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from spooler.daemon.scheduling.bookings import Running
from spooler.daemon.scheduling.predictor import Prediction
from spooler.daemon.scheduling.simulation import Simulation, Situation
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.target import Key

MOST_PASSES = 2000
"""How far each simulation looks ahead."""
_MARGIN = 1.5
"""How much shorter or longer than its like jobs a job may run, and how much longer later arrivals may make a wait."""

Predict = Callable[[Status], Prediction | None]


class Times(NamedTuple):
    """A job's forecast on the scheduler's clock. None means that it is not known, or that the job has started."""

    start: float | None = None
    earliest: float | None = None
    latest: float | None = None
    end: float | None = None


class Later(NamedTuple):
    """A job, or a sweep's tasks, that will join the queue at a time, and once other jobs have ended."""

    jobs: Sequence[Status]
    at: float
    after: frozenset[Key] = frozenset()


def _short(prediction: Prediction | None, elapsed: float) -> float:
    return prediction.shortest / _MARGIN if prediction else 0.0


def _likely(prediction: Prediction | None, elapsed: float) -> float:
    if not prediction:
        return math.inf
    return prediction.likely if prediction.likely > elapsed else 2 * elapsed


def _long(prediction: Prediction | None, elapsed: float) -> float:
    return max(prediction.longest, _likely(prediction, elapsed)) * _MARGIN if prediction else math.inf


class _Trial:
    """One of the three simulations, which runs until it has seen what is asked of it."""

    def __init__(
        self,
        situation: Situation,
        lanes: Iterable[Iterable[Status]],
        later: Sequence[Later],
        ends_at: Callable[[Running], float],
        sweeps: Iterable[Status],
    ) -> None:
        self.starts: dict[Key, float] = {}
        """A sweep is here too, with the start of its first task."""
        self.ends: dict[Key, float] = {}
        self.has_run_out = False
        """Whether nothing more can happen in it."""
        arrivals = [(one.at, job) for one in later if not one.after for job in one.jobs]
        self._simulation = Simulation(situation, ends_at, lanes, arrivals)
        self._dependent = [one for one in later if one.after]
        self._tasks_left = Counter({sweep.id: _live_tasks(sweep) for sweep in sweeps})

    def steps(self, starting: Collection[Key], ending: Collection[Key]) -> Iterator[None]:
        to_start, to_end = set(starting), set(ending)
        if not to_start and not to_end:
            return
        for step in itertools.islice(self._simulation.steps(), MOST_PASSES):
            for job in (job.job for job in step.started):
                for key in (job.key, Key(job.id)):
                    self.starts.setdefault(key, step.now)
                    to_start.discard(key)
            for job in (job.job for job in step.ended):
                self._note_end(job, step.now)
            to_end.difference_update([key for key in to_end if key in self.ends])
            if not to_start and not to_end:
                return
            yield
        self.has_run_out = self._simulation.is_over

    def _note_end(self, job: Status, now: float) -> None:
        self.ends[job.key] = now
        if job.task is not None and job.id in self._tasks_left:
            self._tasks_left[job.id] -= 1
            if not self._tasks_left[job.id]:
                self.ends[Key(job.id)] = now
        for one in [one for one in self._dependent if one.after <= self.ends.keys()]:
            self._dependent.remove(one)
            for dependent in one.jobs:
                self._simulation.submit(dependent, max(now, one.at))


def _likeness(job: Status) -> Hashable:
    return job.user, job.name, job.request


def _live_tasks(sweep: Status) -> int:
    return sum(count for state, count in (sweep.tasks or {}).items() if not State(state).is_final)


class Forecasting:
    """The forecasts for some queued or running jobs. Go through ``steps``, as far as there is time, before ``of``.

    ``sweeps`` are the live sweeps that something in ``later`` comes after.
    """

    def __init__(
        self,
        jobs: Sequence[Status],
        situation: Situation,
        lanes: Iterable[Iterable[Status]],
        predict: Predict,
        later: Sequence[Later] = (),
        sweeps: Sequence[Status] = (),
    ) -> None:
        self._jobs, self._now, self._from_history = jobs, situation.now, predict
        self._running_for: dict[Hashable, float] = {}
        for job in sorted(situation.running, key=lambda job: -job.started):
            self._running_for[_likeness(job.job)] = situation.now - job.started
        self._running = {job.job.key: job for job in situation.running}
        copies = [itertools.tee(lane, 3) for lane in lanes]
        sweeps = [*sweeps, *(job for job in jobs if job.tasks)]
        self._trials = [
            _Trial(situation, [lane[number] for lane in copies], later, self._ends_at(length), sweeps)
            for number, length in enumerate((_likely, _short, _long))
        ]

    def _predict(self, job: Status) -> Prediction | None:
        """Short runs end first, so the history alone is too hopeful while a like job has outlived it."""
        prediction = self._from_history(job)
        if prediction and job.key not in self._running:
            likely = min(_likely(prediction, self._running_for.get(_likeness(job), 0)), job.booking.time or math.inf)
            return prediction._replace(likely=likely)
        return prediction

    def _ends_at(self, length: Callable[[Prediction | None, float], float]) -> Callable[[Running], float]:
        def ends_at(job: Running) -> float:
            end = job.started + length(self._predict(job.job), self._now - job.started)
            limit = job.ends_by if length is _long else job.ends_by - job.job.grace
            return max(self._now, job.started, min(end, limit, job.stops_by))

        return ends_at

    def steps(self) -> Iterator[None]:
        """Does the work, and yields after each scheduling pass."""
        starting = [job.key for job in self._jobs if job.state is State.QUEUED]
        ending = [job.key for job in self._jobs if job.tasks and _live_tasks(job) < MOST_PASSES and self._predict(job)]
        likely, *others = self._trials
        for _ in itertools.zip_longest(likely.steps(starting, ending), *(one.steps(starting, ()) for one in others)):
            yield

    @property
    def has_run_out(self) -> bool:
        """Whether a job with no forecast waits for something that has no known end, rather than being too far ahead."""
        return any(trial.has_run_out for trial in self._trials)

    def of(self, job: Status) -> Times:
        likely, prediction = self._trials[0], self._predict(job)
        end = likely.ends.get(job.key) if job.tasks and prediction else None
        if job.state is not State.QUEUED:
            if prediction and (running := self._running.get(job.key)):
                end = self._ends_at(_likely)(running)
            return Times(end=end)
        starts = [trial.starts[job.key] for trial in self._trials if job.key in trial.starts]
        if len(starts) < len(self._trials):
            return Times()
        if prediction and not job.tasks:
            end = starts[0] + prediction.likely
        # Jobs that are yet to be submitted may go ahead, for as long as the job waits for others.
        earliest, latest = min(starts), max(starts)
        return Times(starts[0], earliest, latest + (latest - earliest) * (_MARGIN - 1), end)
