"""The history of a sweep as a whole, and the one that its untouched tasks share.

An action on a sweep changes its untouched tasks, and then each of the others. What it came to is known only after all
that, so its entries are made at the commit.
"""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from spooler.daemon.store.sweep_tasks import UntouchedTasks
from spooler.model.events import Change, Event, update_entry
from spooler.model.history import HistoryEntry
from spooler.model.status import Status
from spooler.model.target import Key


def untouched_key(job_id: int) -> Key:
    """The key under which the ledger keeps the history of a sweep's untouched tasks."""
    return Key(job_id, -2)


class SweepAction(NamedTuple):
    """A change that was applied to a sweep as a whole, and is not committed yet."""

    change: Change
    time: str
    before: Status
    rest: UntouchedTasks | None
    """The new state of the untouched tasks, if the change moved or updated them."""


def sweep_entries(
    actions: list[SweepAction], statuses: Mapping[Key, Status], ended_earlier: Container[Key]
) -> Iterator[tuple[Key, HistoryEntry]]:
    """The entries for a commit of these statuses: one for each action that had an effect, and for each sweep's end."""
    for change, time, before, rest in actions:
        sweep = statuses[before.key]
        update = update_entry(sweep, change, time) if change.event is Event.UPDATE else None
        if rest:
            reason = update.reason if update else rest.reason
            yield untouched_key(sweep.id), HistoryEntry(time, change.event, change.by, 1, rest.state, rest.code, reason)
        if update:
            yield sweep.key, update
        elif rest or sweep.tasks != before.tasks or sweep.reason_code != before.reason_code:
            yield sweep.key, HistoryEntry.of(sweep, change.event, time, change.by)
    acted_on = {action.before.key for action in actions if action.change.event is not Event.UPDATE}
    for key, sweep in statuses.items():
        if sweep.tasks and sweep.ended and key not in acted_on and key not in ended_earlier:
            yield key, HistoryEntry.of(sweep, Event.LAST_TASK_ENDS, sweep.ended, None)
