"""Kill, cancel, hold and release. The callers have checked that the jobs may be changed by whoever asked."""

import logging
from collections.abc import Sequence

from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.store.jobs import JobStore
from spooler.model.errors import SpoolError
from spooler.model.events import TRANSITIONS, Change, Event
from spooler.model.states import State
from spooler.model.status import Status

log = logging.getLogger(__name__)


def kill(store: JobStore, dispatcher: Dispatcher, job: Status, grace: float | None, by: str) -> None:
    """Ends a job, or every task of a sweep. With no ``grace``, a running job gets its own."""
    for part in _parts(store, job, Change(Event.KILL, by=by)):
        if part.state is State.RUNNING:
            dispatcher.attempts[part.key].kill(grace, by)
        else:
            _cancel_waiting(store, part, Event.KILL, by)


def cancel(store: JobStore, job: Status, by: str) -> None:
    """Ends a job unless it is running, or those of a sweep's tasks that are not."""
    for part in _parts(store, job, Change(Event.CANCEL, by=by)):
        if part.state is not State.RUNNING:
            _cancel_waiting(store, part, Event.CANCEL, by)


def hold(store: JobStore, jobs: Sequence[Status], by: str) -> None:
    _move_waiting(store, jobs, State.QUEUED, Change(Event.HOLD, by=by), "held")


def release(store: JobStore, jobs: Sequence[Status], by: str) -> None:
    _move_waiting(store, jobs, State.HELD, Change(Event.RELEASE, by=by), "released")


def _move_waiting(store: JobStore, jobs: Sequence[Status], before: State, change: Change, verb: str) -> None:
    """Changes all the jobs, or none. One that has had the change already is no error."""
    after = TRANSITIONS[before, change.event].state
    for job in jobs:
        if job.state not in (before, after) and (not job.tasks or job.state.is_final):
            raise SpoolError(f"{label(job)} {job.state.predicate}; only a {before} job can be {verb}")
    for job in jobs:
        for part in _parts(store, job, change):
            if part.state is before:
                store.apply(part.key, change)


def _parts(store: JobStore, job: Status, change: Change) -> list[Status]:
    """Applies a change to a sweep's untouched tasks, and returns its other live tasks. A live job is its own part."""
    if not (live := store.get(job.key)) or live.state.is_final:
        return []  # it may have ended with its sweep, which was named as well
    if not live.tasks:
        return [live]
    store.apply(live.key, change)
    return store.live_tasks(live.id)


def _cancel_waiting(store: JobStore, job: Status, event: Event, by: str) -> None:
    log.info("job %s (%s) was cancelled by %s", job.key, job.name, by)
    what = f"attempt {job.attempt}" if job.attempt > 1 else "it"
    store.apply(job.key, Change(event, reason=f"cancelled before {what} started", by=by))


def label(job: Status) -> str:
    return f"job {job.key}" if job.id else f"the drop {job.name}"
