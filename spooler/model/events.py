"""The events that can happen to a job, and the one table that says what each does in each state.

``transition`` is pure. The daemon calls it through ``JobStore.apply``, which commits the new status and the history
entry together.
"""

from collections.abc import Mapping
from enum import auto
from typing import Any, NamedTuple

from spooler.model.backports import StrEnum
from spooler.model.history import HistoryEntry
from spooler.model.states import FAILURES, REQUEUED, RETRIED, WAITING, ReasonCode, State
from spooler.model.status import EARLIER_ATTEMPTS, Allocation, Status, Usage, timestamp

IN_LINE = "waiting for its turn"
ON_HOLD = "held until spoolctl release"
ON_ADMINS_HOLD = "held until an admin releases it"


class Event(StrEnum):
    """Something that happens to a job. The values are kept in the ledger's history, so they never change."""

    # The intake takes a drop out of the inbox.
    ACCEPT = auto()
    ACCEPT_HELD = auto()  # it has the ``hold`` option
    REJECT = auto()
    WITHDRAW = auto()  # its owner killed it before it was whole

    # A user asks.
    HOLD = auto()
    RELEASE = auto()
    KILL = auto()
    CANCEL = auto()  # as KILL, but only for what has not started
    UPDATE = auto()  # its state and its reason stay, and the reason in the history says what was changed
    RETRY = auto()
    RETRY_FAILED_TASKS = auto()  # only for a sweep, whose tasks then get a RETRY each

    # The daemon decides.
    START = auto()
    DEPENDENCY_FAILS = auto()
    BACK_OFF = auto()  # the ``retries`` option queues it again
    REQUEUE = auto()  # it is queued again at once, after a PREEMPT, by the ``requeue`` option, or on request
    SKIP = auto()  # a task of a growing sweep is not needed, since the others have claimed every call
    LAST_TASK_ENDS = auto()  # only for a sweep
    NOTIFICATION_FAILS = auto()  # only its notes change, and the reason in the history says what failed
    EXPLAIN = auto()  # only the reason changes; this is the one event that the history leaves out

    # An attempt ends.
    COMPLETE = auto()
    FAIL = auto()
    TIME_OUT = auto()
    RUN_OUT_OF_MEMORY = auto()
    STOP = auto()  # after a KILL; or, with the code REQUEUED, just before a REQUEUE
    LOSE = auto()
    PREEMPT = auto()  # it has given way to another job; a REQUEUE always follows in the same step

    RESTORE = auto()  # see ``restored``


ACCEPTS = frozenset({Event.ACCEPT, Event.ACCEPT_HELD})


class Change(NamedTuple):
    """An event with its particulars. Where the reason and its code are left out, the table has them."""

    event: Event
    code: ReasonCode | None = None
    reason: str | None = None
    by: str | None = None
    """The account that asked for it."""
    fields: Mapping[str, Any] = {}
    """Other fields of the status that change with it."""
    time: str | None = None
    """When it happened, if that was before it is applied."""


class Target(NamedTuple):
    """The state that an event leads to, and the reason that the job has there unless the change brings its own."""

    state: State
    code: ReasonCode | None = None
    reason: str | None = None


QUEUED = Target(State.QUEUED, ReasonCode.QUEUE, IN_LINE)
HELD = Target(State.HELD, ReasonCode.HELD, ON_HOLD)
RUNNING = Target(State.RUNNING, ReasonCode.RUNNING, "running")
STOPPING = Target(State.RUNNING, ReasonCode.STOPPING, "stopping")
CANCELLED = Target(State.CANCELLED, ReasonCode.CANCELLED, "cancelled")
SKIPPED = Target(State.COMPLETED, ReasonCode.NO_CALLS_LEFT, "no call was left for it, so it was not started")

TRANSITIONS: dict[tuple[State, Event], Target] = {
    (State.INCOMPLETE, Event.ACCEPT): QUEUED,
    (State.INCOMPLETE, Event.ACCEPT_HELD): HELD,
    (State.INCOMPLETE, Event.REJECT): Target(State.REJECTED),
    (State.INCOMPLETE, Event.WITHDRAW): CANCELLED._replace(reason="cancelled before it was accepted"),
    (State.QUEUED, Event.EXPLAIN): QUEUED,
    (State.QUEUED, Event.HOLD): HELD,
    (State.QUEUED, Event.START): RUNNING,
    (State.QUEUED, Event.DEPENDENCY_FAILS): Target(State.CANCELLED, ReasonCode.DEPENDENCY),
    (State.HELD, Event.HOLD): HELD,  # an admin takes over the owner's hold
    (State.HELD, Event.RELEASE): QUEUED,
    **{(state, event): CANCELLED for state in WAITING for event in (Event.KILL, Event.CANCEL)},
    **{(state, Event.SKIP): SKIPPED for state in WAITING},
    **{(target.state, Event.UPDATE): target for target in (QUEUED, HELD, RUNNING)},
    (State.RUNNING, Event.EXPLAIN): RUNNING,
    (State.RUNNING, Event.KILL): STOPPING,
    (State.RUNNING, Event.COMPLETE): Target(State.COMPLETED),
    (State.RUNNING, Event.FAIL): Target(State.FAILED),
    (State.RUNNING, Event.TIME_OUT): Target(State.TIMEOUT, ReasonCode.TIME),
    (State.RUNNING, Event.RUN_OUT_OF_MEMORY): Target(State.OUT_OF_MEMORY),
    (State.RUNNING, Event.STOP): CANCELLED,
    (State.RUNNING, Event.LOSE): Target(State.LOST),
    (State.RUNNING, Event.PREEMPT): Target(State.CANCELLED, ReasonCode.PREEMPTED),
    **{(state, Event.REQUEUE): QUEUED for state in (*REQUEUED, State.CANCELLED)},
    **{(state, Event.BACK_OFF): Target(State.QUEUED, ReasonCode.BACKOFF) for state in RETRIED},
    **{(state, Event.RETRY): QUEUED for state in (*FAILURES, State.COMPLETED, State.CANCELLED)},
    **{(state, Event.NOTIFICATION_FAILS): Target(state) for state in State if state is not State.INCOMPLETE},
}

UNTOUCHED_TRANSITIONS = TRANSITIONS | {
    (State.CANCELLED, Event.KILL): CANCELLED,
    (State.QUEUED, Event.RETRY): QUEUED,
    (State.HELD, Event.RETRY): QUEUED,
}
"""For the state that a sweep's untouched tasks share. That state outlasts the last of them, since it also says whether
the sweep as a whole is held or killed, and so it meets a few events that no single job does."""

_ONLY_FIELDS = Event.UPDATE, Event.NOTIFICATION_FAILS
_NO_ATTEMPT: dict[str, Any] = {
    **dict.fromkeys(("exit_code", "signal", "started", "ended")),
    "allocation": Allocation(),
    "usage": Usage(),
}


def transition(job: Status, change: Change) -> tuple[Status, HistoryEntry | None]:
    """The job's status after the change, and the entry that its history gets for it."""
    event = change.event
    if not (target := TRANSITIONS.get((job.state, event))):
        raise AssertionError(f"the event {event} cannot happen to job {job.key}, which is {job.state}")
    if event in _ONLY_FIELDS:
        changed = job._replace(**change.fields)
        return changed, update_entry(changed, change, timestamp())
    code, reason = change.code or target.code, target.reason if change.reason is None else change.reason
    assert code and reason is not None
    fields = {"state": target.state, "reason_code": code, "reason": reason, **change.fields}
    if event is Event.EXPLAIN:
        return job._replace(**fields), None
    now = fields.get("ended") or fields.get("started") or change.time or timestamp()
    if target.state.is_final:
        fields["ended"] = now
    elif job.state.is_final:  # an attempt that never started does not use up a number
        fields = {**_NO_ATTEMPT, "attempt": job.attempt + bool(job.started), "retry_at": None, **fields}
        fields["earlier_attempts"] = job.attempts_json()[-EARLIER_ATTEMPTS:] or None
    else:
        fields["retry_at"] = None
    changed = job._replace(**fields)
    if job.state is State.RUNNING and target.state is not State.RUNNING:
        return changed, HistoryEntry.of_attempt(changed, event)
    return changed, HistoryEntry.of(changed, event, now, change.by)


def update_entry(job: Status, change: Change, time: str) -> HistoryEntry:
    return HistoryEntry.of(job, change.event, time, change.by)._replace(reason=change.reason or "")


def restored(job: Status, state: State, code: str, reason: str, **fields: Any) -> Status:
    """The job in any state, with nothing known of its attempt but ``fields``.

    This is the one way around the table. It is for a rebuild of the ledger, where a job has no earlier state to move
    from.
    """
    fields = {**_NO_ATTEMPT, "ended": timestamp() if state.is_final else None, **fields}
    return job._replace(state=state, reason_code=code, reason=reason, **fields)


def restore_entry(job: Status) -> HistoryEntry:
    """The entry with which the history of a ``restored`` job starts again. It keeps the last attempt, if that ended."""
    if job.started and job.state.is_final and not job.tasks:
        return HistoryEntry.of_attempt(job, Event.RESTORE)
    return HistoryEntry.of(job, Event.RESTORE, timestamp(), None)
