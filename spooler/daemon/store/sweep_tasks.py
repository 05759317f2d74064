"""A sweep's tasks, and its status as the sum of theirs.

A task gets a status of its own only when something happens to it: it starts, or its owner names it. Until then it is
**untouched**, and shares one state with the rest. So accepting, holding or killing a million tasks is one change.

A sweep with ``chunksize = "auto"`` is **growing**: it starts with one task, and gets another whenever its last
untouched one is touched, until a task reports that no call is left. So it cannot complete while a call is unmade. Its
``array`` has a number for each call, which is the most tasks that it can need.
"""

import bisect
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from spooler.model.directory import Directory
from spooler.model.events import (
    HELD,
    IN_LINE,
    ON_ADMINS_HOLD,
    QUEUED,
    RUNNING,
    STOPPING,
    UNTOUCHED_TRANSITIONS,
    Change,
    Event,
)
from spooler.model.states import FAILURES, WAITING, ReasonCode, State
from spooler.model.status import Status, Usage, timestamp
from spooler.model.sweep import EACH, Shape, spans_of
from spooler.model.units import plural

_NO_TASKS = {state.value: 0 for state in State}
_LONGEST_COMMAND = 2000
_MOST_WITHOUT_A_CALL = 20
"""After so many attempts in a row have failed before their first call, a growing sweep gets no more tasks until one
makes a call or is retried. If its imports need more than its ``mem``, it would otherwise fail once for each call."""


@lru_cache(maxsize=16)
def _if_short(command: tuple[str, ...] | str | None) -> tuple[str, ...] | str | None:
    """Leaves out a long command, which each task's row and status.json would hold once more."""
    return command if len(str(command)) <= _LONGEST_COMMAND else None


class UntouchedTasks(NamedTuple):
    """The state and the reason that a sweep's untouched tasks share. The ledger keeps it as a JSON list."""

    state: str = State.QUEUED
    code: str = ReasonCode.QUEUE
    reason: str = IN_LINE
    first: int = 0
    """No task below this number is untouched."""
    length: int | None = None
    """How many tasks the sweep has so far, if it is growing or once was."""
    leases: Sequence[Sequence[int]] = ()
    """For each lease, the running task that it came with, and then the untouched tasks that may follow that one."""

    @classmethod
    def of_new(cls, sweep: Status) -> "UntouchedTasks":
        return cls(sweep.state, sweep.reason_code, sweep.reason, length=1 if sweep.growing else None)


class LeasedRun(NamedTuple):
    """The start of a leased task, and its end if it has had one."""

    task: int
    start: Change
    end: Change | None = None
    is_written: bool = False
    """Whether its status.json says all that already."""


class SweepTasks:
    """Knows which of one sweep's tasks are untouched, and works out the sweep's status when a task changes."""

    def __init__(self, shape: Shape, rest: UntouchedTasks, touched: set[int], line: Callable[[int], str]) -> None:
        self._possible = shape.numbers
        self.shape = shape if rest.length is None else shape._replace(numbers=shape.numbers[: rest.length])
        self.rest = rest
        self.live: set[int] = set()
        """The tasks that have a status of their own and have not ended."""
        self.dependency_folders: dict[str, str] | None = None
        """Where the results of the sweep's dependencies are, kept from one task's start to the next."""
        self.task_seconds = math.inf
        """How long its latest tasks took, if they completed."""
        self.lease_pause = 0
        """How many tasks are to start by themselves before the next lease."""
        self._leased = {number for lease in rest.leases for number in lease[1:]}
        self._touched = touched
        """The tasks from ``rest.first`` on that have a status of their own."""
        self._line = line
        self._failed_without_a_call = 0

    def _index(self, start: int) -> int:
        """The index of the first task from this number on. Slicing from there would copy an array that has gaps."""
        return bisect.bisect_left(self.shape.numbers, start)

    def numbers_from(self, start: int, most: int) -> Sequence[int]:
        index = self._index(start)
        return self.shape.numbers[index : index + most]

    def count_from(self, start: int) -> int:
        return len(self.shape.numbers) - self._index(start)

    @property
    def left(self) -> int:
        """How many tasks are untouched."""
        return self.count_from(self.rest.first) - len(self._touched)

    @property
    def has_queued(self) -> bool:
        return self.rest.state == State.QUEUED and self.left > 0

    def is_untouched(self, number: int) -> bool:
        return number >= self.rest.first and number not in self._touched and number in self.numbers_from(number, 1)

    def untouched_spans(self, start: int, stop: int | None) -> list[range]:
        """The numbers of the untouched tasks from ``start`` up to ``stop``."""
        numbers, spans = self.shape.numbers, []
        first, last = self._index(max(start, self.rest.first)), len(numbers) if stop is None else self._index(stop)
        for end in (*(index for index in map(self._index, sorted(self._touched)) if first <= index < last), last):
            spans += spans_of(numbers[first:end])
            first = end + 1
        return spans

    def _numbers_in_line(self, numbers: Sequence[int]) -> Iterator[int]:
        ahead = map(numbers.__getitem__, range(self._index(self.rest.first), len(numbers)))
        return itertools.filterfalse(
            self._leased.__contains__, itertools.filterfalse(self._touched.__contains__, ahead)
        )

    def in_line(self, sweep: Status) -> Iterator[Status]:
        """The untouched tasks. Those that a growing sweep may still get follow, so that it can fill every free slot."""
        numbers = self._possible if self._may_grow(sweep) else self.shape.numbers
        return (self.untouched(sweep, number) for number in self._numbers_in_line(numbers))

    def next_in_line(self, most: int) -> list[int]:
        """The tasks for a new lease. A growing sweep has none, since its untouched task may be skipped at any time."""
        return [] if self.rest.length else list(itertools.islice(self._numbers_in_line(self.shape.numbers), most))

    def leased_with(self, first: int) -> Sequence[int]:
        return next((lease[1:] for lease in self.rest.leases if lease[0] == first), ())

    @property
    def last_taken(self) -> int:
        """The highest number of a task that is leased, or has a status of its own while an earlier one has none."""
        return max(max(self._touched, default=0), max(self._leased, default=0))

    def set_lease(self, first: int, leased: Sequence[int]) -> None:
        """Takes these tasks out of the line, to follow a running one. Those that were to follow it go back in."""
        self._leased.difference_update(self.leased_with(first))
        self._leased.update(leased)
        others = [lease for lease in self.rest.leases if lease[0] != first]
        self.rest = self.rest._replace(leases=[*others, (first, *leased)] if leased else others)

    def inputs_of(self, number: int) -> Mapping[str, str] | None:
        if not self.shape.lines and not self.shape.param:
            return None
        line, values = self.shape.values(number)
        return ({EACH: self._line(line)} if self.shape.lines else {}) | values

    def as_leased(self, sweep: Status, numbers: Sequence[int]) -> list[Status]:
        """These untouched tasks as they were at their lease: queued, whatever has become of the others since."""
        model = self.untouched(sweep, numbers[0])._replace(state=State.QUEUED, ended=None)
        return [model._replace(task=number, inputs=self.inputs_of(number)) for number in numbers]

    def untouched(self, sweep: Status, number: int) -> Status:
        """The status that an untouched task is shown with."""
        state, inputs, cwd = State(self.rest.state), self.inputs_of(number), sweep.cwd
        if sweep.task_directory:
            cwd = os.path.normpath(Directory(*sweep.task_directory).of(sweep.id, number, inputs))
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
            growing=None,
            task=number,
            inputs=inputs,
            task_directory=None,
            cwd=cwd,
            renamed_from=None,
            on_end=None,
            locked_by=None,  # the sweep's lock holds for its tasks
        )

    def count(self, sweep: Status, before: Status, task: Status, used: Usage) -> Status:
        """The sweep's status after a change to one of its tasks. ``used`` is that of an attempt that has just ended."""
        assert task.task is not None
        if self.is_untouched(task.task):
            self._touch([task.task])
        usage = sweep.usage if used == Usage() else sweep.usage.plus(used)
        if before.state.is_final and self.rest.state == State.CANCELLED:  # a retry, so it is no longer being stopped
            sweep = sweep._replace(reason_code=ReasonCode.QUEUE)
        sweep = sweep._replace(usage=usage, started=(not sweep.state.is_final and sweep.started) or task.started)
        if sweep.growing:
            sweep = self._after_task_of_growing(sweep, before, task)
        return self._summed(sweep, before.state, task.state, 1)

    def _after_task_of_growing(self, sweep: Status, before: Status, task: Status) -> Status:
        """Ends the sweep's growth if the task has found no call left, and otherwise sees that one is untouched."""
        if task.reason_code == ReasonCode.NO_CALLS_LEFT:
            return sweep._replace(growing=None)
        if before.state.is_final:  # its owner has retried it
            self._failed_without_a_call = 0
        return sweep if self.left or not self._may_grow(sweep) else self.grown_to(sweep, len(self.shape.numbers) + 1)

    def note_attempt(self, has_made_a_call: bool) -> None:
        """Takes in an attempt of a growing sweep's task that has completed or failed. Call it before ``count``."""
        self._failed_without_a_call = 0 if has_made_a_call else self._failed_without_a_call + 1

    def _may_grow(self, sweep: Status) -> bool:
        return bool(sweep.growing) and self._failed_without_a_call < _MOST_WITHOUT_A_CALL

    def grown_to(self, sweep: Status, length: int) -> Status:
        """Adds untouched tasks until the sweep has so many, and returns it with those in its counts."""
        numbers, counts = self._possible[:length], Counter(sweep.tasks)
        counts[self.rest.state] += len(numbers) - len(self.shape.numbers)
        self.shape, self.rest = self.shape._replace(numbers=numbers), self.rest._replace(length=len(numbers))
        return sweep._replace(tasks=dict(counts), growing=sweep.growing if length < len(self._possible) else None)

    def to_skip(self, ended: Status) -> int | None:
        """The task that need not start, if this one has found no call left. It might wait long for a slot."""
        if ended.reason_code != ReasonCode.NO_CALLS_LEFT or self.rest.length is None or self.rest.state not in WAITING:
            return None
        return last if self.is_untouched(last := self.shape.numbers[-1]) else None

    def count_leased(self, sweep: Status, tasks: Sequence[Status]) -> Status:
        """The sweep's status after these untouched tasks have started, and perhaps ended."""
        self._touch(task.key.task for task in tasks)
        used = [task.usage for task in tasks if task.state.is_final]
        if used:
            cpu_seconds, peak = sum(each.cpu_seconds or 0 for each in used), max(each.peak_mem or 0 for each in used)
            sweep = sweep._replace(usage=sweep.usage.plus(Usage(cpu_seconds, peak)))
        for state, count in Counter(task.state for task in tasks).items():
            sweep = self._summed(sweep, self.rest.state, state, count)
        return sweep

    def _touch(self, untouched: Iterable[int]) -> None:
        self._touched.update(untouched)
        numbers, first = self.shape.numbers, self.rest.first
        for number in map(numbers.__getitem__, range(self._index(first), len(numbers))):
            if number not in self._touched:
                break
            self._touched.remove(number)
            first = number + 1
        self.rest = self.rest._replace(first=first)

    def apply(self, sweep: Status, change: Change) -> Status:
        """The sweep's status after a change to its untouched tasks, which stay as they are if it is not for them."""
        sweep = sweep._replace(**change.fields)
        if change.event is Event.UPDATE:
            return sweep
        if target := UNTOUCHED_TRANSITIONS.get((State(self.rest.state), change.event)):
            code, reason = change.code or target.code, change.reason or target.reason
            assert code and reason
            sweep = self.move_untouched(sweep, UntouchedTasks(target.state, code, reason), change.event is Event.KILL)
        return sweep

    def move_untouched(self, sweep: Status, to: UntouchedTasks, is_kill: bool = False) -> Status:
        before, self.rest = self.rest.state, self.rest._replace(state=to.state, code=to.code, reason=to.reason)
        sweep = sweep._replace(reason_code=ReasonCode.STOPPING if is_kill else to.code, reason=to.reason)
        sweep = sweep._replace(started=None) if sweep.state.is_final else sweep
        return self._summed(sweep, before, to.state, self.left)

    def _summed(self, sweep: Status, before: str, after: str, moved: int) -> Status:
        counts = {**_NO_TASKS, **(sweep.tasks or {})}
        counts[before] -= moved
        counts[after] += moved
        state, code, reason = self._state_from(sweep, counts)
        assert code and reason is not None
        return sweep._replace(
            state=state,
            reason_code=code,
            reason=reason,
            attempt=sweep.attempt + (sweep.state.is_final and not state.is_final),
            ended=timestamp() if state.is_final else None,
            tasks={name: count for name, count in counts.items() if count},
        )

    def _state_from(self, sweep: Status, counts: dict[str, int]) -> tuple[State, str | None, str | None]:
        """The state, the reason code and the reason of a sweep whose tasks are in these states."""
        total, was_killed = sum(counts.values()), self.rest.state == State.CANCELLED
        is_stopping = sweep.reason_code == ReasonCode.STOPPING
        if counts[State.RUNNING]:
            return STOPPING if was_killed and is_stopping else RUNNING
        if counts[State.QUEUED]:
            has_reason = sweep.state is State.QUEUED and not is_stopping
            return (State.QUEUED, sweep.reason_code, sweep.reason) if has_reason else QUEUED
        if counts[State.HELD]:
            return (State.HELD, ReasonCode.HELD, ON_ADMINS_HOLD) if sweep.locked_by else HELD
        if counts[State.COMPLETED] == total:
            return (
                State.COMPLETED,
                ReasonCode.TASKS,
                f"all {total} tasks completed" if total > 1 else "its task completed",
            )
        if was_killed and counts[State.CANCELLED]:
            return State.CANCELLED, self.rest.code, self.rest.reason
        others = [state for state in State if counts[state] and state != State.COMPLETED]
        how = ", ".join(f"{counts[state]} {state.predicate.removeprefix('was ')}" for state in others)
        reason = f"{total - counts[State.COMPLETED]} of {plural(total, 'task')} did not complete: {how}"
        if sweep.growing and not self._may_grow(sweep):
            reason += f"; it got no more, since {_MOST_WITHOUT_A_CALL} in a row failed before their first call"
        return State.FAILED if any(counts[state] for state in FAILURES) else State.CANCELLED, ReasonCode.TASKS, reason
