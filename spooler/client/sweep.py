"""Defines the futures of a sweep and of its tasks. Users' pickles name them, so they must not be moved or renamed."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from spooler.client import endings
from spooler.client.connection import DaemonDown
from spooler.client.endings import Outcome
from spooler.client.job import Job, JobList, time_left
from spooler.client.output import folder_of
from spooler.client.result_rows import Form, Row, rows_of
from spooler.client.spool_client import SpoolClient
from spooler.executor import results
from spooler.executor.serialization import exceptions
from spooler.model.errors import SpoolError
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
        """
        task = self._with_present_name(self._status)
        ((_, given, is_chunk),) = _with_inputs(self._client, task._replace(task=None), [task])
        return given if is_chunk else given[0]


class _TaskOfMap(Task):
    """A task that ``map`` waits for. Users never see it, so it need not be told when it starts running."""

    _wants_only_end = True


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
        """A future for each task, in order. Pass them to ``as_completed`` to take results as they come."""
        return JobList(Task(self._client, task) for task in self._client.tasks(self._accepted(None)))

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
        return sweep, list(rows_of(self._client, sweep, form, itertools.islice(self._client.tasks(sweep), most)))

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
        for task, given, is_chunk in _with_inputs(self._client, self._status, self._client.tasks(self._status)):
            if not task.state.is_final:
                raise SpoolError(f"job {task.id} is being retried; wait for it again with spool.job({task.id})")
            yield from zip(given, _outcomes(self._client, task, len(given) if is_chunk else None), strict=True)

    def _values(self, calls: int, chunksize: int, deadline: float | None) -> Iterator[Any]:
        """Yields the values for ``map``, each as soon as it and those before it are there."""
        sweep = self._accepted(deadline)._replace(state=State.QUEUED, tasks=None)
        coming = (_TaskOfMap(self._client, sweep._replace(task=n)) for n in range(-(-calls // chunksize)))
        ahead = deque(itertools.islice(coming, _AHEAD))
        while ahead:
            ahead.extend(itertools.islice(coming, _AHEAD if len(ahead) <= _AHEAD else 0))
            task = ahead.popleft()
            task._await_end(time_left(deadline))
            if task._outcome:  # the daemon no longer knows it
                raise task._outcome[1]
            size = min(chunksize, calls - task._status.key.task * chunksize) if chunksize > 1 else None
            outcomes = _outcomes(self._client, task._status, size)[::-1]
            while outcomes:  # each is let go of as it is yielded, since values may be large
                if not outcomes[-1][0]:
                    raise outcomes[-1][1]
                yield outcomes.pop()[1]


def _outcomes(client: SpoolClient, task: Status, chunk: int | None) -> list[Outcome]:
    return endings.outcomes_of_chunk(client, task, chunk) if chunk else [endings.outcome_of(client, task)]


def _with_inputs(
    client: SpoolClient, sweep: Status, tasks: Iterable[Status]
) -> Iterator[tuple[Status, list[dict[str, Any]], bool]]:
    """Yields each task with the inputs of its calls, and whether the sweep has a chunksize above 1."""
    try:
        with results.inputs_of(str(folder_of(client, sweep).path)) as inputs:
            for task in tasks:
                given = endings.with_sources(client, task, partial(results.given_to, task.to_json(), inputs))
                yield task, given, bool(inputs and inputs.chunksize > 1)
    except SpoolError:
        raise
    except Exception as error:
        raise SpoolError(f"cannot load the inputs of job {sweep.id} here: {exceptions.summary(error)}") from error
