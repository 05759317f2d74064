"""Defines the futures of a sweep and of its tasks. Users' pickles name them, so they must not be moved or renamed."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

from spooler.client import endings
from spooler.client.connection import DaemonDown
from spooler.client.endings import Outcome
from spooler.client.job import Job, JobList, time_left
from spooler.client.output import folder_of
from spooler.client.result_rows import Form, Row, rows_of, task_for_unclaimed
from spooler.client.spool_client import SpoolClient
from spooler.executor import results
from spooler.executor.serialization import exceptions
from spooler.executor.serialization.sweep_inputs import Inputs
from spooler.executor.system.claims import Claims
from spooler.model.errors import SpoolError, explain
from spooler.model.states import State
from spooler.model.status import Status

if TYPE_CHECKING:
    import pandas

    from spooler.client.comparison.table import Table

_AHEAD = 32  # map subscribes to at least this many tasks, and adds as many at a time

Pair = tuple[dict[str, Any], Any]


class Task(Job[Any]):
    """The future of one task of a sweep. ``Sweep.tasks`` has them all, and ``Spool.job("17.3")`` finds one."""

    @property
    def inputs(self) -> Any:
        """The values that this task was given, as a dict by name.

        With ``chunksize`` it is a list with a dict for each call, just as the result is a list with a value for each.
        With "auto" those are the calls that it has claimed so far.
        """
        task = self._with_present_name(self._status)
        with _inputs_of(self._client, task._replace(task=None)) as inputs:
            given = list(_given_to(self._client, task, inputs).values())
        return given if inputs and inputs.has_chunks else given[0]


class _TaskOfMap(Task):
    """A task that ``map`` waits for. Users never see it, so it need not be told when it starts running."""

    _wants_only_end = True

    def ended(self, deadline: float | None) -> Status:
        self._await_end(time_left(deadline))
        if self._outcome:  # the daemon does not know it
            raise self._outcome[1]
        return self._status


class Sweep(Job[list[Pair]]):
    """The future of a sweep, which is one job with many tasks. ``Spool.sweep`` returns one.

    ``result`` gives every call's inputs and value at the end, and ``tasks`` gives the results as they come.
    """

    def result(self, timeout: float | None = None, *, return_exceptions: bool = False) -> list[Pair]:
        """Waits for every task to end, and returns ``(inputs, value)`` for each call, in order.

        It raises the exception of the first call that failed. With ``return_exceptions``, each exception takes the
        place of its call's value instead. ``timeout`` is as for a Job.
        """
        if not return_exceptions:
            return super().result(timeout)
        self._await_end(timeout)
        if not self._status.tasks or not self._status.state.is_final:
            return super().result(timeout)
        return [(given, value) for given, (_, value) in self._pairs()]

    @cached_property
    def tasks(self) -> list[Task]:
        """A future for each task, in order. Pass them to ``as_completed`` to take results as they come.

        With ``chunksize="auto"`` it raises a SpoolError for as long as more tasks may be added.
        """
        if (sweep := self._accepted(None)).growing and not sweep.state.is_final:
            sweep = self._client.refresh(sweep)
        if sweep.growing and not sweep.state.is_final:
            raise SpoolError(
                f'job {sweep.id} has chunksize="auto", so its tasks are not known yet; '
                "wait for it first, or use map to take the values as they come"
            )
        return JobList(Task(self._client, task) for task in self._client.tasks(sweep))

    def to_dataframe(
        self, *, metric: str | Sequence[str] = (), sort: str | Sequence[str] = (), mean: str | Sequence[str] = ()
    ) -> "pandas.DataFrame":
        """Returns the table of ``spoolctl result``: each task's inputs, state, result, and final and best metrics.

        It is the table as it is now, and does not wait for the tasks. ``metric`` keeps only the named columns, ``sort``
        sorts by columns, and ``mean`` averages over inputs, as in ``mean="seed"``. It needs pandas.
        """
        from spooler.client.comparison import compare
        from spooler.model.extras import needs

        with needs("pandas"):
            import pandas

        choices = ([each] if isinstance(each, str) else list(each) for each in (metric, sort, mean))
        table = compare(self._client, self._rows("brief")[1], *choices)
        return pandas.DataFrame({each.name: [row.get(each.name) for row in table.rows] for each in table.columns})

    def _rows(self, form: Form, most: int | None = None) -> tuple[Status, list[Row]]:
        """Returns the sweep's status as it is now, and the rows of its tasks or of the first ``most``."""
        (sweep,) = self._client.find([str(self.id)])
        if not sweep.tasks:
            raise SpoolError(f"job {self.id} has no tasks: {sweep.reason}")
        tasks = None if most is None else itertools.islice(self._client.tasks(sweep), most)
        return sweep, list(rows_of(self._client, sweep, form, tasks))

    def _repr_html_(self) -> str:
        from spooler.client import notebook
        from spooler.client.comparison import compare

        def steps() -> Iterator[tuple[Status, "Table"]]:
            """Loading the results may import the whole project, so a table without them comes first."""
            forms: tuple[Form, ...] = ("none", "brief") if self._status.kind == "function" else ("brief",)
            for form in forms:
                sweep, rows = self._rows(form, notebook.MOST_ROWS)
                yield sweep, compare(self._client, rows)

        return notebook.of_sweep(self._status, steps)

    def _cancel_what_waits(self) -> None:
        if not self.cancel():
            with contextlib.suppress(DaemonDown):
                self._client.cancel(str(self.id), waiting_tasks=True)

    def _load(self) -> Outcome:
        if not self._status.tasks:  # it was rejected
            return super()._load()
        pairs = []
        try:
            for given, (returned, value) in self._pairs():
                if returned:
                    pairs.append((given, value))
                elif not isinstance(value, CancelledError):  # if no call failed, the sweep's own status raises below
                    return False, value
        except SpoolError as error:
            return False, error
        return (True, pairs) if self._status.state is State.COMPLETED else super()._load()

    def _pairs(self) -> Iterator[tuple[dict[str, Any], Outcome]]:
        """Yields the inputs and the outcome of each call of a sweep that has ended."""
        client = self._client
        with _inputs_of(client, self._status) as inputs:
            tasks, with_calls, claimed = [], set(), dict[int, tuple[dict[str, Any], Outcome]]()
            for task in client.tasks(self._status):
                if not task.state.is_final:
                    raise SpoolError(f"job {task.id} is being retried; wait for it again with spool.job({task.id})")
                given = _given_to(client, task, inputs)
                outcomes = _outcomes(client, task, len(given) if inputs and inputs.has_chunks else None)
                pairs = zip(given.values(), outcomes, strict=True)
                if inputs and inputs.is_auto:  # its calls lie among those of other tasks
                    tasks.append(task)
                    if given:
                        with_calls.add(task.task)
                    claimed.update(zip(given, pairs, strict=True))
                else:
                    yield from pairs
            if not inputs or not inputs.is_auto:
                return
            if len(claimed) < inputs.count:
                not_made = endings.outcome_of(client, last := task_for_unclaimed(tasks, with_calls))
                for call in (call for call in range(inputs.count) if call not in claimed):
                    claimed[call] = endings.with_sources(client, last, partial(inputs.of_call, call)), not_made
            yield from map(claimed.pop, range(inputs.count))

    def _values(self, calls: int, chunksize: int | Literal["auto"], deadline: float | None) -> Iterator[Any]:
        """Yields the values for ``map``, each as soon as it and those before it are there."""
        sweep = self._accepted(deadline)._replace(state=State.QUEUED, tasks=None)
        if chunksize == "auto":
            yield from _ClaimedValues(self._client, sweep, calls, deadline)
            return
        coming = (_TaskOfMap(self._client, sweep._replace(task=n)) for n in range(-(-calls // chunksize)))
        ahead = deque(itertools.islice(coming, _AHEAD))
        while ahead:
            ahead.extend(itertools.islice(coming, _AHEAD if len(ahead) <= _AHEAD else 0))
            task = ahead.popleft().ended(deadline)
            size = min(chunksize, calls - task.key.task * chunksize) if chunksize > 1 else None
            outcomes = _outcomes(self._client, task, size)[::-1]
            while outcomes:
                yield _take(outcomes)


class _ClaimedValues:
    """The values of a ``map`` with ``chunksize="auto"``, in order. Each comes from the task that claimed its call."""

    def __init__(self, client: SpoolClient, sweep: Status, calls: int, deadline: float | None) -> None:
        self._client, self._sweep, self._calls, self._deadline = client, sweep, calls, deadline
        self._claims = Claims(calls)
        self._outcomes: dict[int, list[Outcome]] = {}
        """For each task that has ended, the outcomes that are still to be yielded, the last first."""
        self._ended: dict[int, Status] = {}
        self._first_unseen = 0

    def __iter__(self) -> Iterator[Any]:
        for call in range(self._calls):
            while (number := self._claims.task_of(call)) is None:
                self._take_in(self._await_another())
            if not self._outcomes.get(number):  # one that ended with no call may have been retried since
                self._take_in(self._await(number))
            yield _take(self._outcomes[number])

    def _await_another(self) -> Status:
        """Waits for a task that may have claimed further calls. If there is none, it raises why they were not made."""
        while self._first_unseen in self._ended:
            self._first_unseen += 1
        try:
            return self._await(self._first_unseen)
        except SpoolError:
            unfinished = [task for task in self._ended.values() if task.state is not State.COMPLETED]
            if not unfinished:
                raise
        with_calls = {task.task for task in unfinished if self._claims.calls_of(task.key.task)}
        for earlier in (task for task in unfinished if task.task not in with_calls):
            if (task := self._await(earlier.key.task)).ended != earlier.ended:  # it has been retried
                return task
        raise endings.outcome_of(self._client, task_for_unclaimed(unfinished, with_calls))[1]

    def _await(self, number: int) -> Status:
        return _TaskOfMap(self._client, self._sweep._replace(task=number)).ended(self._deadline)

    def _take_in(self, task: Status) -> None:
        """Reads the claims, and the outcomes of a task that has ended."""
        try:
            self._claims.read_new(folder_of(self._client, task._replace(task=None)).where)
        except OSError as error:
            raise SpoolError(f"cannot tell which calls job {task.key} has made: {explain(error)}") from None
        number = task.key.task
        self._outcomes[number] = _outcomes(self._client, task, len(self._claims.calls_of(number)))[::-1]
        self._ended[number] = task


def _take(outcomes: list[Outcome]) -> Any:
    """Returns the last value and lets go of it, since values may be large. It raises an exception instead."""
    returned, value = outcomes.pop()
    if not returned:
        raise value
    return value


def _outcomes(client: SpoolClient, task: Status, chunk: int | None) -> list[Outcome]:
    """Returns the outcome of each of a task's calls. ``chunk`` is how many it has, if its sweep has chunks."""
    if chunk is None:
        return [endings.outcome_of(client, task)]
    outcomes = endings.outcomes_of_chunk(client, task, chunk) if chunk else []
    if len(outcomes) != chunk:
        raise SpoolError(f"job {task.key} has {len(outcomes)} results for {chunk} calls; its files are damaged")
    return outcomes


def _given_to(client: SpoolClient, task: Status, inputs: Inputs | None) -> dict[int, dict[str, Any]]:
    return endings.with_sources(client, task, partial(results.given_to, task.to_json(), inputs))


@contextlib.contextmanager
def _inputs_of(client: SpoolClient, sweep: Status) -> Iterator[Inputs | None]:
    """Opens a sweep's inputs, if it has any, and turns an error in loading them into a SpoolError."""
    try:
        with results.inputs_of(str(folder_of(client, sweep).path)) as inputs:
            yield inputs
    except SpoolError:
        raise
    except Exception as error:
        raise SpoolError(f"cannot load the inputs of job {sweep.id} here: {exceptions.summary(error)}") from error
