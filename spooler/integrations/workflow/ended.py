"""Defines the futures of steps that ran inline, and so had already ended when their futures were made."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, Literal

from spooler.client.endings import Outcome, as_plain
from spooler.client.job import Job
from spooler.client.result_rows import Form, Row
from spooler.client.spool import pickle_by_id
from spooler.client.spool_client import SpoolClient
from spooler.client.sweep import Sweep, Task
from spooler.executor.injob import job_folder
from spooler.executor.serialization.exceptions import summary
from spooler.model.errors import SpoolError
from spooler.model.layout import own_name
from spooler.model.states import State
from spooler.model.status import Status


class EndedJob(Job[Any]):
    """A Job for a step that ran in this process. It holds its outcome, and the spool does not know of it."""

    def __init__(self, client: SpoolClient, id: str, name: str, outcome: Outcome) -> None:
        returned, value = self._ending = outcome
        if returned:
            ending = State.COMPLETED, "the function returned", "returned"
        elif isinstance(value, CancelledError):
            ending = State.CANCELLED, str(value), "dependency"
        else:
            ending = State.FAILED, summary(value), "exception"
        super().__init__(client, Status(0, name, own_name(), *ending, drop=id))

    @property
    def dir(self) -> Path:
        return job_folder.folder()

    def status(self) -> dict[str, Any]:
        return as_plain(self._status)

    def logs(self, stream: str | None = None, *, tail: int | None = None, attempt: int | None = None) -> str:
        """Returns no text, since the step wrote to this process's own stdout and stderr."""
        return ""

    def kill(self) -> None:
        """Does nothing, since the step has ended."""

    def update(self, **options: Any) -> None:
        raise SpoolError(f"step {self.id} ran inline and has ended, so it cannot be updated")

    def _await_outcome(self, timeout: float | None) -> Outcome:
        return self._ending


class EndedTask(EndedJob, Task):
    """One call of a sweep that ran in this process."""

    def __init__(self, client: SpoolClient, id: str, name: str, outcome: Outcome, given: dict[str, Any]) -> None:
        super().__init__(client, id, name, outcome)
        self._given = given

    @property
    def inputs(self) -> dict[str, Any]:
        return self._given


class EndedSweep(EndedJob, Sweep):
    """A sweep that ran in this process. Its outcome is its first failure, or else all of its values."""

    def __init__(self, client: SpoolClient, id: str, name: str, tasks: list[EndedTask]) -> None:
        self._tasks, self.tasks = tasks, list(tasks)
        failures = [outcome for _, outcome in self._pairs() if not outcome[0]]
        failures.sort(key=lambda outcome: isinstance(outcome[1], CancelledError))
        pairs = [(given, value) for given, (_, value) in self._pairs()]
        super().__init__(client, id, name, failures[0] if failures else (True, pairs))
        self._status = self._status._replace(tasks=dict(Counter(task._status.state.value for task in tasks)))

    def _pairs(self) -> Iterator[tuple[dict[str, Any], Outcome]]:
        return ((task.inputs, task._ending) for task in self._tasks)

    def _rows(self, form: Form, most: int | None = None) -> tuple[Status, list[Row]]:
        rows = []
        for number, task in enumerate(self._tasks[:most]):
            job, (returned, value) = task._status._replace(task=number, kind="function"), task._ending
            rows.append(Row(job, job.state, None, task.inputs, *((value, None) if returned else (None, job.reason))))
        return self._status, rows

    def _values(self, calls: int, chunksize: int | Literal["auto"], deadline: float | None) -> Iterator[Any]:
        return (task.result() for task in self._tasks)


pickle_by_id(EndedJob, EndedTask, EndedSweep)
