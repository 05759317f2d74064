"""A sweep's tasks, and its status as the sum of theirs.

A task gets a status of its own only when something happens to it: it starts, or its owner names it. Until then it is
**untouched**, and shares one state with the rest. So accepting, holding or killing a million tasks is one change.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from spooler.daemon.running.outcome import STOPPING
from spooler.model.states import FAILURES, State
from spooler.model.status import IN_LINE, ON_HOLD, Status, Usage, timestamp
from spooler.model.sweep import EACH, Shape
from spooler.model.units import plural

_NO_TASKS = {state.value: 0 for state in State}
_LONGEST_COMMAND = 2000


@lru_cache(maxsize=16)
def _if_short(command: tuple[str, ...] | str | None) -> tuple[str, ...] | str | None:
    """Each task's row and status.json would hold it once more."""
    return command if len(str(command)) <= _LONGEST_COMMAND else None


class UntouchedTasks(NamedTuple):
    """The untouched tasks."""

    state: str = State.QUEUED
    code: str = "queue"
    reason: str = IN_LINE
    first: int = 0
    """No task below this number is among them."""


class SweepTasks:
    def __init__(self, shape: Shape, rest: UntouchedTasks, touched: set[int], line: Callable[[int], str]) -> None:
        self.shape = shape
        self.rest = rest
        self.live: set[int] = set()
        """The tasks that have a status of their own and have not ended."""
        self.followed: dict[str, str] | None = None
        """Kept for the next task's start."""
        self._touched = touched
        """From ``rest.first`` on."""
        self._line = line

    def _place(self, start: int) -> int:
        """An array that has gaps is a tuple, so a slice from here to its end would be a copy."""
        return bisect.bisect_left(self.shape.numbers, start)

    def numbers_from(self, start: int, most: int) -> Sequence[int]:
        place = self._place(start)
        return self.shape.numbers[place : place + most]

    def count_from(self, start: int) -> int:
        return len(self.shape.numbers) - self._place(start)

    @property
    def left(self) -> int:
        return self.count_from(self.rest.first) - len(self._touched)

    def is_untouched(self, number: int) -> bool:
        return number >= self.rest.first and number not in self._touched and number in self.numbers_from(number, 1)

    def in_line(self, sweep: Status) -> Iterator[Status]:
        numbers = self.shape.numbers
        ahead = map(numbers.__getitem__, range(self._place(self.rest.first), len(numbers)))
        return (self.untouched(sweep, number) for number in ahead if number not in self._touched)

    def untouched(self, sweep: Status, number: int) -> Status:
        line, values = self.shape.values(number)
        state = State(self.rest.state)
        return sweep._replace(
            state=state,
            reason_code=self.rest.code,
            reason=self.rest.reason,
            attempt=1,
            started=None,
            ended=sweep.ended if state.is_final else None,
            usage=Usage(),
            command=_if_short(sweep.command),
            notes=(),
            after=(),
            after_any=(),
            tasks=None,
            task=number,
            inputs=({EACH: self._line(line)} if self.shape.lines else {}) | values or None,
        )

    def count(self, sweep: Status, before: Status | None, task: Status) -> Status:
        """The sweep after this change to one of its tasks."""
        assert before and task.task is not None
        if self.is_untouched(task.task):
            self._touched.add(task.task)
            while (first := self.numbers_from(self.rest.first, 1)) and first[0] in self._touched:
                self._touched.remove(first[0])
                self.rest = self.rest._replace(first=first[0] + 1)
        usage = sweep.usage
        if task.state.is_final and task.usage != Usage():
            cpu_seconds = round((usage.cpu_seconds or 0) + (task.usage.cpu_seconds or 0), 3)
            usage = Usage(cpu_seconds, max(usage.peak_mem or 0, task.usage.peak_mem or 0) or None)
        if before.state.is_final and self.rest.state == State.CANCELLED:  # a retry, so it is no longer being stopped
            sweep = sweep._replace(reason_code="queue")
        sweep = sweep._replace(usage=usage, started=(not sweep.state.is_final and sweep.started) or task.started)
        return self._summed(sweep, before.state, task.state, 1)

    def move_rest(self, sweep: Status, state: State, code: str, reason: str, is_kill: bool) -> Status:
        before, self.rest = self.rest.state, UntouchedTasks(state, code, reason, self.rest.first)
        sweep = sweep._replace(reason_code=STOPPING if is_kill else code, reason=reason)
        return self._summed(sweep._replace(started=None) if sweep.state.is_final else sweep, before, state, self.left)

    def _summed(self, sweep: Status, before: str, after: str, moved: int) -> Status:
        counts = {**_NO_TASKS, **(sweep.tasks or {})}
        counts[before] -= moved
        counts[after] += moved
        state, code, reason = self._standing(sweep, counts)
        return sweep._replace(
            state=state,
            reason_code=code,
            reason=reason,
            attempt=sweep.attempt + (sweep.state.is_final and not state.is_final),
            ended=timestamp() if state.is_final else None,
            tasks={name: count for name, count in counts.items() if count},
        )

    def _standing(self, sweep: Status, counts: dict[str, int]) -> tuple[State, str, str]:
        total, was_killed = sum(counts.values()), self.rest.state == State.CANCELLED
        if counts[State.RUNNING]:
            is_stopping = was_killed and sweep.reason_code == STOPPING
            return (State.RUNNING, STOPPING, "stopping") if is_stopping else (State.RUNNING, "running", "running")
        if counts[State.QUEUED]:
            is_known = sweep.state is State.QUEUED and sweep.reason_code != STOPPING
            return (State.QUEUED, sweep.reason_code, sweep.reason) if is_known else (State.QUEUED, "queue", IN_LINE)
        if counts[State.HELD]:
            return State.HELD, "held", ON_HOLD
        if counts[State.COMPLETED] == total:
            return State.COMPLETED, "tasks", f"all {total} tasks completed" if total > 1 else "its task completed"
        if was_killed and counts[State.CANCELLED]:
            return State.CANCELLED, self.rest.code, self.rest.reason
        how = ", ".join(f"{counts[state]} {state}" for state in State if counts[state] and state != State.COMPLETED)
        reason = f"{total - counts[State.COMPLETED]} of {plural(total, 'task')} did not complete: {how}"
        return State.FAILED if any(counts[state] for state in FAILURES) else State.CANCELLED, "tasks", reason
