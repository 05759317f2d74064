"""Runs a workflow for ``spoolctl workflow``, and prints its result or what went wrong in its steps."""

import inspect
import os
import sys
import traceback
from collections.abc import Mapping
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from spooler.cli.terminal import warn
from spooler.client.endings import JobFailed
from spooler.client.job import Job
from spooler.client.output import EVIDENCE_BYTES, evidence, state_in_words, tails
from spooler.client.sweep import Sweep
from spooler.executor.serialization.exceptions import summary
from spooler.integrations.workflow import files, inline
from spooler.integrations.workflow.ended import EndedJob
from spooler.integrations.workflow.run import Run, Stopped
from spooler.model.errors import SpoolError
from spooler.model.states import FAILURES
from spooler.model.status import Status

_MOST_SHOWN = 5


def run_workflow(
    file: Path, inputs: Path | None, given: Mapping[str, str], output: Path | None, is_inline: bool, debug: bool
) -> int:
    """Loads and runs the workflow file, prints its result, and returns the exit code."""
    run = (inline.InlineRun if is_inline else Run)(_trace if debug else lambda step: None, warn)
    own = {os.path.abspath(path) for path in (file, inputs) if path}
    try:
        run.begin()
        try:
            values = files.load_inputs(inputs) if inputs else {}
            workflow = files.load_workflow(file)
            values |= {name: files.literal(text) for name, text in given.items()}
            _check_inputs(workflow, values)
            result = run.result_of(workflow, values)
        finally:
            run.end()
    except Stopped as stop:
        return 128 + stop.number
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return 0
        has_failed_steps = _report_failed_steps(run.steps)
        if debug:
            traceback.print_exception(error)
        if has_failed_steps and _is_of_a_step(error, run.steps):
            warn(f"{file} has no result, since a step failed")
        else:
            warn(_explained(error, own, debug))
        return 1
    _report_failed_steps(run.steps)
    try:
        if output:
            files.save(result, output)
    finally:
        print(result if isinstance(result, str) else repr(result))
    return 0


def _check_inputs(workflow: Any, values: Mapping[str, Any]) -> None:
    if inspect.isfunction(workflow):
        signature = inspect.signature(workflow, follow_wrapped=False)
        try:
            signature.bind_partial(**values)  # a misspelt name is the cause of a missing one
            signature.bind(**values)
        except TypeError as error:
            raise SpoolError(f"WORKFLOW{signature}: {error}; give its inputs with -a NAME VALUE or -i FILE") from None


def _trace(step: Job[Any]) -> None:
    """Prints a line when a step is submitted and another when it ends, for ``--debug``."""
    label = f"step {step.id} ({step._status.name})"
    if not isinstance(step, EndedJob):
        warn(f"{label} was submitted")
    step.add_done_callback(lambda _: warn(f"{label} {step._status.state.predicate}"))


def _report_failed_steps(steps: list[Job[Any]]) -> bool:
    """Prints the steps that failed, with the ends of their logs, and returns whether there were any."""
    failed = [(step, status) for step in steps if (status := _failure_of(step))]
    for step, status in failed[:_MOST_SHOWN]:
        warn(f"step {status.key if status.id else step.id} ({status.name}) {state_in_words(status)}")
        if isinstance(step, EndedJob):
            _show_traceback(step._ending[1])
        else:
            _show_logs(step, status)
    if rest := failed[_MOST_SHOWN:]:
        warn(f"these steps failed too: {' '.join(str(step.id) for step, _ in rest)}")
    return bool(failed)


def _failure_of(step: Job[Any]) -> Status | None:
    """Returns the status of a step that failed, or None. For a sweep it is that of its first failed task."""
    status = step._status
    if status.id and isinstance(step, Sweep) and FAILURES & (status.tasks or {}).keys():
        status = next(iter(step._client.some_tasks(status, FAILURES, 1)), status)
    return status if status.state in FAILURES else None


def _show_logs(step: Job[Any], status: Status) -> None:
    folder = step._client.folder(status).path
    for name, text in tails(step._client, status, EVIDENCE_BYTES) if folder.is_dir() else ():
        sys.stderr.writelines(f"{line}\n" for line in evidence(str(folder / name), text.splitlines()))


def _show_traceback(error: BaseException) -> None:
    """Prints the traceback of an inline step, which has no other log.

    The frames that led to the step, or that raised its exception again, are left out.
    """
    frames = traceback.extract_tb(error.__traceback__)
    first = max((index + 1 for index, frame in enumerate(frames) if frame.filename == inline.__file__), default=0)
    sys.stderr.writelines(traceback.format_list(frames[first:]))


def _is_of_a_step(error: BaseException, steps: list[Job[Any]]) -> bool:
    is_inline = any(step._ending[1] is error for step in steps if isinstance(step, EndedJob))
    return is_inline or isinstance(error, JobFailed | CancelledError) or hasattr(error, "remote_traceback")


def _explained(error: BaseException, own: set[str], debug: bool) -> str:
    """Returns an error as one line, with the last line of the user's own files that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own]
    location = f"{os.path.basename(frames[-1].filename)}, line {frames[-1].lineno}: " if frames else ""
    if isinstance(error, SpoolError | CancelledError):
        return f"{location}{error}"
    return f"{location}{summary(error)}{'' if debug else '; --debug shows the traceback'}"
