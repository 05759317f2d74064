"""Kill, cancel, hold and release. The callers have checked that the jobs may be changed by whoever asked."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

from spooler.daemon.control.caller_view import CallerView
from spooler.daemon.control.services import Services
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.turns import COST_OF_A_CHANGE, in_turns
from spooler.model.errors import SpoolError
from spooler.model.events import ON_ADMINS_HOLD, Change, Event
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status
from spooler.model.target import Key

log = logging.getLogger(__name__)

UNLOCKED: dict[str, Any] = {"locked_by": None}


class Actions:
    """One caller's actions on jobs. Many jobs are changed in turns, so each is read again just before its change."""

    def __init__(self, caller: CallerView, daemon: Services) -> None:
        self._caller = caller
        self._store = daemon.context.store
        self._attempts = daemon.dispatcher.attempts
        self._recall_leases = daemon.dispatcher.recall_leases

    async def kill(self, jobs: Iterable[Status], grace: float | None) -> None:
        """Ends jobs, and every task of a sweep. With no ``grace``, a running job gets its own.

        The waiting jobs go first, and the newest first among them. Otherwise one could start in the place of a job that
        was killed, or because a job that it waited for has ended.
        """
        running = []
        async for part, change in self._parts(sorted(jobs, key=_key, reverse=True), self._locking(Event.KILL)):
            if part.state is State.RUNNING:
                running.append((part.key, change))
            else:
                self._cancel_waiting(part, change)
        async for key, change in in_turns(running, COST_OF_A_CHANGE):
            if attempt := self._attempts.get(key):
                attempt.kill(grace, change)
            elif retried := self._store.live.get(key):
                self._cancel_waiting(retried, change)

    async def cancel(self, job: Status) -> None:
        """Ends a job unless it is running, or those of a sweep's tasks that are not."""
        async for part, change in self._parts([job], self._locking(Event.CANCEL)):
            if part.state is not State.RUNNING:
                self._cancel_waiting(part, change)

    async def hold(self, jobs: Sequence[Status], are_selected: bool) -> None:
        """A job that is held already is no error. Any other that is not queued is, unless a selector chose them."""
        if not are_selected:
            _check_waiting(jobs, "only a queued job can be held")
        async for part, change in self._parts(jobs, self._locking(Event.HOLD)):
            if part.state is State.QUEUED or (part.state is State.HELD and change.fields and not part.locked_by):
                self._store.apply(part.key, change)

    async def release(self, jobs: Sequence[Status], are_selected: bool) -> None:
        if not are_selected:
            _check_waiting(jobs, "only a held job can be released")
            async for job in in_turns(jobs):
                if locked := why_locked(self._store, self._caller, job, "release"):
                    raise SpoolError(locked)

        def is_free(job: Status) -> bool:
            return not why_locked(self._store, self._caller, job, "release")

        change = Change(Event.RELEASE, by=self._caller.name, fields=UNLOCKED)
        async for part, _ in self._parts(jobs, lambda _: change, only=is_free):
            if part.state is State.HELD and is_free(part):
                self._store.apply(part.key, change)

    def _locking(self, event: Event) -> Callable[[Status], Change]:
        """Returns what makes each job's change. It locks a job that is not the caller's own."""
        plain = Change(event, by=self._caller.name)
        locking = plain._replace(fields={"locked_by": self._caller.name})
        if event is Event.HOLD:
            locking = locking._replace(code=ReasonCode.HELD, reason=ON_ADMINS_HOLD)
        return lambda job: plain if self._caller.is_own(job) else locking

    async def _parts(
        self, jobs: Iterable[Status], change_for: Callable[[Status], Change], only: Callable[[Status], bool] = bool
    ) -> AsyncIterator[tuple[Status, Change]]:
        """Yields each job that is still live, as it is now, with its change.

        For a sweep, it applies the change to the untouched tasks, and yields the other live tasks.
        """
        async for job in in_turns(jobs, COST_OF_A_CHANGE):
            self._recall_leases(job.key)
            # A task may have ended with its sweep, which was named as well.
            if not (live := self._store.get(job.key)) or live.state.is_final or not only(live):
                continue
            change = change_for(live)
            if not live.tasks:
                yield live, change
                continue
            self._store.apply(live.key, change)
            async for number in in_turns(sorted(self._store.sweep_tasks(live.id).live), COST_OF_A_CHANGE):
                if task := self._store.live.get(Key(live.id, number)):
                    yield task, change

    def _cancel_waiting(self, job: Status, change: Change) -> None:
        log.info("job %s (%s) was cancelled by %s", job.key, job.name, change.by)
        what = f"attempt {job.attempt}" if job.attempt > 1 else "it"
        self._store.apply(job.key, change._replace(reason=f"cancelled before {what} started"))


def _key(job: Status) -> Key:
    return job.key


def _check_waiting(jobs: Iterable[Status], rule: str) -> None:
    for job in jobs:
        if job.state not in (State.QUEUED, State.HELD) and (not job.tasks or job.state.is_final):
            raise SpoolError(f"{label(job)} {job.state.predicate}; {rule}")


def why_locked(store: JobStore, caller: CallerView, job: Status, verb: str) -> str | None:
    """Why the caller may not release or retry this job: an admin has held or killed it, or its sweep."""
    if caller.is_admin:
        return None
    sweep = store.get(Key(job.id)) if job.task is not None else None
    admin = job.locked_by or (sweep and sweep.locked_by)
    return f"{label(job)} was held or killed by {admin}, so only an admin can {verb} it" if admin else None


def label(job: Status) -> str:
    return f"job {job.key}" if job.id else f"the drop {job.name}"
