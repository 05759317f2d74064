"""Tracks the jobs of one run of a workflow, and makes sure that none of them outlives it."""

import contextlib
import copy
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any

from spooler.client.drops.function import Call
from spooler.client.job import Job
from spooler.client.spool import Spool, SubmitHook
from spooler.client.spool_client import SpoolClient
from spooler.integrations.killing import kill_all
from spooler.model.options import Options
from spooler.model.units import plural

_STOPS = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    """Raised in the main thread when the run gets SIGINT or SIGTERM. ``number`` is the signal."""

    def __init__(self, number: int) -> None:
        self.number = number


class Run(SubmitHook):
    """One run of a workflow, which records every job that this process submits as a step.

    ``on_step`` is called with each step as it is submitted.
    """

    in_threads = True

    def __init__(self, on_step: Callable[[Job[Any]], None], warn: Callable[[str], None]) -> None:
        self.steps: list[Job[Any]] = []
        self._killed: list[Job[Any]] = []
        self._on_step, self._warn = on_step, warn
        self._submitting = threading.Lock()
        self._is_over = self._is_deferring = False
        self._stop: Stopped | None = None

    def result_of(self, workflow: Any, inputs: Mapping[str, Any]) -> Any:
        """Calls the workflow, waits for every step, and returns its result with each Job replaced by its value."""
        if (wowp := sys.modules.get("wowp")) and isinstance(workflow, wowp.Component):
            from spooler.integrations.wowp import fire

            result = fire(workflow, inputs, Spool(), self.in_threads)
        else:
            result = workflow(**inputs)
        returned: set[Job[Any]] = set()
        result = _replaced(result, lambda job: job)  # an iterator can be gone through only once
        _replaced(result, returned.add)
        for job in futures.as_completed(returned):  # the first failure ends the run, whatever its place
            job.result()
        result = _replaced(result, lambda job: job.result())
        while live := [step for step in self.steps if not step.done()]:
            futures.wait(live)
        return result

    def begin(self) -> None:
        """Installs this run as the submit hook and as the signal handler, for the rest of the process's life."""
        SubmitHook.current = self
        for number in _STOPS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def end(self) -> None:
        """Kills the steps that are still live, and waits until they are gone."""
        with self._deferring():
            self._kill()
        futures.wait(self._killed)

    def submit(
        self, client: SpoolClient, options: Options, call: Call | None, submit_to_spool: Callable[[], Job[Any]]
    ) -> Job[Any]:
        with self._deferring(), self._submitting:
            if self._is_over:
                raise RuntimeError("cannot submit a step after the workflow's run has ended")
            return self._add(submit_to_spool())

    def _kill(self) -> None:
        with self._submitting:
            if not self._is_over:
                self._is_over, self._killed = True, kill_all(self.steps, self._warn)
                if self._killed:
                    self._warn(f"cancelled {plural(len(self._killed), 'job')} of the run")

    def _add(self, step: Job[Any]) -> Job[Any]:
        self.steps.append(step)
        self._on_step(step)
        return step

    @contextlib.contextmanager
    def _deferring(self) -> Iterator[None]:
        """Holds back a stop signal until the block ends. A second signal is not held back.

        A stop in the middle of a submit would leave a job that the run does not know of.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
            stop, self._stop = self._stop, None
            if stop:
                raise stop

    def _on_signal(self, number: int, frame: object) -> None:
        # Kill now, and not in end(): on its way there, the exception may leave a "with" block that waits for the jobs.
        threading.Thread(target=self._kill, daemon=True).start()
        if self._stop or not self._is_deferring:
            raise Stopped(number)
        self._stop = Stopped(number)


def _replaced(value: Any, by: Callable[[Job[Any]], Any]) -> Any:
    """Returns the value with each Job in it replaced by ``by(job)``. A container with no Job is not copied."""
    if isinstance(value, Job):
        return by(value)
    if isinstance(value, set | frozenset) and any(isinstance(item, Job) for item in value):
        return [_replaced(item, by) for item in value]  # a list, since results may repeat or be unhashable
    if isinstance(value, Iterator):  # such as that of map
        return _replaced(list(value), by)
    if not isinstance(value, list | tuple | dict):
        return value
    before = list(value.items() if isinstance(value, dict) else enumerate(value))
    changes = [(key, new) for key, old in before if (new := _replaced(old, by)) is not old]
    if not changes:
        return value
    other: Any = list(value) if isinstance(value, tuple) else copy.copy(value)
    for key, new in changes:
        other[key] = new
    return getattr(value, "_make", tuple)(other) if isinstance(value, tuple) else other
