"""Runs jobs whose true run times are known through the product's scheduler, fair share and predictor."""

from collections.abc import Iterable
from dataclasses import dataclass

from spooler.daemon.scheduling.bookings import Capacity
from spooler.daemon.scheduling.predictor import Predictor
from spooler.daemon.scheduling.simulation import Simulation, Situation
from spooler.daemon.scheduling.turn import UserState
from spooler.model.settings import Settings
from spooler.model.states import State
from spooler.model.status import Request, Status


@dataclass(frozen=True)
class Arrival:
    """A job, when it is submitted, and how long it will run."""

    at: float
    job: Status
    runs_for: float


def queued(job_id: int, request: Request, priority: int = 0, grace: float = 0.0) -> Status:
    return Status(job_id, "job", "user", State.QUEUED, "", "", request=request, priority=priority, grace=grace)


class Replay:
    """A simulation in which the predictor learns of each job only when it has ended."""

    def __init__(self, arrivals: Iterable[Arrival], capacity: Capacity, settings: Settings | None = None) -> None:
        self.arrivals = {arrival.job.id: arrival for arrival in arrivals}
        self.predictor = Predictor()
        settings = settings or Settings()
        self.simulation = Simulation(
            Situation(
                capacity,
                settings=settings,
                users=lambda user: UserState(caps=settings.limits_of(user)),
                run_time=self.predictor.run_time,
            ),
            lambda job: job.started + self.arrivals[job.job.id].runs_for,
            arrivals=[(arrival.at, arrival.job) for arrival in self.arrivals.values()],
            on_end=lambda job, now: self.predictor.learn(job.job, now - job.started),
        )

    def starts(self) -> dict[int, float]:
        """Runs it to its end, and returns when each job last started."""
        return {job.job.id: step.now for step in self.simulation.steps() for job in step.started}
