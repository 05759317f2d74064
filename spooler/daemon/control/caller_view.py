"""Looks up jobs for one caller. It reads the ledger, so a client never hears of what a crash could undo."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable

from spooler.daemon.control.services import Services
from spooler.daemon.inbox.pickup import Pickup
from spooler.daemon.users import Caller, User
from spooler.model import api
from spooler.model.errors import SpoolError, quote
from spooler.model.history import HistoryEntry
from spooler.model.states import FAILURES, ReasonCode, State
from spooler.model.status import Status
from spooler.model.target import RECENT, Key, no_such_job, parse_target

PAGE = 1000
_FIRST_SHOWN, _LAST_SHOWN = 90, 10


class CallerView:
    """The jobs as one caller may see them. With ``only_own``, naming another user's job is an error."""

    def __init__(self, caller: Caller, daemon: Services, only_own: bool = False) -> None:
        self.name = caller.name
        self.is_admin = caller.is_admin
        self._caller = caller
        self._only_own = only_own
        self._inboxes = daemon.inboxes
        self._users = daemon.context.users
        self._store = daemon.context.store
        self._ledger = daemon.context.store.ledger
        self._pending = daemon.dispatcher.pending

    @property
    def user(self) -> User:
        if not self._caller.user:
            raise SpoolError(self._caller.why_no_user)
        return self._caller.user

    @property
    def pickup(self) -> Pickup:
        return self._inboxes.of(self.user).pickup

    def redact(self, job: Status) -> Status:
        """Hides what the caller may not see of a job. Every status passes through here on its way to the caller."""
        return job if self._caller.may_see(job.user) else job.public()

    def find(self, job: str) -> Status:
        """The job as the ledger has it. A name is looked for only among the caller's own jobs and drops."""
        target, user = parse_target(job), self._caller.user
        if isinstance(target, Key):
            status = self._ledger.get(target)
        else:
            status = (self.pickup.waiting(target) or self._ledger.find(user.account.name, target)) if user else None
        if not status:
            raise no_such_job(job)
        if self._only_own and not self._caller.may_see(status.user):
            raise SpoolError(f"job {status.id} belongs to {status.user}")
        return self._pending.explained(status)

    def to_change(self, jobs: Iterable[str]) -> list[Status]:
        """Each of these jobs once, as it is in memory, which is what a change must start from."""
        assert self._only_own
        named = {(status.key, status.drop): status for status in map(self.find, jobs)}
        return [self._store.get(status.key) or status for status in named.values()]

    def to_kill(self, jobs: list[str]) -> list[Status]:
        """As ``to_change``, but refuses a name that several live jobs have."""
        for job in jobs:
            if isinstance(name := parse_target(job), str) and (user := self._caller.user):
                live = [str(other.id) for other in self._ledger.named(user.account.name, name, live=True)][::-1]
                live += ["a drop in the inbox"] if self.pickup.waiting(name) else []
                if len(live) > 1:
                    shown = ", ".join(live if len(live) <= 10 else [*live[:10], "..."])
                    raise SpoolError(f"{len(live)} live jobs are named {quote(name)} ({shown}); kill them by id")
        return self.to_change(jobs)

    async def finished(self, matters: Callable[[Status], object]) -> list[Status]:
        """The caller's ended jobs for which ``matters`` is true. Root has no jobs on a shared spool, and gets all."""
        user, found, after = self._caller.user, list[Status](), 0
        while page := self._ledger.page(after, PAGE, live=False, finished=True):
            own = (job for job in page if (self._users[job.user] is user if user else self._caller.is_admin))
            found += filter(matters, own)
            after = page[-1].id
            await asyncio.sleep(0)
        return [job for job in found if job.key not in self._store.live]

    async def failures(self, jobs: list[str]) -> list[Status]:
        """Those of these jobs, or else of all the caller's, that failed or are sweeps with a failed task."""

        def has_failed(job: Status) -> bool:
            return bool(FAILURES.intersection(job.tasks or [job.state]))

        return list(filter(has_failed, self.to_change(jobs))) if jobs else await self.finished(has_failed)

    def tasks(self, job_id: int, start: int, most: int, states: list[str]) -> list[Status]:
        """A sweep's tasks from the number ``start`` on. With ``states``, untouched tasks are left out."""
        self.find(str(job_id))  # which checks whose it is
        found = (
            self._ledger.tasks_in(job_id, states, start, most) if states else self._ledger.tasks(job_id, start, most)
        )
        return list(map(self._pending.explained, found))

    def history(self, job: str) -> list[HistoryEntry]:
        return self._ledger.history(self.find(job).key)

    def page(self, everything: bool, after: int) -> api.Page:
        """The jobs after this id.

        The last page also has the drops and, without ``everything``, the newest ended jobs.
        """
        page = self._ledger.page(after, PAGE, live=True, finished=everything)
        jobs = list(map(self._pending.explained, page))
        if len(page) == PAGE:
            return api.Page(jobs=jobs, after=page[-1].id)
        return api.Page(jobs=jobs + self._drops_and_recent(not everything), after=None)

    def overview(self) -> api.Summary:
        """The running jobs, and of each user's waiting jobs only the first and the last."""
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
        return api.Summary(jobs=live + self._drops_and_recent(True), more=total - len(ids))

    def _drops_and_recent(self, with_recent: bool) -> list[Status]:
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
        """Waits until every change so far is on the disk, and returns these jobs as they are then."""
        await self._store.all_committed()
        return [self.find(str(key)) for key in jobs]
