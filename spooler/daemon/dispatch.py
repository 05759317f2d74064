"""Carrying out the scheduler's decisions, and the owner's: starting, adopting and cancelling attempts."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from spooler.daemon.attempt import Attempt, Site
from spooler.daemon.scheduler import Capacity, Start, misfit, schedule
from spooler.daemon.trouble import RETRY_AFTER, Trouble
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.states import State
from spooler.model.status import Request, Status, timestamp

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, site: Site, tasks: asyncio.TaskGroup, capacity: Callable[[], Capacity]) -> None:
        self._site = site
        self._books = site.books
        self._tasks = tasks
        self._capacity = capacity
        self._attempts: dict[int, Attempt] = {}
        self._wake = asyncio.Event()
        self._trouble = Trouble("start jobs")
        self._books.listeners.append(lambda _: self.wake())

    def wake(self) -> None:
        self._wake.set()

    def admit(self, status: Status, options: Options) -> Status:
        request = Request(cpus=1 if options.cpus is None else options.cpus)
        if reason := misfit(request, self._capacity()):
            raise SpoolError(reason)
        return replace(status, request=request)

    def adopt_running(self) -> None:
        for status in self._books.live.values():
            if status.state is State.RUNNING:
                log.info("job %d (%s) was running when the last daemon ended; adopting it", status.id, status.name)
                self._follow(Attempt(self._site, status), booked=None)
        in_use = {attempt.record.path for attempt in self._attempts.values()}
        for path in set(self._site.layout.records.iterdir()) - in_use:
            path.unlink()

    def cancel(self, job_id: int, grace: float | None) -> asyncio.Event | None:
        """Returns what to wait for before the job can be said to be cancelled for good."""
        status = self._books.live.get(job_id)
        if status and status.state is State.RUNNING:
            self._attempts[job_id].stop(grace)
        elif status:
            log.info("job %d (%s) is cancelled", status.id, status.name)
            return self._books.change(status.becomes(State.CANCELLED, "cancelled", "cancelled before it started"))
        return None

    async def run(self) -> None:
        while True:
            self._wake.clear()
            try:
                self._dispatch()
                self._trouble.clear()
            except OSError as error:
                self._trouble.report(error)
                asyncio.get_running_loop().call_later(RETRY_AFTER, self.wake)
            await self._wake.wait()

    def _dispatch(self) -> None:
        live = self._books.live
        self._attempts = {job_id: attempt for job_id, attempt in self._attempts.items() if job_id in live}
        queue = (status for status in live.values() if status.state is State.QUEUED)
        for decision in schedule(queue, (live[job_id] for job_id in self._attempts), self._capacity()):
            job = decision.job
            if isinstance(decision, Start):
                started = job.becomes(
                    State.RUNNING, "running", "running", started=timestamp(), allocation=decision.allocation
                )
                attempt = Attempt(self._site, started)
                attempt.record.create()
                self._follow(attempt, booked=self._books.change(started))
            elif (job.reason_code, job.reason) != (decision.reason_code, decision.reason):
                self._books.change(job.becomes(State.QUEUED, decision.reason_code, decision.reason))

    def _follow(self, attempt: Attempt, booked: asyncio.Event | None) -> None:
        self._attempts[attempt.job_id] = attempt
        self._tasks.create_task(attempt.see_through(booked))
