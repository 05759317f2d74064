"""Reads a job's results as plain data, with a row for each call.

Pickles are loaded in a child process that runs the submitter's Python, which has the packages that they need.
"""

import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from spooler.client.output import folder_of, pieces
from spooler.client.spool_client import SpoolClient
from spooler.executor import results
from spooler.executor.paths import BOOT, spare_cloudpickle
from spooler.executor.serialization.sources import Sources
from spooler.model.errors import SpoolError
from spooler.model.states import State
from spooler.model.status import Status

Form = Literal["data", "brief", "text", "none"]

_BRIEF_BYTES = 1 << 16


@dataclass(frozen=True)
class Row:
    """The inputs and the result of one call, or of one command."""

    job: Status
    state: State
    call: int | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    error: str | None = None
    """Why there is no result."""
    is_in_chunk: bool = False


def rows_of(
    client: SpoolClient,
    job: Status,
    form: Form = "data",
    tasks: Iterable[Status] | None = None,
    most: int | None = None,
) -> Iterator[Row]:
    """Yields the rows of a job, or for a sweep those of all its tasks or of the given ones, in the order of the calls.

    ``form`` chooses how a result comes: as JSON data, as text, or not at all. "brief" is as "data", but of a command's
    stdout it reads only the last line that is not blank. With ``most``, it starts on no further task once it has
    so many rows.
    """
    is_whole_sweep = bool(job.tasks) and tasks is None
    if tasks is None:
        tasks = client.tasks(job) if job.tasks else [job]
    if job.kind != "function":
        yield from (_of_command(client, part, form) for part in itertools.islice(tasks, most))
        return
    with _result_loader(client, job, "data" if form == "brief" else form) as calls_of:
        parts, rows = list(tasks), list[Row]()
        for part in parts:
            if most is not None and len(rows) >= most:
                break
            rows += [_of_call(part, call) for call in calls_of(part)]
        if is_whole_sweep and most is None and (unclaimed := calls_of(None)):
            last = task_for_unclaimed(parts, {row.job.task for row in rows})
            rows += [_of_call(last, call) for call in unclaimed]
    yield from sorted(rows, key=lambda row: row.call or 0)


def task_for_unclaimed(tasks: Sequence[Status], with_calls: Container[int | None]) -> Status:
    """Returns the task whose state stands for the calls that no task of a growing sweep has claimed.

    It is one that has no calls, since the failure of another may be that of one of its own calls.
    """
    if unfinished := [task for task in tasks if task.state is not State.COMPLETED]:
        return ([task for task in unfinished if task.task not in with_calls] or unfinished)[-1]
    raise SpoolError(f"job {tasks[0].id} has calls that none of its tasks has made; its .claims file is damaged")


def _of_call(job: Status, call: dict[str, Any]) -> Row:
    """Makes a row from an entry of ``executor/call/result_json.py``, which has the fields that it knows."""
    row = Row(job, job.state, **call)
    if "result" in call:
        return replace(row, state=State.COMPLETED)
    return row if job.state is State.COMPLETED else replace(row, error=row.error or job.reason)


def _of_command(client: SpoolClient, job: Status, form: Form) -> Row:
    row = Row(job, job.state, inputs=dict(job.inputs or {}), error=None if job.state is State.COMPLETED else job.reason)
    if form == "none" or not job.started or not job.state.is_final:
        return row
    last = _BRIEF_BYTES if form == "brief" else None
    try:
        stdout = b"".join(piece for _, piece in pieces(client, job, client.folder(job).stdout.name, job.attempt, last))
    except SpoolError as error:
        return replace(row, error=str(error))
    if last:
        stdout = b"".join(stdout.rstrip().splitlines()[-1:]).strip()
    return replace(row, result=stdout.decode(errors="replace").removesuffix("\n"))


@contextlib.contextmanager
def _result_loader(
    client: SpoolClient, job: Status, form: Form
) -> Iterator[Callable[[Status | None], list[dict[str, Any]]]]:
    """Starts the process that unpickles the job's results, and gives a function that fetches a task's calls.

    For None, that function fetches the calls that none of the tasks so far has had.
    """
    if client.is_anothers(job):
        raise SpoolError(f"job {job.key} belongs to another user, and unpickling could run their code; see --raw")
    bundle, python = folder_of(client, job._replace(task=None)), sys.executable
    try:
        for path in filter(os.path.exists, (bundle.sources, bundle.inputs)):
            results.open_own(str(path)).close()
        if bundle.sources.exists() and os.access(theirs := Sources(str(bundle.sources)).python, os.X_OK):
            python = theirs
    except (results.NotOwn, ValueError) as error:
        raise SpoolError(str(error)) from None
    command = [python, BOOT, "--show", spare_cloudpickle(), str(bundle.path), form]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdin and process.stdout
        questions, answers = process.stdin, io.BufferedReader(process.stdout)  # type: ignore[type-var]

        def calls_of(part: Status | None) -> list[dict[str, Any]]:
            question = part and [str(client.folder(part).path), part.to_json()]
            with contextlib.suppress(BrokenPipeError):
                questions.write(json.dumps(question).encode() + b"\n")
            if not (line := answers.readline()):
                raise SpoolError(f"{python} died while it loaded the result of job {(part or job).key}; see --raw")
            return list(json.loads(line))

        yield calls_of
