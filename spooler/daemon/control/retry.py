"""Carries out ``spoolctl retry``, which queues ended jobs and tasks again. It acts on all that were named, or none."""

import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Container, Sequence
from typing import TypeVar

from spooler.daemon.control.actions import UNLOCKED, label, why_locked
from spooler.daemon.control.caller_view import CallerView
from spooler.daemon.control.services import Services
from spooler.daemon.inbox.admission import check_signal
from spooler.daemon.turns import COST_OF_A_CHANGE, in_turns
from spooler.model.errors import SpoolError
from spooler.model.events import Change, Event
from spooler.model.options import Options
from spooler.model.states import FAILURES, ReasonCode, State
from spooler.model.status import Request, Status
from spooler.model.target import Key

log = logging.getLogger(__name__)

_N = TypeVar("_N", int, float)
_TASKS_TO_A_COMMIT = 500


class Retry:
    """One retry request.

    If the user did not name the jobs, those that cannot be retried are left out, and a new limit never lowers a job's
    own.
    """

    def __init__(
        self, daemon: Services, limits: Options, were_named: bool, caller: CallerView, takes_all_tasks: bool = False
    ) -> None:
        """With ``takes_all_tasks``, a sweep's completed tasks run again too, and the sweep need not have ended."""
        self._takes_all_tasks = takes_all_tasks
        self._store = daemon.context.store
        self._users = daemon.context.users
        self._resources = daemon.context.resources
        self._admission = daemon.admission
        self._dispatcher = daemon.dispatcher
        self._caller = caller
        self._limits = limits
        self._were_named = were_named

    async def carry_out(self, jobs: Sequence[Status], only_failed: bool) -> tuple[list[Key], list[Status]]:
        """Queues the jobs again, with the dependent jobs that were cancelled because of them.

        Returns the keys of all those, and the jobs that were left out.
        """
        again: dict[Key, tuple[Status, Request]] = {}
        left_out = []
        async for job in in_turns(sorted(jobs, key=lambda job: job.key)):  # a job depends only on earlier ones
            if job.task is not None and Key(job.id) in again:
                continue
            request = self._raised(job.request)
            may_be_live = (only_failed or self._takes_all_tasks) and bool(job.tasks)
            if not (reason := self._obstacle(job, request, again, may_be_live)):
                again[job.key] = job, request
            elif self._were_named:
                raise SpoolError(reason)
            else:
                left_out.append(job._replace(reason=reason))
        asked, keys, live_dependents = set(again), list(again), list[Key]()
        async for key in in_turns(keys):
            async for dependent in self._dependents(key):
                live_dependents += [] if dependent.state.is_final else [dependent.key]
                was_given_up = (dependent.state, dependent.reason_code) == (State.CANCELLED, ReasonCode.DEPENDENCY)
                is_free = was_given_up and not self._why_locked(dependent)
                if is_free and dependent.key not in again and self._has_folder(dependent):
                    again[dependent.key] = dependent, dependent.request
                    keys.append(dependent.key)
        for user, more in Counter(job.user for job, _ in again.values() if job.task is None).items():
            self._admission.check_room_in_queue(user, more)
        async for key, (job, request) in in_turns(sorted(again.items()), COST_OF_A_CHANGE):
            log.info("job %s (%s) is queued again", key, job.name)
            if job.tasks:
                await self._queue_tasks(job, request, only_failed and key in asked, was_asked=key in asked)
            else:
                self._queue(job, request)
        async for key in in_turns(live_dependents):
            if live := self._store.live.get(key):
                self._dispatcher.dependencies.reconsider(live)
                self._dispatcher.wake()
        return sorted(keys), left_out

    async def _dependents(self, key: Key) -> AsyncIterator[Status]:
        async for other in in_turns(self._store.ledger.dependents(key.id)):
            job = self._store.get(Key(other))
            if job and (not key.is_task or {key, Key(key.id)} & job.dependencies.keys()):
                yield job

    def _why_locked(self, job: Status) -> str | None:
        return why_locked(self._store, self._caller, job, "retry")

    def _raised(self, old: Request) -> Request:
        def chosen(old: _N | None, new: _N | None) -> _N | None:
            return old if not new or (not self._were_named and (not old or old > new)) else new

        return old._replace(
            mem=chosen(old.mem, self._limits.mem),
            time=chosen(old.time, self._limits.time),
            gpu_mem=old.gpu_mem and chosen(old.gpu_mem, self._limits.gpu_mem),
        )

    def _has_folder(self, job: Status) -> bool:
        whole = job._replace(task=None)
        return not self._store.ledger.is_cleaned(job.id) and self._users[job.user].outbox.has_folder(whole)

    def _obstacle(self, job: Status, request: Request, together: Container[Key], may_be_live: bool) -> str | None:
        """Why a job cannot be retried with this request, along with these others."""
        if not (job.state.is_final or may_be_live) or job.state is State.REJECTED:
            way_out = "submit it anew" if job.state is State.REJECTED else "only a job that has ended can be retried"
            return f"{label(job)} {job.state.predicate}; {way_out}{', or give --failed' if job.tasks else ''}"
        if reason := self._why_locked(job):
            return reason
        if job.interactive:
            return f"{label(job)} was interactive; start it again with spoolctl run"
        if job.was_withdrawn:
            return f"{label(job)} was cancelled before it was accepted; submit it anew"
        if not self._has_folder(job):
            return f"the folder of {label(job)} is gone; submit it anew"
        if self._were_named and self._limits.gpu_mem and not job.request.gpu_mem:
            return f"{label(job)} shares no GPU, so it has no gpu_mem to change; submit it anew with --gpu-mem"
        if reason := self._resources.why_too_large(job._replace(request=request)):
            return f"{label(job)} {reason}"
        if request.time != job.request.time:
            try:
                check_signal(self._store.ledger.spec(job.id), request.time)
            except SpoolError as error:
                return f"{label(job)}: {error}"
        whole = self._store.get(Key(job.id)) or job
        for other in filter(None, (self._store.get(Key.of(plain)) for plain in whole.after)):
            is_along = other.key in together or Key(other.id) in together
            if not is_along and other.state.is_final and other.state is not State.COMPLETED:
                way_out = "retry that one" if self._has_folder(other) else "submit them anew"
                return f"{label(job)} depends on job {other.key}, which {other.state.predicate}; {way_out}"
        return None

    def _queue(self, job: Status, request: Request) -> None:
        """Queues a job again, unless someone else has changed or cleaned it since it was read."""
        if self._store.get(job.key) == job and not self._store.ledger.is_cleaned(job.id):
            options = self._store.ledger.spec(job.id).options
            self._users[job.user].outbox.keep_status(job)
            fields = {"request": request, **UNLOCKED}
            fields |= {"retries_left": options.retries or 0, "requeues_left": options.requeue or None}
            self._store.apply(job.key, Change(Event.RETRY, by=self._caller.name, fields=fields))

    async def _queue_tasks(self, sweep: Status, request: Request, only_failed: bool, was_asked: bool) -> None:
        """Queues a sweep's tasks again: those that did not complete, or all of them if all did.

        It works in turns, between which tasks start and end. The first task starts only when all are queued, or the
        sweep could be seen to have ended before that.
        """
        states = FAILURES if only_failed else FAILURES | {State.CANCELLED}
        states = frozenset({State.COMPLETED}) if sweep.state is State.COMPLETED else states
        states |= {State.COMPLETED} if self._takes_all_tasks and was_asked else set()
        await self._catch_up(sweep)
        event = Event.RETRY_FAILED_TASKS if only_failed or not sweep.state.is_final else Event.RETRY
        if self._store.ledger.is_cleaned(sweep.id):
            return
        self._dispatcher.recall_leases(sweep.key)  # their tasks have run with the old request
        self._store.apply(sweep.key, Change(event, by=self._caller.name, fields={"request": request, **UNLOCKED}))
        with contextlib.ExitStack() as until_all_are_queued:
            is_first = True
            async for task in self._tasks_in(sweep, states):
                if self._why_locked(task):
                    continue
                if is_first:
                    until_all_are_queued.enter_context(self._dispatcher.withholding(task))
                    is_first = False
                self._queue(task, self._raised(task.request) if was_asked else task.request)

    async def _tasks_in(self, sweep: Status, states: frozenset[State]) -> AsyncIterator[Status]:
        start = 0
        while batch := self._store.ledger.tasks_in(sweep.id, states, start, _TASKS_TO_A_COMMIT):
            async for task in in_turns(batch, COST_OF_A_CHANGE):
                yield task
            if len(batch) < _TASKS_TO_A_COMMIT:
                break
            start = batch[-1].key.task + 1
            await self._catch_up(sweep)

    async def _catch_up(self, sweep: Status) -> None:
        """Waits until all changes are committed, since the tasks to retry are read from the ledger."""
        try:
            await self._store.all_committed()
        except SpoolError:
            cause = self._store.fault.cause
            raise SpoolError(f"the retry got no further than {label(sweep)}; repeat it later: {cause}") from None
