"""Decides how many tasks go into a lease, and turns a lease's steps into changes of its tasks.

``executor/lease.py`` says what a lease is. On a shared spool the steps are whatever the owner wrote. They can only
complete the tasks of that lease, in their order, and at times at which the slot was theirs.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from spooler.daemon.context import Context
from spooler.daemon.launch.lease import can_be_leased
from spooler.daemon.running.next_attempt import next_attempt
from spooler.daemon.running.outcome import conclude
from spooler.daemon.store.sweep_tasks import LeasedRun, SweepTasks
from spooler.executor import protocol
from spooler.executor.lease import MOST_TASKS, Step, stamp
from spooler.executor.protocol import Ending, Record
from spooler.model.events import Change, transition
from spooler.model.states import State
from spooler.model.status import Status, Usage, seconds_of, timestamp
from spooler.model.target import Key

LASTS = 0.2
"""For how many seconds a lease starts tasks. The scheduler then has the slot back, as at the end of any job."""
RECALLED_AFTER = LASTS * 1.5

_SHORT = LASTS / 2
_SURPLUS = 1.25
_LEAST_TASKS = 2
_PAUSE_AFTER_TROUBLE = 100


def tasks_to_lease(context: Context, first: Status, slots: int) -> list[int]:
    """The tasks that may follow an untouched one which is to start. ``slots`` is how many of its sweep's tasks run."""
    tasks = context.store.sweep_tasks(first.id)
    if tasks.task_seconds > _SHORT or not context.job_cgroups.cgroups:
        return []
    if tasks.lease_pause:
        tasks.lease_pause -= 1
        return []
    most = min(math.ceil(_SURPLUS * LASTS / max(tasks.task_seconds, 1e-4)), MOST_TASKS, tasks.left // slots)
    is_worth_it = most >= _LEAST_TASKS and can_be_leased(first, context.store.ledger.spec(first.id))
    return tasks.next_in_line(most) if is_worth_it else []


def note_end(tasks: SweepTasks, ended: Status, seconds: float, had_lease: bool, has_moved: bool) -> None:
    """Takes an attempt's length as that of its sweep's tasks, unless a lease has measured more of them.

    ``seconds`` leaves out the wait for the daemon, since a daemon that falls behind is when leases are needed most.
    """
    if had_lease and not has_moved and ended.state is State.COMPLETED and seconds <= _SHORT:
        note_trouble(tasks)  # if no task completes plainly, each lease only adds the fork of a runner
    if ended.state is not State.COMPLETED and not has_moved:
        tasks.task_seconds = math.inf
    elif seconds > _SHORT or not has_moved:
        tasks.task_seconds = seconds


def note_trouble(tasks: SweepTasks) -> None:
    """Gives a sweep no leases for a while, since one was of no use."""
    tasks.lease_pause = _PAUSE_AFTER_TROUBLE


def as_completed(first: Status) -> Status:
    return transition(first, _completion(first))[0]


def _completion(first: Status) -> Change:
    """The change that ends a task which has completed plainly."""
    ending = Ending(time.time(), 0, None, 0.0, 1, "", False, 0, "")
    verdict = protocol.RETURNED if first.kind == "function" else None
    return conclude(first, Record(ending=ending, verdict=verdict), rebooted=False, seen=Usage())


def fold(
    context: Context, first: Status, start: Change, leased: Sequence[int], steps: Sequence[Step], is_adopted: bool
) -> None:
    """Completes a task for each step, from the lease's first on, and starts the one that comes after them.

    The runner's status files are not synced, so those of an adopted lease may have gone in a power cut.
    """
    store, completion = context.store, _completion(first)
    began = round(seconds_of(first.started or timestamp()) * 1000)
    times = list(_in_order((step.time for step in steps), began, round(time.time() * 1000)))
    are_files_true = not is_adopted and times == [step.time for step in steps]
    stamps = list(map(stamp, times))
    starts = [start._replace(fields={"started": at, "allocation": first.allocation}) for at in stamps]
    ends = [
        completion._replace(fields={"exit_code": 0, "ended": at, "usage": Usage(step.cpu / 1000, step.peak_mem)})
        for at, step in zip(stamps, steps, strict=True)
    ]
    # The runner writes a task's status.json before it starts the next, so only the last one's is in doubt.
    runs = [
        LeasedRun(number, starts[place], ends[place + 1], is_written=are_files_true and place + 2 < len(steps))
        for place, number in enumerate(leased[: len(steps) - 1])
    ]
    store.apply_runs(first.id, [*runs, LeasedRun(leased[len(steps) - 1], starts[-1])])
    store.apply(first.key, ends[0])
    since = times[0] if len(times) > 1 else began  # the first task's time includes the setting up
    store.sweep_tasks(first.id).task_seconds = (times[-1] - since) / 1000 / max(1, len(times) - 1)


def ends_in(tasks: Sequence[int], steps: Sequence[Step], started: str | None) -> dict[int, dict[str, Any]]:
    """For a rebuild, the times and the usage of each task that a step has completed. ``started`` is the first's."""
    began = round(seconds_of(started or timestamp()) * 1000)
    stamps = list(map(stamp, [began, *_in_order((step.time for step in steps), began, round(time.time() * 1000))]))
    return {
        task: {"started": stamps[place], "ended": stamps[place + 1], "usage": Usage(step.cpu / 1000, step.peak_mem)}
        for place, (task, step) in enumerate(zip(tasks, steps, strict=False))
    }


def _in_order(times: Iterator[int], earliest: int, latest: int) -> Iterator[int]:
    for at in times:
        yield (earliest := max(earliest, min(at, latest)))


def lose(context: Context, first: Status, start: Change, leased: Sequence[int]) -> None:
    """Ends the tasks of a lease whose record is gone, since any of them may have run."""
    start = start._replace(fields={"started": first.started, "allocation": first.allocation})
    context.store.apply_runs(first.id, [LeasedRun(number, start) for number in leased])
    for task in (context.store.live[Key(first.id, number)] for number in leased):
        lost = conclude(task, Record(), rebooted=False, seen=Usage())
        context.store.apply(task.key, lost, *next_attempt(context, task, transition(task, lost)[0]))
