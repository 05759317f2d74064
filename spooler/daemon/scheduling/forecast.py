"""Forecasts when jobs will start and end, by running the scheduler forward. It is pure, like the scheduler.

There are three simulations: with short, likely and long run times. A job with neither a prediction nor a limit never
ends in the last two, so whatever has to wait for it gets no forecast.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from spooler.daemon.scheduling.bookings import Running
from spooler.daemon.scheduling.predictor import Prediction
from spooler.daemon.scheduling.simulation import Simulation, Situation, Step
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.sweep import MAX_TASKS
from spooler.model.target import Key

MOST_PASSES = 2000
"""How far each simulation looks ahead."""
_MARGIN = 1.5
"""How much shorter or longer than its like jobs a job may run, and how much longer later arrivals may make a wait."""
_FURTHEST = 1000 * 365 * 86400.0
"""Limits of many years could add up to more than a date can hold."""

Predict = Callable[[Status], Prediction | None]


class Times(NamedTuple):
    """A job's forecast on the scheduler's clock. None means that it is not known, or that the job has started."""

    start: float | None = None
    earliest: float | None = None
    latest: float | None = None
    end: float | None = None


class Run(NamedTuple):
    """An attempt in the likely course of events. Its ``end`` is infinite if nothing bounds it."""

    running: Running
    end: float
    is_predicted: bool


class Unknown(Enum):
    """Why a job has no forecast."""

    TOO_FAR = auto()
    """The simulations were cut short before they reached it."""
    NO_HISTORY = auto()
    """It depends on a job that has neither a limit nor a prediction."""
    NO_END = auto()
    """It would not be reached however short the jobs were."""


class Later(NamedTuple):
    """A job, or a sweep's tasks, that will join the queue at a time, and once other jobs have ended."""

    jobs: Iterable[Status]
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
        self, simulation: Simulation, later: Iterable[Later], sweeps: Iterable[Status], victims: Iterable[Key]
    ) -> None:
        self.starts: dict[Key, float] = {}
        """A sweep is here too, with the start of its first task."""
        self.ends: dict[Key, float] = {}
        self.has_run_out = False
        """Whether nothing more can happen in it."""
        self._simulation = simulation
        self._victims = set(victims)
        self._tasks_left = Counter({sweep.id: _live_tasks(sweep) for sweep in sweeps})
        self._dependents: defaultdict[Key, list[tuple[Later, set[Key]]]] = defaultdict(list)
        """For each job, those that come after it, each with the jobs that it still waits for."""
        for one in later:
            dependent = one, set(one.after)
            for key in one.after:
                self._dependents[key].append(dependent)
            if not one.after:
                simulation.submit(one.jobs, one.at)

    def steps(self, starting: Collection[Key], ending: Collection[Key]) -> Iterator[None]:
        to_start, to_end = set(starting), set(ending)
        if not to_start and not to_end:
            return
        for step in self.passes():
            to_start.difference_update(key for job in step.started for key in (job.job.key, Key(job.job.id)))
            to_end.difference_update([key for key in to_end if key in self.ends])
            if not to_start and not to_end:
                return
            yield

    def passes(self) -> Iterator[Step]:
        for step in itertools.islice(self._simulation.steps(), MOST_PASSES):
            for job in (job.job for job in step.started):
                for key in (job.key, Key(job.id)):
                    self.starts.setdefault(key, step.now)
            self._victims.difference_update(job.job.key for job in step.started)
            for job in (job.job for job in step.ended):
                if job.key in self._victims:
                    self._simulation.submit([job], step.now)
                else:
                    self._note_end(job.key, step.now)
            yield step
        self.has_run_out = self._simulation.is_over

    def _note_end(self, key: Key, now: float) -> None:
        self.ends[key] = now
        for one, awaited in self._dependents.pop(key, ()):
            awaited.remove(key)
            if not awaited:
                self._simulation.submit(one.jobs, max(now, one.at))
        if key.is_task and key.id in self._tasks_left:
            self._tasks_left[key.id] -= 1
            if not self._tasks_left[key.id]:
                self._note_end(Key(key.id), now)


def _likeness(job: Status) -> Hashable:
    return job.user, job.name, job.request


def _live_tasks(sweep: Status) -> int:
    if sweep.growing:  # so it gets no end
        return MAX_TASKS
    return sum(count for state, count in (sweep.tasks or {}).items() if not State(state).is_final)


class Forecasting:
    """The forecasts for some queued or running jobs. Go through ``steps``, as far as there is time, before ``of``.

    ``sweeps`` are the live sweeps that something in ``later`` comes after. ``victims`` are the running jobs that
    have been pre-empted, and so will be queued again.
    """

    def __init__(
        self,
        jobs: Sequence[Status],
        situation: Situation,
        lanes: Iterable[Iterable[Status]],
        predict: Predict,
        later: Sequence[Later] = (),
        sweeps: Sequence[Status] = (),
        victims: Collection[Key] = (),
    ) -> None:
        self._jobs, self._now, self._from_history = jobs, situation.now, predict
        self._running_for: dict[Hashable, float] = {}
        for job in sorted(situation.running, key=lambda job: -job.started):
            self._running_for[_likeness(job.job)] = situation.now - job.started
        self._running = {job.job.key: job for job in situation.running}
        self._situation, self._lanes, self._later, self._victims = situation, lanes, later, victims
        self._sweeps = [*sweeps, *(job for job in jobs if job.tasks)]
        self._trials: list[_Trial] = []

    def _predict(self, job: Status) -> Prediction | None:
        """Short runs end first, so the history alone is too hopeful while a like job has outlived it."""
        prediction = self._from_history(job)
        if prediction and job.key not in self._running:
            likely = min(_likely(prediction, self._running_for.get(_likeness(job), 0)), job.request.time or math.inf)
            return prediction._replace(likely=likely)
        return prediction

    def _ends_at(self, length: Callable[[Prediction | None, float], float]) -> Callable[[Running], float]:
        def ends_at(job: Running) -> float:
            if job.booked or self._now > job.gone_by:  # it waits for room on the disk, or cannot be killed
                return math.inf
            if length is _short and job.is_stopping(self._now):
                return self._now
            end = job.started + length(self._predict(job.job), self._now - job.started)
            limit = job.ends_by if length is _long else job.ends_by - job.job.grace
            return max(self._now, job.started, min(end, limit, job.stops_by))

        return ends_at

    def steps(self) -> Iterator[None]:
        """Does the work, and yields after each scheduling pass."""
        starting = [job.key for job in self._jobs if job.state is State.QUEUED]
        ending = [job.key for job in self._jobs if job.tasks and _live_tasks(job) < MOST_PASSES and self._predict(job)]
        if not starting and not ending:
            return
        lanes = [itertools.tee(lane, 3) for lane in self._lanes]
        later = [(one, itertools.tee(one.jobs, 3)) for one in self._later]
        under_way = []
        for number, length in enumerate((_likely, _short, _long)):
            simulation = Simulation(self._situation, self._ends_at(length), (copies[number] for copies in lanes))
            its_later = (one._replace(jobs=copies[number]) for one, copies in later)
            self._trials.append(trial := _Trial(simulation, its_later, self._sweeps, self._victims))
            under_way.append(trial.steps(starting, ending if length is _likely else ()))
            yield
        while under_way:
            for steps in list(under_way):
                if next(steps, steps) is steps:
                    under_way.remove(steps)
                yield

    def likely_runs(self, runs: list[Run]) -> Iterator[float]:
        """In place of ``steps``: adds the running attempts to ``runs``, and then each likely start.

        After each scheduling pass it yields how far it has come, and at last infinity if nothing more can happen.
        """
        ends_at, latest = self._ends_at(_likely), dict[Key, int]()

        def add(started: Iterable[Running]) -> None:
            for job in started:
                latest[job.job.key], end = len(runs), ends_at(job)
                runs.append(Run(job, end if end < self._now + _FURTHEST else math.inf, bool(self._predict(job.job))))

        add(self._situation.running)
        simulation = Simulation(self._situation, ends_at, self._lanes)
        for step in _Trial(simulation, self._later, self._sweeps, self._victims).passes():
            if step.now > self._now + _FURTHEST:
                return
            for index in (latest[job.job.key] for job in step.preempted if job.job.key in latest):
                runs[index] = runs[index]._replace(end=step.now, is_predicted=True)
            add(job for job in step.started if simulation.running.get(job.job.key) is job)
            yield step.now
        if simulation.is_over:
            yield math.inf

    def of(self, job: Status) -> Times:
        times = self._of_queued(job) if job.state is State.QUEUED else Times(end=self._likely_end(job))
        return Times() if any(at and at > self._now + _FURTHEST for at in times) else times

    def _likely_end(self, job: Status) -> float | None:
        """That of a job that is running, or of a sweep."""
        if not self._predict(job) or job.key in self._victims:
            return None
        if job.tasks:
            return self._trials[0].ends.get(job.key) if self._trials else None
        return self._ends_at(_likely)(running) if (running := self._running.get(job.key)) else None

    def _of_queued(self, job: Status) -> Times:
        starts = [trial.starts[job.key] for trial in self._trials if job.key in trial.starts]
        if len(starts) < 3:
            return Times()
        end = self._likely_end(job)
        if not job.tasks and (prediction := self._predict(job)):
            end = starts[0] + prediction.likely
        # Jobs that are yet to be submitted may go ahead, for as long as the job waits for others.
        earliest, latest = min(starts), max(starts)
        return Times(starts[0], earliest, latest + (latest - earliest) * (_MARGIN - 1), end)

    def why_unknown(self, job: Status) -> Unknown:
        """Why a queued job has no start, or a running sweep that has a prediction no end."""
        if job.state is not State.QUEUED:
            is_stuck = self._trials and self._trials[0].has_run_out and _live_tasks(job) < MOST_PASSES
            return Unknown.NO_END if is_stuck else Unknown.TOO_FAR
        never = [trial.has_run_out and job.key not in trial.starts for trial in self._trials]
        if not any(never):
            return Unknown.TOO_FAR
        return Unknown.NO_END if never[1] else Unknown.NO_HISTORY
