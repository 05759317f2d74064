"""What a rebuild makes of a sweep. No I/O.

Only a task that has started has a folder. Of the others there are just the counts in the sweep's status.json, and the
rule that tasks start in order.
"""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from spooler.daemon.recovery.folder import Remains
from spooler.daemon.recovery.job_state import REBUILT, Ruling, Trace, fate_of
from spooler.daemon.store.job_spec import Plan
from spooler.daemon.store.sweep_tasks import Rest, Roster
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.states import State
from spooler.model.status import IN_LINE, ON_HOLD, Status, timestamp
from spooler.model.sweep import EACH, MAX_TASKS, Shape

CHANGED = "its tasks are no longer those that it was accepted with; submit it anew"

_UNSTARTED = (State.QUEUED, State.HELD, State.CANCELLED)
_LOST = Rest(State.LOST, REBUILT, "the ledger was rebuilt, and nothing tells whether it ran")
_MIXED = "the ledger was rebuilt, and nothing tells which tasks were held or cancelled; spoolctl release runs them all"
_RESTS = {
    State.QUEUED: Rest(State.QUEUED, "queue", IN_LINE),
    State.HELD: Rest(State.HELD, "held", ON_HOLD),
    State.CANCELLED: Rest(State.CANCELLED, "cancelled", "cancelled"),
}


class Found(NamedTuple):
    claim: Status | None
    """The sweep's own status.json."""
    tasks: Mapping[int, Remains]
    """Of every task that has a folder or a record."""
    traces: Mapping[int, Trace]
    spare_rows: int
    """For tasks that have neither."""

    @property
    def counts(self) -> Counter[str]:
        return Counter(self.claim.tasks if self.claim else None)

    def fits(self, plan: Plan) -> bool:
        """False if the options or the list have changed, so that a number may no longer mean the same work."""
        if not plan.options.is_sweep:
            return False
        try:
            roster = _roster(plan)
        except SpoolError:
            return False
        if self.claim and self.counts.total() != roster.left:
            return False
        for number, remains in self.tasks.items():
            if not roster.is_untouched(number):
                return False
            line, values = roster.shape.values(number)
            inputs = ({EACH: plan.lines[line]} if plan.lines else {}) | values
            if remains.claim and inputs != (remains.claim.inputs or {}):
                return False
        return True

    def stand_in(self, plan: Plan) -> Plan:
        """A plan that only numbers the tasks, for one that does not fit."""
        first = min(self.tasks, default=0)
        last = min(max(first + self.counts.total() - 1, *self.tasks, 0), MAX_TASKS - 1)
        return replace(plan, options=Options(array=f"{first}-{last}"), lines=(), obstacle=plan.obstacle or CHANGED)


def _roster(plan: Plan) -> Roster:
    shape = Shape.of(plan.options.array, plan.options.param, len(plan.lines))
    return Roster(shape, Rest(), set(), plan.lines.__getitem__)


def recount(fresh: Status, plan: Plan, found: Found, ruling: Ruling) -> tuple[Status, Rest, list[Status]]:
    """The sweep, its untouched tasks, and those that get a row."""
    roster, claim = _roster(plan), found.claim
    fresh = fresh._replace(tasks={State.QUEUED.value: roster.left})
    tasks = []
    for number, remains in found.tasks.items():
        task = roster.untouched(fresh, number)
        if plan.obstacle and remains.claim:
            task = task._replace(inputs=remains.claim.inputs)
        tasks.append(fate_of(task, remains, found.traces.get(number), ruling))
    rest, others = _without_folders(roster, found)
    for number, (state, code, reason, _) in others.items():
        ended = timestamp() if State(state).is_final else None
        task = roster.untouched(fresh, number)
        tasks.append(task._replace(state=State(state), reason_code=code, reason=reason, ended=ended))
    if ruling.refusal and not State(rest.state).is_final:
        rest = Rest(State.CANCELLED, ruling.refusal.code, str(ruling.refusal))
    elif ruling.doubt and rest.state == State.QUEUED:
        rest = Rest(State.HELD, REBUILT, ruling.doubt)
    elif claim and claim.state is State.CANCELLED and rest.state == State.CANCELLED:
        rest = Rest(State.CANCELLED, claim.reason_code, claim.reason)  # a retry of what it follows goes by the code
    elif len(tasks) == roster.left:  # a held rest would hold the retries of the others
        rest = rest if rest.state == State.CANCELLED else Rest()

    sweep = roster.move_rest(fresh, State(rest.state), rest.code, rest.reason, is_kill=False)
    for task in sorted(tasks, key=lambda task: task.key):
        sweep = roster.count(sweep, roster.untouched(sweep, task.key.task), task)
    if claim and claim.state.is_final and (claim.state, claim.tasks) == (sweep.state, sweep.tasks):
        sweep = sweep._replace(reason_code=claim.reason_code, reason=claim.reason, ended=claim.ended, usage=claim.usage)
    elif sweep.state is State.HELD and rest.code == REBUILT:
        sweep = sweep._replace(reason_code=rest.code, reason=rest.reason)
    started = (claim and claim.started) or min(filter(None, (task.started for task in tasks)), default=None)
    return sweep._replace(attempt=claim.attempt if claim else 1, started=started), roster.rest, tasks


def _without_folders(roster: Roster, found: Found) -> tuple[Rest, dict[int, Rest]]:
    """The state that the tasks without a folder share, and those among them that have another."""
    if found.claim and found.claim.state is State.COMPLETED:  # its owner has tidied up
        return Rest(State.COMPLETED, REBUILT, "completed; its folder is gone"), {}
    absent = roster.left - len(found.tasks)
    seen = Counter[str](remains.claim.state for remains in found.tasks.values() if remains.claim)
    waiting = {state: count for state in _UNSTARTED if (count := found.counts[state] - seen[state]) > 0}
    if not waiting:
        return _LOST, {}
    passed_over = roster.left - roster.count_from(max(found.tasks, default=0)) - max(0, len(found.tasks) - 1)
    unexplained = max(0, absent - sum(waiting.values()))
    (state, *aside) = waiting
    if not aside:
        is_in_order = state is State.QUEUED  # so one that was passed over has run, and the counts lag
        rest, other, count = _RESTS[state], _LOST, max(unexplained, passed_over) if unexplained or is_in_order else 0
    elif state is State.QUEUED and len(aside) == 1 and not unexplained and waiting[aside[0]] == passed_over:
        rest, other, count = _RESTS[state], _RESTS[aside[0]], passed_over
    else:
        rest, other, count = Rest(State.HELD, REBUILT, _MIXED), _LOST, unexplained and max(unexplained, passed_over)
    if count > found.spare_rows:
        return _LOST, {}
    numbers = (number for number in roster.shape.numbers if number not in found.tasks)
    return rest, dict.fromkeys(itertools.islice(numbers, count), other)
