"""What an owner can do to jobs: kill, hold and release. Each acts on all the jobs named, or on none."""

import logging
from collections.abc import Sequence

from spooler.daemon.context import Context
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.model.errors import SpoolError
from spooler.model.states import State
from spooler.model.status import IN_LINE, ON_HOLD, Status

log = logging.getLogger(__name__)


class Care:
    def __init__(self, context: Context, dispatcher: Dispatcher) -> None:
        self._store = context.store
        self._dispatcher = dispatcher

    def cancel(self, job: Status, grace: float | None) -> None:
        job = self._store.get(job.key) or job  # its sweep may have been named as well
        if job.state.is_final:
            return
        if job.tasks:
            self._store.change_untouched(job.id, State.CANCELLED, "cancelled", "cancelled", is_kill=True)
            for task in self._store.live_tasks(job.id):
                self.cancel(task, grace)
        elif job.state is State.RUNNING:
            self._dispatcher.attempts[job.key].cancel(grace)
        else:
            log.info("job %s (%s) is cancelled", job.key, job.name)
            what = f"attempt {job.attempt}" if job.attempt > 1 else "it"
            self._store.change(job.becomes(State.CANCELLED, "cancelled", f"cancelled before {what} started"))

    def cancel_waiting_tasks(self, sweep: Status) -> None:
        self._store.change_untouched(sweep.id, State.CANCELLED, "cancelled", "cancelled")
        for task in self._store.live_tasks(sweep.id):
            if task.state is not State.RUNNING:
                self.cancel(task, None)

    def hold(self, jobs: Sequence[Status]) -> None:
        self._move(jobs, "held", State.QUEUED, State.HELD, "held", ON_HOLD)

    def release(self, jobs: Sequence[Status]) -> None:
        self._move(jobs, "released", State.HELD, State.QUEUED, "queue", IN_LINE)

    def _move(self, jobs: Sequence[Status], done: str, before: State, after: State, code: str, reason: str) -> None:
        """Those that have had the change already are no error. Of a sweep, the tasks that are not running change."""
        for job in jobs:
            if job.state not in (before, after) and (not job.tasks or job.state.is_final):
                raise SpoolError(f"{label(job)} is {job.state}; only a {before} job can be {done}")
        for job in jobs:
            if job.tasks and self._store.sweep_tasks(job.id).rest.state == before:
                self._store.change_untouched(job.id, after, code, reason)
            for part in self._store.live_tasks(job.id) if job.tasks else [self._store.get(job.key) or job]:
                if part.state is before:
                    self._store.change(part.becomes(after, code, reason, retry_at=None))


def label(job: Status) -> str:
    return f"job {job.key}" if job.id else f"the drop {job.name}"
