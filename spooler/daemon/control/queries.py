"""The answers to clients' requests. They come from the ledger, so a client never hears of what a crash could undo."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from spooler.daemon.context import Context
from spooler.daemon.inbox.inboxes import Inboxes
from spooler.daemon.inbox.pickup import Pickup
from spooler.daemon.scheduling.pending import PendingJobs
from spooler.daemon.users import Caller, User
from spooler.model.errors import SpoolError, quote
from spooler.model.states import FAILURES, ReasonCode, State
from spooler.model.status import Status
from spooler.model.target import RECENT, Key, no_such_job, parse_target

PAGE = 1000
_FIRST_SHOWN, _LAST_SHOWN = 90, 10


class CallerView:
    """One caller's view of the jobs."""

    def __init__(self, caller: Caller, context: Context, inboxes: Inboxes, pending: PendingJobs) -> None:
        self.is_admin = caller.is_admin
        self.name = caller.name
        self._caller = caller
        self._inboxes = inboxes
        self._users = context.users
        self._store = context.store
        self._ledger = context.store.ledger
        self._pending = pending

    @property
    def user(self) -> User:
        if not self._caller.user:
            raise SpoolError(self._caller.why_no_user)
        return self._caller.user

    @property
    def pickup(self) -> Pickup:
        return self._inboxes.of(self.user).pickup

    def shown(self, jobs: Iterable[Status]) -> list[dict[str, Any]]:
        """Every status leaves the daemon through here."""
        return [(job if self._caller.may_see(job.user) else job.public()).to_json() for job in jobs]

    def find(self, job: str) -> Status:
        """A name is one of the caller's own."""
        target, user = parse_target(job), self._caller.user
        if isinstance(target, Key):
            status = self._ledger.get(target)
        else:
            status = (self.pickup.waiting(target) or self._ledger.find(user.account.name, target)) if user else None
        if not status:
            raise no_such_job(job)
        return self._pending.explained(status)

    def to_act_on(self, jobs: Iterable[str]) -> list[Status]:
        """As they are in memory, which is what a change must start from."""
        named = {(status.key, status.drop): status for status in map(self.find, jobs)}
        found = [self._store.get(status.key) or status for status in named.values()]
        for job in found:
            if not self._caller.may_see(job.user):
                raise SpoolError(f"job {job.id} belongs to {job.user}")
        return found

    def to_kill(self, jobs: list[str]) -> list[Status]:
        for job in jobs:
            if isinstance(name := parse_target(job), str) and (user := self._caller.user):
                live = [str(other.id) for other in self._ledger.named(user.account.name, name, live=True)][::-1]
                live += ["a drop in the inbox"] if self.pickup.waiting(name) else []
                if len(live) > 1:
                    shown = ", ".join(live if len(live) <= 10 else [*live[:10], "..."])
                    raise SpoolError(f"{len(live)} live jobs are named {quote(name)} ({shown}); kill them by id")
        return self.to_act_on(jobs)

    async def finished(self, matters: Callable[[Status], object]) -> list[Status]:
        """The caller's own; for root, who has none, everyone's."""
        user, found, after = self._caller.user, list[Status](), 0
        while page := self._ledger.page(after, PAGE, live=False, finished=True):
            own = (job for job in page if (self._users[job.user] is user if user else self._caller.is_admin))
            found += filter(matters, own)
            after = page[-1].id
            await asyncio.sleep(0)
        return [job for job in found if job.key not in self._store.live]

    async def failures(self, jobs: list[str]) -> list[Status]:
        """With the sweeps that have a failed task."""

        def has_failed(job: Status) -> bool:
            return bool(FAILURES.intersection(job.tasks or [job.state]))

        return list(filter(has_failed, self.to_act_on(jobs))) if jobs else await self.finished(has_failed)

    def tasks(self, job_id: int, start: int, most: int, states: list[str]) -> list[Status]:
        """With ``states``, only tasks that have a row of their own."""
        self.to_act_on([str(job_id)])
        found = (
            self._ledger.tasks_in(job_id, states, start, most) if states else self._ledger.tasks(job_id, start, most)
        )
        return list(map(self._pending.explained, found))

    def listing(self, everything: bool, after: int) -> tuple[list[Status], int | None]:
        """A page, and the id after which the next begins. The last has what is not in order of id as well."""
        page = self._ledger.page(after, PAGE, live=True, finished=everything)
        jobs = list(map(self._pending.explained, page))
        return (jobs, page[-1].id) if len(page) == PAGE else (jobs + self._others(not everything), None)

    def overview(self) -> tuple[list[Status], int]:
        """For the eyes: of each user's waiting jobs only the first and the last. Also how many are left out."""
        waiting: defaultdict[str, list[int]] = defaultdict(list)
        ids: list[int] = []
        for key, job in self._store.live.items():
            if key.task < 0:
                (ids if job.state is State.RUNNING else waiting[job.user]).append(key.id)
        total = len(ids) + sum(map(len, waiting.values()))
        for queue in map(sorted, waiting.values()):
            ids += {*queue[:_FIRST_SHOWN], *queue[-_LAST_SHOWN:]}
        found = filter(None, (self._ledger.get(Key(job_id)) for job_id in ids))
        live = [self._pending.explained(job) for job in found if not job.state.is_final]
        return live + self._others(True), total - len(ids)

    def _others(self, with_recent: bool) -> list[Status]:
        users = (user for user in self._users if self._caller.may_see(user.account.name))
        return [
            *self._ledger.newest_finished(RECENT * with_recent),
            *(d for u in users for d in self._inboxes.of(u).pickup.all_waiting()),
        ]

    async def accept(self, ticket: str) -> Status:
        """The job that a drop just renamed into the inbox became, or the drop if it cannot be taken now."""
        self.pickup.notice(ticket, renamed_in=True)
        while (status := self.find(f"{ticket}@")).reason_code == ReasonCode.ARRIVING:
            await self.pickup.looks.next()
        return status

    async def wait(self, key: Key) -> Status:
        def concerns(changed: Status) -> bool:
            if changed.key == key:
                return changed.state.is_final
            return key.is_task and changed.id == key.id and self._store.has_ended_untouched(changed)

        while not (status := self.find(str(key))).state.is_final:
            await self._store.commits.next(concerns)
        return status

    async def committed(self, jobs: Iterable[Key] = ()) -> list[Status]:
        """These jobs, once all that has been decided is on the disk."""
        await self._store.all_committed()
        return [self.find(str(key)) for key in jobs]
