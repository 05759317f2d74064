"""Loads a job's function and arguments, makes one call or a chunk of calls, and saves the value or the exception."""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, Callable

from .. import results
from ..protocol import RETURNED, CallFiles, Verdict
from ..serialization import exceptions, pickles
from ..serialization.sweep_inputs import Inputs
from ..serialization.version_check import ForeignCode
from ..system import disk
from ..system.claims import Claimer
from . import auto_chunk, chunk, main_module, pathmap, submitter_state
from .result_keeper import ResultKeeper


def run(
    files: CallFiles,
    task: int | None = None,
    prepare: Callable[[], None] | None = None,
    wait_for_room: bool = False,
    keeper: ResultKeeper | None = None,
    bundle: Bundle | None = None,
) -> tuple[Verdict, int]:
    """Runs the call and writes its result file. ``bundle`` is given if the files were loaded before the fork.

    It returns the verdict, and the exit code that a script which ended in the same way would have.
    """
    pid, bundle = os.getpid(), bundle or Bundle(files)
    verdict, outcome = bundle.call(task, prepare)
    bundle.close()
    if os.getpid() == pid:  # a function that forks may return in both processes
        verdict = _save(files.result, verdict, outcome, bundle.is_parsl, wait_for_room, keeper)
    if verdict.code == "sys_exit" and not verdict.ok and isinstance(outcome.code, int):
        return verdict, outcome.code & 0xFF
    return verdict, 0 if verdict.ok else 1


def _save(
    path: str, verdict: Verdict, outcome: Any, parsl: bool, wait_for_room: bool, keeper: ResultKeeper | None
) -> Verdict:
    """Writes the value or the exception to ``path``. It returns the verdict, which changes if pickling fails."""

    def save(write: Callable[[Any], object]) -> None:
        if not wait_for_room:
            disk.replace(path, write)
        elif not (keeper and keeper.saves(path, write)):
            disk.when_there_is_room(lambda: disk.replace(path, write), watching=os.path.dirname(path))

    if wait_for_room and disk.is_there(path):  # the job's folder is its working directory
        aside = next(name for name in (f"{path}.{number}" for number in itertools.count(1)) if not disk.is_there(name))
        os.rename(path, aside)
        disk.warn(f"the job's own {path} is now {aside}, since its return value needs that name")

    if verdict.ok or exceptions.is_parsl_wrapper(outcome):
        try:
            save(lambda file: pickles.dump(outcome, file, parsl))
            return verdict
        except pickles.Unpicklable as error:
            verdict, outcome = exceptions.unpicklable(error)
    data, trouble = exceptions.report(outcome, parsl, is_reported=results.CHUNK in getattr(outcome, "__dict__", ()))
    save(lambda file: file.write(data))
    if trouble:
        return Verdict(False, "unpicklable_exception", f"{verdict.reason} (the exception {trouble})")
    return verdict


class Bundle:
    """A job's function and arguments, with the inputs of the tasks that they were loaded for."""

    def __init__(self, files: CallFiles) -> None:
        self.is_parsl = pickles.is_parsl(files.function)
        self._stage = "its modules"
        """What is being loaded, for the message if that fails."""
        self._files = files
        self._function: Any = None
        self._args: list[Any] = []
        self._kwargs: dict[str, Any] = {}
        self._inputs: Inputs | None = None
        self._file: BinaryIO | None = None
        self._given: dict[int, dict[str, Any]] = {0: {}}

    def load(self, tasks: Sequence[int]) -> None:
        files = self._files
        self._stage = "function"
        self._context = main_module.read_context(files.function)
        if self._context.argv:  # first, since a module may parse it as it is imported
            sys.argv[:] = self._context.argv
        self._function = main_module.load(files.function)
        if not callable(self._function):
            raise TypeError(f"it holds a {type(self._function).__name__}, which cannot be called")
        self._stage = "argument"
        self._args, self._kwargs = arguments_in(main_module.load(files.argument))
        self._stage = "map"
        if disk.is_there(files.map):
            self._args, self._kwargs = pathmap.apply(pickles.load(files.map), self._args, self._kwargs)
        self._stage = "inputs"
        path = os.path.join(folder := os.path.dirname(files.function), results.INPUTS)
        if tasks and disk.is_there(path):
            self._file = open(path, "rb")  # noqa: SIM115
            self._inputs = inputs = Inputs(folder, self._file, main_module.load_from)
            if not inputs.is_auto:
                self._given = {call: inputs.of_call(call) for task in tasks for call in inputs.calls_of(task)}
                self._file.close()

    def close(self) -> None:
        """Frees all that was loaded, since pickling the result may need that memory."""
        if self._file:
            self._file.close()
        self._function = self._inputs = self._file = None
        self._args, self._kwargs, self._given = [], {}, {}

    def call(self, task: int | None, prepare: Callable[[], None] | None) -> tuple[Verdict, Any]:
        """Loads what is not loaded yet, and makes the task's calls. It returns the verdict, and the outcome."""
        started, claimer = time.monotonic(), None
        try:
            self._stage = "its modules"
            if prepare:
                prepare()
            if self._function is None:
                self.load(() if task is None else [task])
            if (inputs := self._inputs) and inputs.is_auto:
                claimer = Claimer(inputs.folder, inputs.count, task or 0)
            calls = inputs.calls_of(task or 0) if inputs and not claimer else range(1)
            self._stage = "the submitter's settings"
            submitter_state.restore(self._context)
        except BaseException as error:
            return _failure(error, "bad_bundle", f"cannot load {self._stage}: "), error
        if inputs and claimer:
            return auto_chunk.run(inputs, claimer, self._make, started)
        if inputs and inputs.has_chunks:
            return chunk.Chunk().run(calls, self._make)
        return self._make(calls[0], lambda same: same)

    def _make(self, call: int, copy: Callable[[Any], Any]) -> tuple[Verdict, Any]:
        inputs, args, kwargs = self._inputs, self._args, self._kwargs
        try:
            given = inputs.of_call(call) if inputs and inputs.is_auto else self._given[call]
        except BaseException as error:
            return _failure(error, "exception", "cannot load inputs: "), error
        is_grid = inputs and inputs.is_grid
        positional, keywords = (args, kwargs | given) if is_grid else ([*args, *given.values()], kwargs)
        return invoke(self._function, copy(positional), copy(keywords))


def invoke(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> tuple[Verdict, Any]:
    try:
        value = function(*args, **kwargs)
    except SystemExit as error:
        ok = error.code in (None, 0)
        shown = "" if error.code is None else repr(error.code)[:300]
        return Verdict(ok, "sys_exit", f"the function called sys.exit({shown})"), None if ok else error
    except BaseException as error:
        return _failure(error, "exception", ""), error
    if exceptions.is_parsl_wrapper(value):  # Parsl's apps return their exceptions
        return _failure(value.e_value, "exception", ""), value
    return RETURNED, value


def arguments_in(argument: Any) -> tuple[list[Any], dict[str, Any]]:
    """Returns the positional and the keyword arguments from the unpickled ``argument`` file."""
    if isinstance(argument, Mapping) and set(argument) <= {"args", "kwargs"}:
        args, kwargs = argument.get("args", ()), argument.get("kwargs", {})
        if isinstance(args, (list, tuple)) and isinstance(kwargs, Mapping):
            return list(args), dict(kwargs)
    raise TypeError('it must hold {"args": [...], "kwargs": {...}}')


def _failure(error: BaseException, code: str, prefix: str) -> Verdict:
    if isinstance(error, ForeignCode):
        return Verdict(False, "python_mismatch", f"{prefix}{error}")
    if isinstance(error, ModuleNotFoundError):
        return Verdict(False, "missing_module", f"{prefix}{exceptions.summary(error)} (under {sys.executable})")
    return Verdict(False, code, prefix + exceptions.summary(error))
