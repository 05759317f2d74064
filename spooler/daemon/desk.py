"""The answers to clients' requests. They come from the ledger, so a client never hears of what a crash could undo."""

import asyncio
import contextlib
from collections.abc import Callable

from spooler.daemon.books import Books
from spooler.daemon.dispatch import Dispatcher
from spooler.daemon.pickup import Pickup
from spooler.model.errors import SpoolError, quote
from spooler.model.status import Status
from spooler.model.target import RECENT, no_such_job, parse_target

_COMMIT_PATIENCE = 10.0


class Desk:
    def __init__(self, user: str, books: Books, pickup: Pickup, dispatcher: Dispatcher) -> None:
        self._user = user
        self._books = books
        self._ledger = books.ledger
        self._pickup = pickup
        self._dispatcher = dispatcher

    def find(self, job: str) -> Status:
        target = parse_target(job)
        if isinstance(target, int):
            status = self._ledger.get(target)
        else:
            status = self._pickup.waiting(target) or next(self._ledger.named(self._user, target), None)
        if not status:
            raise no_such_job(job)
        return status

    def listing(self, everything: bool) -> list[Status]:
        jobs = [*self._ledger.finished(None if everything else RECENT), *self._ledger.live()]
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

    async def kill(self, jobs: list[str], grace: float | None) -> list[Status]:
        """Acts on none unless each names one job. Returns them as they were before."""
        targets = list(dict.fromkeys(map(self._only_one, jobs)))
        commits = []
        for status in targets:
            if status.id:
                commits.append(self._dispatcher.cancel(status.id, grace))
            else:
                self._pickup.withdraw(status.drop)
        try:
            async with asyncio.timeout(_COMMIT_PATIENCE):
                for commit in filter(None, commits):
                    await commit.wait()
        except TimeoutError:
            raise SpoolError(f"the cancellation is not on the disk yet: {self._books.trouble.cause}") from None
        return targets

    def _only_one(self, job: str) -> Status:
        status = self.find(job)
        if isinstance(name := parse_target(job), str):
            live = [str(other.id) for other in self._ledger.named(self._user, name, live=True)][::-1]
            live += [] if status.id else ["a drop in the inbox"]
            if len(live) > 1:
                shown = ", ".join(live if len(live) <= 10 else [*live[:10], "..."])
                raise SpoolError(f"{len(live)} live jobs are named {quote(name)} ({shown}); kill them by id")
        return status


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
