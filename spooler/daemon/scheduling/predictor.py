"""Predicts how long a job will run from its owner's like jobs. It does no I/O and reads no clock.

The prediction is the mean of the last two (Tsafrir, Etsion and Feitelson, 2007). No job is stopped by it.
"""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from spooler.model.status import Status

_SHORTEST = 1.0
_RUNS_KEPT = 8
_KINDS_KEPT = 500
"""How many kinds of job are remembered for each user, so that one user's many names push out nobody else's."""
_NUMBER = re.compile(r"\d+")


class Prediction(NamedTuple):
    """How long a job is likely to run, and the shortest and the longest that its like jobs have lately run."""

    likely: float
    shortest: float
    longest: float


def _kinds(job: Status) -> tuple[Hashable, ...]:
    """The kinds that a job is of, narrowest first. Only hashes are kept, since a command may be long."""
    kinds = (
        hash((job.name, job.command, job.request)),
        hash((job.name, job.request)),
        hash((_NUMBER.sub("#", job.name),)),
    )
    return (("sweep", job.id), *kinds) if job.tasks or job.task is not None else kinds


class Predictor:
    """Remembers the latest run times of each kind of job, for each user."""

    def __init__(self) -> None:
        self._runs: defaultdict[str, OrderedDict[Hashable, tuple[float, ...]]] = defaultdict(OrderedDict)

    def learn(self, job: Status, seconds: float) -> None:
        runs = self._runs[job.user]
        for kind in _kinds(job):
            runs[kind] = (*runs.pop(kind, ())[1 - _RUNS_KEPT :], max(seconds, _SHORTEST))
        while len(runs) > _KINDS_KEPT:
            runs.popitem(last=False)

    def predict(self, job: Status) -> Prediction | None:
        """None if nothing like it has ended. No figure is above the job's limit."""
        known = self._runs.get(job.user)
        if not known or not (runs := next(filter(None, map(known.get, _kinds(job))), None)):
            return None
        likely = sum(runs[-2:]) / len(runs[-2:])
        return Prediction(*(min(figure, job.request.time or figure) for figure in (likely, min(runs), max(runs))))

    def run_time(self, job: Status) -> float | None:
        return prediction.likely if (prediction := self.predict(job)) else None
