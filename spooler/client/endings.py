"""Turns a job that has ended into the outcome of its future: a value, the job's own exception, or a JobFailed.

Users' pickles name the exceptions here, so they must not be moved or renamed.
"""

import contextlib
import json
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from spooler.client import output
from spooler.client.output import EVIDENCE_LINES, check_is_own, evidence, folder_of, state_in_words
from spooler.client.spool_client import SpoolClient
from spooler.executor import results
from spooler.executor.serialization import exceptions
from spooler.executor.serialization.sources import load_with
from spooler.model.errors import SpoolError
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status
from spooler.model.text import printable

_T = TypeVar("_T")

Outcome = tuple[bool, Any]
"""A pair: whether the job returned, and then its value or its exception."""


class JobFailed(SpoolError):
    """Raised for a job that ended with no result, and with no exception of its own to raise instead.

    ``status`` is the job's status as a dict, and ``stderr`` has the last lines that it wrote there.
    """

    status: dict[str, Any]
    """The job's status, as in status.json."""
    stderr: str
    """The last lines of the job's stderr, which are in the message too."""


class JobOutOfMemory(JobFailed):
    """The job used more than its ``mem`` or its ``gpu_mem``, or the machine ran out."""


class JobTimeout(JobFailed):
    """The job ran past its ``time``. Giving up a wait raises the built-in TimeoutError instead."""


class JobLost(JobFailed):
    """It is not known how the job ended, as after a reboot."""


class RemoteTraceback(Exception):
    """The traceback from inside a job. It is set as the cause of the job's exception, so that Python prints it."""


_ERRORS = {State.OUT_OF_MEMORY: JobOutOfMemory, State.TIMEOUT: JobTimeout, State.LOST: JobLost}


def as_plain(job: Status) -> dict[str, Any]:
    """Returns a status as the plain dicts, lists and strings that status.json would give."""
    return dict(json.loads(job.encode()))


def outcome_of(client: SpoolClient, job: Status) -> Outcome:
    """Loads the outcome of a job that has ended. A failure to load it becomes the outcome's exception."""
    if job.state is State.CANCELLED:
        return False, CancelledError(f"job {job.key} {state_in_words(job)}")
    try:
        check_is_own(client, job)
        if job.state is State.COMPLETED and job.kind != "function":
            return True, output.stdout_of(client, job)
        if job.reason_code == ReasonCode.NO_CALLS_LEFT and not job.started:
            return True, []
        if job.state is State.COMPLETED:
            return True, _load(client, job)
    except SpoolError as error:
        return False, error
    if job.state is State.FAILED and job.kind == "function":
        with contextlib.suppress(SpoolError):  # the JobFailed below still has the reason and stderr
            if isinstance(raised := _load(client, job), BaseException):
                return False, _traced(raised, job)
    return False, _failure(client, job)


def outcomes_of_chunk(client: SpoolClient, task: Status, calls: int) -> list[Outcome]:
    """Returns an outcome for each call of a task. If the task failed as a whole, every call gets that failure."""
    returned, value = outcome_of(client, task)
    if returned:
        return [(True, each) for each in value]
    with contextlib.suppress(Exception):
        if outcomes := with_sources(client, task, lambda: results.outcomes_in(value)):
            return [(ok, each if ok else _traced(each, task)) for ok, each in outcomes]
    return [(False, value)] * calls


def with_sources(client: SpoolClient, job: Status, load: Callable[[], _T]) -> _T:
    """Calls ``load`` so that what it unpickles can import modules from the job's saved sources."""
    return load_with(str(client.boxes(job).folder(job.name, job.id).path), load)


def _load(client: SpoolClient, job: Status) -> Any:
    folder = folder_of(client, job)
    try:
        return with_sources(client, job, lambda: results.load_result(str(folder.path), job.attempt))
    except results.NotOwn as error:
        raise SpoolError(str(error)) from None
    except Exception as error:
        raise SpoolError(f"cannot load the result of job {job.key} here: {exceptions.summary(error)}") from error


def _traced(error: BaseException, job: Status) -> BaseException:
    """Attaches the traceback from the job to its exception, as the cause."""
    if text := vars(error).get("remote_traceback"):
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"in job {job.key}:\n{text.rstrip()}"))
    return error


def _failure(client: SpoolClient, job: Status) -> JobFailed:
    lines = output.end_of_stderr(client, job).splitlines()[-EVIDENCE_LINES:]
    summary = printable(f"job {job.key} ({job.name}) {state_in_words(job)}")
    error = _ERRORS.get(job.state, JobFailed)("\n".join([summary, *evidence("its stderr", lines)]))
    error.status, error.stderr = as_plain(job), "\n".join(lines)
    return error
