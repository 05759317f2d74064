"""The answers to clients' requests. They come from the ledger, so a client never hears of what a crash could undo."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from spooler.daemon.backlog import Backlog
from spooler.daemon.site import Site
from spooler.daemon.users import Caller, User
from spooler.model.errors import SpoolError, quote
from spooler.model.states import FAILURES
from spooler.model.status import Status
from spooler.model.target import RECENT, Key, no_such_job, parse_target

_COMMIT_PATIENCE = 10.0


class Desk:
    """One caller's view of the jobs."""

    def __init__(self, caller: Caller, site: Site, backlog: Backlog) -> None:
        self.is_admin = caller.is_admin
        self._caller = caller
        self._users = site.users
        self._books = site.books
        self._ledger = site.books.ledger
        self._backlog = backlog

    @property
    def user(self) -> User:
        if not self._caller.user:
            raise SpoolError(self._caller.why_no_user)
        return self._caller.user

    def shown(self, jobs: Iterable[Status]) -> list[dict[str, Any]]:
        """Every status leaves the daemon through here."""
        return [(job if self._caller.may_see(job.user) else job.public()).to_json() for job in jobs]

    def find(self, job: str) -> Status:
        """A name is one of the caller's own."""
        target, user = parse_target(job), self._caller.user
        if isinstance(target, Key):
            status = self._ledger.get(target)
        else:
            status = (user.pickup.waiting(target) or self._ledger.find(user.account.name, target)) if user else None
        if not status:
            raise no_such_job(job)
        return self._backlog.explained(status)

    def to_act_on(self, jobs: Iterable[str]) -> list[Status]:
        """As they are in memory, which is what a change must start from."""
        named = {(status.key, status.drop): status for status in map(self.find, jobs)}
        found = [self._books.get(status.key) or status for status in named.values()]
        for job in found:
            if not self._caller.may_see(job.user):
                raise SpoolError(f"job {job.id} belongs to {job.user}")
        return found

    def to_kill(self, jobs: list[str]) -> list[Status]:
        for job in jobs:
            if isinstance(name := parse_target(job), str) and (user := self._caller.user):
                live = [str(other.id) for other in self._ledger.named(user.account.name, name, live=True)][::-1]
                live += ["a drop in the inbox"] if user.pickup.waiting(name) else []
                if len(live) > 1:
                    shown = ", ".join(live if len(live) <= 10 else [*live[:10], "..."])
                    raise SpoolError(f"{len(live)} live jobs are named {quote(name)} ({shown}); kill them by id")
        return self.to_act_on(jobs)

    def finished(self) -> list[Status]:
        """The caller's own; for root, who has none, everyone's."""
        user = self._caller.user
        jobs = (job for job in self._ledger.finished(None) if job.key not in self._books.live)
        return [job for job in jobs if (self._users[job.user] is user if user else self._caller.is_admin)][::-1]

    def failures(self, jobs: list[str]) -> list[Status]:
        """With the sweeps that have a failed task."""
        found = self.to_act_on(jobs) if jobs else self.finished()
        return [job for job in found if FAILURES.intersection(job.tasks or [job.state])]

    def tasks(self, job_id: int, start: int, most: int, states: list[str]) -> list[Status]:
        """With ``states``, only tasks that have a row of their own."""
        self.to_act_on([str(job_id)])
        found = (
            self._ledger.tasks_in(job_id, states, start, most) if states else self._ledger.tasks(job_id, start, most)
        )
        return list(map(self._backlog.explained, found))

    def listing(self, everything: bool) -> list[Status]:
        live = map(self._backlog.explained, self._ledger.live())
        jobs = sorted([*self._ledger.finished(None if everything else RECENT), *live], key=lambda status: status.id)
        users = (user for user in self._users if self._caller.may_see(user.account.name))
        return jobs + [drop for user in users for drop in user.pickup.all_waiting()]

    async def accept(self, ticket: str) -> Status:
        """The job that a drop just renamed into the inbox became, or the drop if it cannot be taken now."""
        self.user.pickup.notice(ticket, renamed_in=True)
        while (status := self.find(f"{ticket}@")).reason_code == "arriving":
            await _next_call(self.user.pickup.listeners, lambda: True)
        return status

    async def wait(self, key: Key) -> Status:
        def concerns(changed: Status) -> bool:
            return changed.key == key or (changed.id == key.id and self._books.has_ended_untouched(changed))

        while not (status := self.find(str(key))).state.is_final:
            await _next_call(self._books.listeners, concerns)
        return status

    async def committed(self, jobs: Iterable[Key] = ()) -> list[Status]:
        """These jobs, once all that has been decided is on the disk."""
        try:
            async with asyncio.timeout(_COMMIT_PATIENCE):
                await self._books.all_committed()
        except TimeoutError:
            raise SpoolError(f"the change holds, but is not on the disk yet: {self._books.trouble.cause}") from None
        return [self.find(str(key)) for key in jobs]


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
