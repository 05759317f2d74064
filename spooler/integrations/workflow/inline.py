"""Runs a workflow without the spool: each step runs in this process as it is submitted."""

import contextlib
import copy
import io
import itertools
import os
import pickle
import subprocess
import types
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

import cloudpickle

from spooler.client.drops.function import Call, name_of
from spooler.client.endings import Outcome
from spooler.client.job import Job
from spooler.client.spool import Spool
from spooler.client.spool_client import SpoolClient
from spooler.executor.serialization.exceptions import summary
from spooler.integrations.workflow.ended import EndedJob, EndedSweep, EndedTask
from spooler.integrations.workflow.run import Run
from spooler.model.errors import SpoolError
from spooler.model.options import Options


class InlineRun(Run):
    """A run that carries out each step at once, in place of submitting it."""

    in_threads = False

    def __init__(self, on_step: Callable[[Job[Any]], None], warn: Callable[[str], None]) -> None:
        super().__init__(on_step, warn)
        self._numbers = itertools.count(1)

    def submit(
        self, client: SpoolClient, options: Options, call: Call | None, submit_to_spool: Callable[[], Job[Any]]
    ) -> Job[Any]:
        name = options.name or (name_of(call.function) if call else "command")
        if options.is_sweep and not (call and call.axes):
            raise SpoolError(f"{name}: array, param and each need the spool; use sweep() or map(), or run it there")
        id = f"inline-{next(self._numbers)}"
        after = [self.find(job) or Spool(client.layout.root).job(job) for job in options.after]
        if not call:
            return self._add(EndedJob(client, id, name, _outcome(options, after, partial(_command, options))))
        if not call.axes:
            return self._add(EndedJob(client, id, name, _called(options, after, call.function, call.args, call.kwargs)))
        tasks: list[EndedTask] = []
        for values in (itertools.product if call.is_grid else zip)(*call.axes.values()):
            given = dict(zip(call.axes, values, strict=True))
            args, kwargs = (call.args, {**call.kwargs, **given}) if call.is_grid else (values, {})
            outcome = _called(options, after, call.function, args, kwargs)
            tasks.append(EndedTask(client, f"{id}.{len(tasks)}", name, outcome, given))
        return self._add(EndedSweep(client, id, name, tasks))

    def find(self, job: str) -> Job[Any] | None:
        for step in reversed(self.steps):
            parts: list[Job[Any]] = [step, *step.tasks] if isinstance(step, EndedSweep) else [step]
            for each in parts:
                if job in (each.id, each._status.name, str(each.id).replace(str(step.id), step._status.name, 1)):
                    return each
        return None


def _called(options: Options, after: list[Job[Any]], *call: Any) -> Outcome:
    """Calls a function inline, and returns the outcome.

    The function gets copies of its arguments, as a job does, so that a workflow which runs inline also runs on the
    spool.
    """
    kept: list[Any] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Pickles the call, but sets aside the Jobs, Spools and definitions in it."""

        def persistent_id(self, found: object) -> int | None:
            if not isinstance(found, Job | Spool) and not _is_definition(found):
                return None
            kept.append(found)
            return len(kept) - 1

    class Unpickler(pickle.Unpickler):
        """Puts back what was set aside, with a copy of its result in place of each Job."""

        def persistent_load(self, index: int) -> Any:
            return copy.deepcopy(kept[index].result()) if isinstance(kept[index], Job) else kept[index]

    def attempt() -> Any:
        function, args, kwargs = Unpickler(io.BytesIO(packed.getvalue())).load()
        return function(*args, **kwargs)

    packed = io.BytesIO()
    try:
        Pickler(packed).dump(call)
    except Exception as error:
        raise pickle.PicklingError(f"the function or an argument cannot be pickled: {summary(error)}") from error
    return _outcome(options, [*after, *(each for each in kept if isinstance(each, Job))], attempt)


def _is_definition(found: object) -> bool:
    """Returns whether this is a class, a code object or a top-level function, which must not be copied.

    A copy would lose its file's name, which tracebacks and the debugger need.
    """
    is_named = isinstance(found, types.FunctionType) and found.__globals__.get(found.__qualname__) is found
    return is_named or isinstance(found, type | types.CodeType)


def _command(options: Options) -> str:
    assert options.command
    words = ("bash", "-c", options.command) if isinstance(options.command, str) else options.command
    done = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode(errors="replace")


def _outcome(options: Options, after: list[Job[Any]], attempt: Callable[[], Any]) -> Outcome:
    """Runs a step with its retries, unless one of its dependencies did not complete."""
    for job in after:
        job._await_end(None)
        if job.cancelled() or job.exception():
            return False, CancelledError(f"job {job.id}, which it needs, did not complete")
    for _ in range(1 + (options.retries or 0)):
        try:
            with _env_and_cwd(options):
                return True, attempt()
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code in (None, 0):
                return True, None
            failure = error
    return False, failure


@contextlib.contextmanager
def _env_and_cwd(options: Options) -> Iterator[None]:
    """Applies a step's ``env`` and ``cwd`` to this process, and restores them afterwards."""
    before, cwd_before = dict(os.environ), os.getcwd()
    os.environ.update(options.env)
    try:
        os.chdir(os.path.expanduser(options.cwd or "."))
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
        os.chdir(cwd_before)
