"""The answers to clients' requests. They come from the ledger, so a client never hears of what a crash could undo."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from spooler.daemon.backlog import Backlog
from spooler.daemon.books import Books
from spooler.daemon.pickup import Pickup
from spooler.model.errors import SpoolError, quote
from spooler.model.states import FAILURES
from spooler.model.status import Status
from spooler.model.target import RECENT, no_such_job, parse_target

_COMMIT_PATIENCE = 10.0


class Desk:
    def __init__(self, user: str, books: Books, pickup: Pickup, backlog: Backlog) -> None:
        self._user = user
        self._books = books
        self._ledger = books.ledger
        self._pickup = pickup
        self._backlog = backlog

    def find(self, job: str) -> Status:
        target = parse_target(job)
        status = (isinstance(target, str) and self._pickup.waiting(target)) or self._ledger.find(self._user, target)
        if not status:
            raise no_such_job(job)
        return self._backlog.explained(status)

    def to_act_on(self, jobs: Iterable[str]) -> list[Status]:
        """As they are in memory, which is what a change must start from."""
        found = (self._books.get(status.id) or status for status in map(self.find, jobs))
        return list(dict.fromkeys(found))

    def to_kill(self, jobs: list[str]) -> list[Status]:
        for job in jobs:
            if isinstance(name := parse_target(job), str):
                live = [str(other.id) for other in self._ledger.named(self._user, name, live=True)][::-1]
                live += ["a drop in the inbox"] if self._pickup.waiting(name) else []
                if len(live) > 1:
                    shown = ", ".join(live if len(live) <= 10 else [*live[:10], "..."])
                    raise SpoolError(f"{len(live)} live jobs are named {quote(name)} ({shown}); kill them by id")
        return self.to_act_on(jobs)

    def finished(self) -> list[Status]:
        return [job for job in self._ledger.finished(None) if job.id not in self._books.live][::-1]

    def failures(self, jobs: list[str]) -> list[Status]:
        return [job for job in (self.to_act_on(jobs) if jobs else self.finished()) if job.state in FAILURES]

    def listing(self, everything: bool) -> list[Status]:
        jobs = [
            *self._ledger.finished(None if everything else RECENT),
            *map(self._backlog.explained, self._ledger.live()),
        ]
        return sorted(jobs, key=lambda status: status.id) + self._pickup.all_waiting()

    async def accept(self, ticket: str) -> Status:
        """The job that a drop just renamed into the inbox became, or the drop if it cannot be taken now."""
        self._pickup.notice(ticket, renamed_in=True)
        while (status := self.find(f"{ticket}@")).reason_code == "arriving":
            await _next_call(self._pickup.listeners, lambda: True)
        return status

    async def wait(self, job_id: int) -> Status:
        while not (status := self.find(str(job_id))).state.is_final:
            await _next_call(self._books.listeners, lambda changed: changed.id == job_id)
        return status

    async def committed(self, job_ids: Iterable[int] = ()) -> list[Status]:
        """These jobs, once all that has been decided is on the disk."""
        try:
            async with asyncio.timeout(_COMMIT_PATIENCE):
                await self._books.all_committed()
        except TimeoutError:
            raise SpoolError(f"the change holds, but is not on the disk yet: {self._books.trouble.cause}") from None
        return [self.find(str(job_id)) for job_id in job_ids]


async def _next_call(listeners: list[Callable[..., None]], matters: Callable[..., bool]) -> None:
    called = asyncio.Event()

    def listener(*values: object) -> None:
        if matters(*values):
            called.set()

    listeners.append(listener)
    try:
        await called.wait()
    finally:
        with contextlib.suppress(ValueError):
            listeners.remove(listener)
