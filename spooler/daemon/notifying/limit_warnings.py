"""Warns the owner of a running job that it has used most of its time limit."""

import math
import time

from spooler.daemon.running.attempt import Attempt
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.wakeup import Wakeup
from spooler.model.notify import Occasion
from spooler.model.status import Status

_SHARE_LEFT = 0.1


class LimitWarnings:
    """Sleeps until the next job with ``notify_on = "limit"`` has a tenth of its time left."""

    def __init__(self, store: JobStore, dispatcher: Dispatcher) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._wake = Wakeup()

    async def run(self) -> None:
        with self._store.commits.listening(self._on_commit):
            while True:
                self._wake.clear()
                pause = min(map(self._warn_or_wait, list(self._dispatcher.attempts.values())), default=math.inf)
                await self._wake.wait(pause)

    def _on_commit(self, job: Status) -> None:
        if job.notify_on and Occasion.LIMIT in job.notify_on:
            self._wake.set()

    def _warn_or_wait(self, attempt: Attempt) -> float:
        """Returns how long it is until the attempt is to be warned. A job that will be requeued expects its limit."""
        job, now = attempt.status, time.monotonic()
        if not (limit := job.booking.time) or job.requeues_left or attempt.running.is_stopping(now):
            return math.inf
        if Occasion.LIMIT not in (job.notify_on or ()):
            return math.inf
        if (pause := attempt.running.ends_by - job.grace - limit * _SHARE_LEFT - now) > 0:
            return pause
        # A job is warned again after its limit was raised, and a sweep only once.
        self._store.owe(Occasion.LIMIT, job, mark=f"{Occasion.LIMIT} {limit}" if job.task is None else Occasion.LIMIT)
        return math.inf
