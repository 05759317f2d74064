"""Looks up jobs for one caller. It reads the ledger, so a client never hears of what a crash could undo."""

import contextlib
import fnmatch
import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from spooler.daemon.control.services import Services
from spooler.daemon.inbox.pickup import Pickup
from spooler.daemon.turns import in_turns
from spooler.daemon.users import Caller, User
from spooler.model import api
from spooler.model.errors import SpoolError, quote
from spooler.model.history import HistoryEntry
from spooler.model.selector import Selector
from spooler.model.states import FAILURES, ReasonCode, State
from spooler.model.status import Status
from spooler.model.target import RECENT, Key, NoSuchJob, find_target, named_task, parse_target

PAGE = 1000
_MOST_COUNTED = 1000
_SEARCHED_AT_ONCE = 1000
_FIRST_SHOWN, _LAST_SHOWN = 90, 10


class CallerView:
    """The jobs as one caller may see them. With ``only_own``, naming another user's job is an error."""

    def __init__(self, caller: Caller, daemon: Services, only_own: bool = False) -> None:
        self.name = caller.name
        self.is_admin = caller.is_admin
        self.may_see = caller.may_see
        self._caller = caller
        self._only_own = only_own
        self._inboxes = daemon.inboxes
        self._users = daemon.context.users
        self._store = daemon.context.store
        self._ledger = daemon.context.store.ledger
        self._pending = daemon.dispatcher.pending
        self._recall_leases = daemon.dispatcher.recall_leases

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

    def is_own(self, job: Status) -> bool:
        return self.is_named(job.user)

    def is_named(self, user: str) -> bool:
        return user in self._caller.own_names or self._users[user] is self._caller.user

    def matches(self, where: Selector, job: Status) -> bool:
        return where.matches(self.redact(job) if where.name else job, self.is_own)

    def find(self, job: str) -> Status:
        """The job as the ledger has it. A name is looked for only among the caller's own jobs and drops."""
        status = find_target(job, self._ledger.get, self._newest)
        if self._only_own and not self._caller.may_see(status.user):
            raise SpoolError(f"job {status.id} belongs to {status.user}")
        return self._explained(status)

    def _explained(self, recorded: Status) -> Status:
        return self._store.with_unrecorded_ending(self._pending.explained(recorded))

    def _newest(self, name: str) -> Status | None:
        return self._waiting_drop(name) or next(self._named(name), None)

    def _waiting_drop(self, name: str) -> Status | None:
        return self.pickup.waiting(name) if self._caller.user else None

    def _named(self, name: str, live: bool = False) -> Iterator[Status]:
        """The caller's jobs of this name, newest first."""
        by_owner = (self._ledger.named(owner, name, live=live) for owner in self._caller.own_names)
        return heapq.merge(*by_owner, key=lambda job: -job.id)

    async def find_all(self, jobs: Iterable[str]) -> list[Status]:
        return [self.find(job) async for job in in_turns(jobs)]

    async def find_known(self, jobs: Iterable[str]) -> list[Status]:
        """Those of these jobs that exist."""
        found = []
        async for job in in_turns(jobs):
            with contextlib.suppress(NoSuchJob):
                found.append(self.find(job))
        return found

    async def to_change(self, jobs: Iterable[str]) -> list[Status]:
        """Each of these jobs once. A job may change while the others are read, so look again before changing it."""
        assert self._only_own
        named = {(status.key, status.drop): status for status in await self.find_all(jobs)}
        return [self._up_to_date(status) async for status in in_turns(named.values())]

    def _up_to_date(self, recorded: Status) -> Status:
        """A leased task may have started or ended since the ledger last heard of it."""
        self._recall_leases(recorded.key)
        return self._store.get(recorded.key) or recorded

    async def unambiguous(self, jobs: list[str], verb: str) -> list[Status]:
        """As ``to_change``, but refuses a name that several live jobs have. ``verb`` is the command that asks."""
        async for job in in_turns(jobs):
            if isinstance(name := parse_target(job), str):
                name = task[0] if (task := named_task(job)) and not self._newest(name) else name
                live = [str(other.id) for other in itertools.islice(self._named(name, live=True), _MOST_COUNTED)][::-1]
                live += ["a drop in the inbox"] if self._waiting_drop(name) else []
                if len(live) > 1:
                    count = f"{len(live)}{' or more' * (len(live) >= _MOST_COUNTED)}"
                    shown = ", ".join(live if len(live) <= 10 else [*live[:10], "..."])
                    raise SpoolError(
                        f"{count} live jobs are named {quote(name)} ({shown}); {verb} them by id, or all with --name"
                    )
        return await self.to_change(jobs)

    async def finished(self, matters: Callable[[Status], object], owner: str | None = None) -> list[Status]:
        """The ended jobs of this owner, or else the caller's, for which ``matters`` is true.

        Root has no jobs on a shared spool, and gets everyone's.
        """
        if owner and not self._caller.may_see(owner):
            raise SpoolError(f"only an admin can change the jobs of {owner}")
        is_for_all = owner or (self.is_admin and not self._caller.user)
        return await self._store.finished(
            lambda job: (job.user == (owner or job.user) if is_for_all else self.is_own(job)) and matters(job)
        )

    async def failures(self, jobs: list[str]) -> list[Status]:
        """Those of these jobs, or else of all the caller's, that failed or are sweeps with a failed task."""

        def has_failed(job: Status) -> bool:
            return bool(FAILURES.intersection(job.tasks or [job.state]))

        return list(filter(has_failed, await self.to_change(jobs))) if jobs else await self.finished(has_failed)

    def tasks(self, job_id: int, start: int, most: int, states: list[str]) -> list[Status]:
        """A sweep's tasks from the number ``start`` on. With ``states``, untouched tasks are left out."""
        self.find(str(job_id))  # which checks whose it is
        found = (
            self._ledger.tasks_in(job_id, states, start, most) if states else self._ledger.tasks(job_id, start, most)
        )
        return list(map(self._explained, found))

    def outline(self, job_id: int, start: int, states: list[str]) -> api.SweepOutline:
        """A page of a sweep's tasks that have a status of their own, with the untouched ones among them as spans."""
        sweep, sweep_tasks = self.find(str(job_id)), self._ledger.sweep_tasks(job_id)
        tasks = self._ledger.tasks_in(job_id, states, start, PAGE) if sweep_tasks else []
        stop = tasks[-1].key.task + 1 if len(tasks) == PAGE else None
        spans, untouched = [], []
        if sweep_tasks and sweep_tasks.rest.state in states and (spans := sweep_tasks.untouched_spans(start, stop)):
            untouched = [self._explained(sweep_tasks.untouched(sweep, spans[0].start))]
        return api.SweepOutline(
            tasks=list(map(self._explained, tasks)),
            untouched=untouched,
            spans=[(span.start, span.stop, span.step) for span in spans],
            stop=stop,
        )

    def history(self, job: str) -> list[HistoryEntry]:
        return self._ledger.history(self.find(job).key)

    async def page(self, everything: bool, after: int, where: Selector) -> api.Page:
        """Those of the jobs after this id that match. A page may be empty although more follow.

        The last page also has the drops and, without ``everything``, the newest ended jobs.
        """
        if where.live_since and (skipped := self._ledger.skip_ended(after, where.live_since)) >= after + PAGE:
            return api.Page(jobs=[], after=skipped)
        page = self._ledger.page(after, PAGE, live=True, finished=everything)
        found = page if len(page) == PAGE else page + self._drops_and_recent(not everything)
        jobs = [self._explained(job) async for job in in_turns(found) if self.matches(where, job)]
        return api.Page(jobs=jobs, after=page[-1].id if len(page) == PAGE else None)

    async def search(self, where: Selector, most: int, newest_first: bool, after: int | None) -> api.Page:
        """The first ``most`` jobs that match, from the id ``after`` on in that direction."""
        end, step = self._ledger.last_id() + 1, -1 if newest_first else 1
        ids = range(1, min(end, after or end)) if newest_first else range((after or 0) + 1, end)
        has_name = re.compile(fnmatch.translate(where.name or "*")).match

        @cache
        def counts(user: str) -> bool:
            return (not where.name or self.may_see(user)) and (not where.mine or self.is_named(user))

        def looks() -> Iterator[Status | None]:
            """Yields each job that may match, and None wherever the turn may end."""
            for start in range(0, len(ids), _SEARCHED_AT_ONCE)[::step]:
                for job_id, user, name in self._ledger.names(ids[start : start + _SEARCHED_AT_ONCE], where)[::step]:
                    if counts(user) and has_name(name):
                        yield self._ledger.get(Key(job_id))
                yield None

        found: list[Status] = []
        async for job in in_turns(looks()):
            if job and self.matches(where, job):
                if len(found) == most:
                    return api.Page(jobs=found, after=found[-1].id)
                found.append(self._explained(job))
        drops = (drop for drop in self._drops_and_recent(False) if self.matches(where, drop))
        return api.Page(jobs=[*found, *itertools.islice(drops, most)], after=None)

    def overview(self) -> api.Summary:
        """The running jobs, and of each user's waiting jobs only the first and the last."""
        waiting: defaultdict[str, list[int]] = defaultdict(list)
        ids: list[int] = []
        for key, job in self._store.live.items():
            if key.task < 0:
                (ids if job.state is State.RUNNING else waiting[job.user]).append(key.id)
        for job in self._store.unrecorded_endings():
            if job.task is None:
                (ids if job.started else waiting[job.user]).append(job.id)
        total = len(ids) + sum(map(len, waiting.values()))
        for queue in map(sorted, waiting.values()):
            ids += {*queue[:_FIRST_SHOWN], *queue[-_LAST_SHOWN:]}
        found = filter(None, (self._ledger.get(Key(job_id)) for job_id in ids))
        live = [self._explained(job) for job in found if not job.state.is_final]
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
        return await self.find_all(map(str, jobs))
