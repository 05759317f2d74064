"""Decides which notifications a change to a job calls for. They go into the ledger in the same commit as the change.

A job's **run** lasts from its submit, or a ``spoolctl retry``, to its end. The attempts within a run are no news, and
neither are a sweep's single tasks, so a message that could come again has a **mark**, and comes once in a run.
"""

import shlex
from collections.abc import Collection, Iterator
from typing import NamedTuple

from spooler.model.notification import ON_END, is_failure
from spooler.model.notify import Occasion, occasions_in
from spooler.model.options import Options
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status

MESSAGE_NOTE, COMMAND_NOTE = "notify: ", "on_end "
"""How the note on a notification that has failed begins."""

_LIMIT_CODES = ReasonCode.TIME, ReasonCode.MEM, ReasonCode.GPU_MEM, ReasonCode.PROCESSES


class NewNotification(NamedTuple):
    """A notification on its way into the ledger."""

    kind: str
    status: Status
    """The job or the task as it was at that moment."""
    mark: str | None = None


class Owed(NamedTuple):
    """A notification that is in the ledger, without its status. A backlog of them is held in memory."""

    number: int
    job: int
    user: str
    kind: str
    state: State
    is_failure: bool

    @property
    def is_warning(self) -> bool:
        return self.kind in (Occasion.LIMIT, Occasion.IDLE)


def with_notifications(job: Status, options: Options, mail_on: tuple[str, ...] = ()) -> Status:
    """The status with the fields that say what its owner wants, so that no change has to read the job's spec."""
    occasions, command = occasions_in(options.notify_on) if options.notify else (), options.on_end
    occasions = tuple(dict.fromkeys(occasions + mail_on))
    on_end = shlex.join(command) if isinstance(command, tuple) else command
    return job._replace(notify_on=list(occasions) or None, on_end=on_end) if occasions or command else job


def is_wanted(kind: str, job: Status, occasions: Collection[str]) -> bool:
    """Whether someone who has chosen these occasions gets a message of this kind. An end may be several of them."""
    if kind in occasions or kind != Occasion.END:
        return kind in occasions
    return (
        (Occasion.FAIL in occasions and is_failure(job))
        or (Occasion.LIMIT in occasions and job.reason_code in _LIMIT_CODES)
        or (Occasion.IDLE in occasions and job.reason_code == ReasonCode.GPU_IDLE)
    )


def without_failure_notes(job: Status) -> Status:
    """The status for a new run. What failed in the last one stays in the history, and would pass for this one's."""
    return job._replace(notes=tuple(note for note in job.notes if not note.startswith((MESSAGE_NOTE, COMMAND_NOTE))))


def owed_for(before: Status, after: Status) -> Iterator[NewNotification]:
    """The notifications that one step of a job, a sweep or a task calls for."""
    if before.state.is_final or before.state is after.state:
        return
    wanted = after.notify_on or ()
    if after.task is not None:
        if Occasion.LIMIT in wanted and after.state.is_final and after.reason_code in _LIMIT_CODES:
            yield NewNotification(Occasion.LIMIT, after, mark=Occasion.LIMIT)
    elif after.state is State.RUNNING and Occasion.START in wanted:
        yield NewNotification(Occasion.START, after, mark=Occasion.START)
    elif after.state.is_final:
        if is_wanted(Occasion.END, after, wanted):
            yield NewNotification(Occasion.END, after)
        if after.on_end:
            yield NewNotification(ON_END, after)
