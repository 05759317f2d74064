"""Infers the state of a sweep and its tasks, for a rebuild. It does no I/O.

Only a task that has started has a folder. For the others, the only evidence is the counts in the sweep's status.json,
and the rule that tasks start in order, except within the range that leases have.
"""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from spooler.daemon.recovery.folder import FolderEvidence
from spooler.daemon.recovery.job_state import AdmissionResult, RecordEvidence, infer_status, with_step
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.sweep_tasks import SweepTasks, UntouchedTasks
from spooler.model.errors import SpoolError
from spooler.model.events import IN_LINE, ON_HOLD, restored
from spooler.model.options import Options
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, Usage
from spooler.model.sweep import EACH, MAX_TASKS, Shape

CHANGED = "its tasks are no longer those that it was accepted with; submit it anew"

_UNSTARTED = (State.QUEUED, State.HELD, State.CANCELLED)
_LOST = UntouchedTasks(State.LOST, ReasonCode.REBUILT, "the ledger was rebuilt, and nothing tells whether it ran")
_MIXED = "the ledger was rebuilt, and nothing tells which tasks were held or cancelled; spoolctl release runs them all"
_RESTS = {
    State.QUEUED: UntouchedTasks(State.QUEUED, ReasonCode.QUEUE, IN_LINE),
    State.HELD: UntouchedTasks(State.HELD, ReasonCode.HELD, ON_HOLD),
    State.CANCELLED: UntouchedTasks(State.CANCELLED, ReasonCode.CANCELLED, "cancelled"),
}


class SweepEvidence(NamedTuple):
    """All that a rebuild has found of one sweep."""

    saved: Status | None
    """The sweep's own status.json."""
    tasks: Mapping[int, FolderEvidence]
    """The evidence for every task that has a folder or a record."""
    records: Mapping[int, RecordEvidence]
    spare_rows: int
    """How many rows may still be made for tasks that have neither."""
    leased: range

    @property
    def counts(self) -> Counter[str]:
        return Counter(self.saved.tasks if self.saved else None)

    def fits(self, spec: JobSpec) -> bool:
        """Whether the spec still describes these tasks.

        It does not if the options or the list have changed, so that a number may no longer mean the same work.
        """
        if not spec.options.is_sweep:
            return False
        try:
            sweep_tasks = _tasks_of(spec)
        except SpoolError:
            return False
        total, possible = self.counts.total(), sweep_tasks.left
        if self.saved and (total > possible if spec.options.has_auto_chunks else total != possible):
            return False
        for number, evidence in self.tasks.items():
            if not sweep_tasks.is_untouched(number):
                return False
            line, values = sweep_tasks.shape.values(number)
            inputs = ({EACH: spec.lines[line]} if spec.lines else {}) | values
            if evidence.saved and inputs != (evidence.saved.inputs or {}):
                return False
        return True

    @property
    def grown_length(self) -> int:
        """How many tasks a sweep with ``chunksize = "auto"`` has got. Its status.json may lag behind their folders."""
        has_untouched = not self.saved or (self.saved.growing and not self.saved.state.is_final)
        return max(self.counts.total(), max(self.tasks, default=-1) + 1 + bool(has_untouched))

    def stand_in(self, spec: JobSpec) -> JobSpec:
        """Returns a spec that only numbers the tasks and cannot run, to replace one that does not fit."""
        first = min(self.tasks, default=0)
        last = min(max(first + self.counts.total() - 1, *self.tasks, 0), MAX_TASKS - 1)
        return replace(spec, options=Options(array=f"{first}-{last}"), lines=(), obstacle=spec.obstacle or CHANGED)


def _tasks_of(spec: JobSpec, length: int | None = None) -> SweepTasks:
    shape = Shape.of(spec.options.array, spec.options.param, len(spec.lines))
    return SweepTasks(shape, UntouchedTasks(length=length), set(), spec.lines.__getitem__)


def infer_sweep(
    fresh: Status, spec: JobSpec, found: SweepEvidence, admission: AdmissionResult
) -> tuple[Status, UntouchedTasks, list[Status]]:
    """Returns the sweep's status, the state of its untouched tasks, and the tasks that get a row."""
    sweep_tasks, saved = _tasks_of(spec, found.grown_length if spec.options.has_auto_chunks else None), found.saved
    growing = (not saved or saved.growing) and sweep_tasks.left < _tasks_of(spec).left
    fresh = fresh._replace(tasks={State.QUEUED.value: sweep_tasks.left}, growing=None)
    tasks = []
    leases = {number: record for record in found.records.values() for number in record.completed}
    for number, evidence in found.tasks.items():
        task = sweep_tasks.untouched(fresh, number)
        if spec.obstacle and evidence.saved:
            task = task._replace(inputs=evidence.saved.inputs)
        if number in leases:
            evidence = with_step(evidence, task, leases[number])
        tasks.append(infer_status(task, evidence, found.records.get(number), admission))
    rest, others = _without_folders(sweep_tasks, found)
    for number, (state, code, reason, *_) in others.items():
        tasks.append(restored(sweep_tasks.untouched(fresh, number), State(state), code, reason))
    if admission.refusal and not State(rest.state).is_final:
        rest = UntouchedTasks(State.CANCELLED, admission.refusal.code, str(admission.refusal))
    elif admission.doubt and rest.state == State.QUEUED:
        rest = UntouchedTasks(State.HELD, ReasonCode.REBUILT, admission.doubt)
    elif saved and saved.state is State.CANCELLED and rest.state == State.CANCELLED:
        # The code is kept, since the retry of a dependency goes by it.
        rest = UntouchedTasks(State.CANCELLED, saved.reason_code, saved.reason)
    elif len(tasks) == sweep_tasks.left:  # none is untouched, and a held state here would hold the tasks' retries
        rest = rest if rest.state == State.CANCELLED else UntouchedTasks()

    sweep = sweep_tasks.move_untouched(fresh, rest)
    for task in sorted(tasks, key=lambda task: task.key):
        used = task.usage if task.state.is_final else Usage()
        sweep = sweep_tasks.count(sweep, sweep_tasks.untouched(sweep, task.key.task), task, used)
    if saved and saved.state.is_final and (saved.state, saved.tasks) == (sweep.state, sweep.tasks):
        sweep = sweep._replace(reason_code=saved.reason_code, reason=saved.reason, ended=saved.ended, usage=saved.usage)
    elif sweep.state is State.HELD and rest.code == ReasonCode.REBUILT:
        sweep = sweep._replace(reason_code=rest.code, reason=rest.reason)
    started = (saved and saved.started) or min(filter(None, (task.started for task in tasks)), default=None)
    sweep = sweep._replace(attempt=saved.attempt if saved else 1, started=started, growing=bool(growing) or None)
    return sweep, sweep_tasks.rest, tasks


def _without_folders(sweep_tasks: SweepTasks, found: SweepEvidence) -> tuple[UntouchedTasks, dict[int, UntouchedTasks]]:
    """The state that the tasks without a folder share, and those among them that have another."""
    if found.saved and found.saved.state is State.COMPLETED:  # its owner has tidied up
        return UntouchedTasks(State.COMPLETED, ReasonCode.REBUILT, "completed; its folder is gone"), {}
    absent = sweep_tasks.left - len(found.tasks)
    seen = Counter[str](evidence.saved.state for evidence in found.tasks.values() if evidence.saved)
    waiting = {state: count for state in _UNSTARTED if (count := found.counts[state] - seen[state]) > 0}
    if not waiting:
        return _LOST, {}
    passed_over = sweep_tasks.left - sweep_tasks.count_from(max(found.tasks, default=0)) - max(0, len(found.tasks) - 1)
    unexplained = max(0, absent - sum(waiting.values()))
    (state, *aside) = waiting
    numbers = (number for number in sweep_tasks.shape.numbers if number not in found.tasks)
    if not aside and not unexplained and found.leased:
        start, stop = found.leased.start, min(found.leased.stop, max(found.tasks, default=0))
        in_leases = max(0, sweep_tasks.count_from(start) - sweep_tasks.count_from(stop))
        passed_over -= in_leases - sum(start <= number < stop for number in found.tasks)
        numbers = (number for number in numbers if number not in found.leased)
    if not aside:
        is_in_order = state is State.QUEUED  # so one that was passed over has run, and the counts lag
        rest, other, count = _RESTS[state], _LOST, max(unexplained, passed_over) if unexplained or is_in_order else 0
    elif state is State.QUEUED and len(aside) == 1 and not unexplained and waiting[aside[0]] == passed_over:
        rest, other, count = _RESTS[state], _RESTS[aside[0]], passed_over
    else:
        rest, other, count = (
            UntouchedTasks(State.HELD, ReasonCode.REBUILT, _MIXED),
            _LOST,
            unexplained and max(unexplained, passed_over),
        )
    if count > found.spare_rows:
        return _LOST, {}
    return rest, dict.fromkeys(itertools.islice(numbers, count), other)
