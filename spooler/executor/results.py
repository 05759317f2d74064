"""Reads the results of finished jobs: for a job that takes another as an argument, the Python API and ``spoolctl``.

It runs with the rights of whoever wants the result. Unpickling runs code, so it loads only a file that no one else can
have written.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, Callable

from .serialization import exceptions, pickles
from .serialization.sources import load_with
from .serialization.sweep_inputs import Inputs
from .system import output_span

INPUTS = ".inputs"
CHUNK = "spool_chunk"
"""The attribute of a chunk's first exception that lists each call's outcome, as (whether it returned, its pickle)."""

Load = Callable[[BinaryIO], Any]

dependency_folders: dict[str, str] = {}
"""In a job's process, the folder of each of the job's dependencies, by id and by ticket."""


class NotOwn(Exception):
    """The file or its folder belongs to another user, so it is not safe to unpickle."""


def open_own(path: str) -> BinaryIO:
    """Opens a file for reading, if both it and its folder belong to this user. It follows no final symbolic link."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    if {os.fstat(descriptor).st_uid, os.stat(os.path.dirname(path)).st_uid} != {os.geteuid()}:
        os.close(descriptor)
        raise NotOwn(f"{path} belongs to another user, and loading it could run their code as you")
    return open(descriptor, "rb")


def _attempt_file(folder: str, attempt: int, name: str) -> str:
    """Returns the path of an attempt's file. A retry may have moved it to ``attempts/`` since the status was read."""
    earlier = os.path.join(folder, "attempts", str(attempt), name)
    return earlier if os.path.lexists(earlier) else os.path.join(folder, name)


def _stdout_of(folder: str, attempt: int) -> str:
    """Returns an attempt's stdout as text, and raises NotOwnOutput if its share of an ``output`` file is in doubt."""
    path, pieces, position = _attempt_file(folder, attempt, "stdout.log"), [], 0
    while True:
        start, piece, end = output_span.piece(path, position, 1 << 20, is_over=True)
        pieces.append(piece)
        position = start + len(piece)
        if not piece or position >= end:
            output_span.check_is_own(path)
            return b"".join(pieces).decode(errors="replace")


def load_result(folder: str, attempt: int, load: Load = pickles.load_nested) -> Any:
    with open_own(_attempt_file(folder, attempt, "result")) as file:
        value = load(file)
    return value.get_exception() if exceptions.is_parsl_wrapper(value) else value


def outcomes_in(error: BaseException) -> list[tuple[bool, Any]] | None:
    """Returns (whether it returned, its value or exception) for each call of the chunk that failed with ``error``.

    It returns None if the exception is not a chunk's.
    """
    chunk = vars(error).get(CHUNK)
    return chunk and [(returned, pickles.load_nested(io.BytesIO(data))) for returned, data in chunk]


@contextlib.contextmanager
def inputs_of(sweep_folder: str) -> Iterator[Inputs | None]:
    """Opens a Python sweep's inputs, to pair them with its results, or yields None if the folder has none.

    A job among the inputs loads as its name, such as "job 7", and not as its result.
    """

    def intercept(module: str, name: str, found: Any) -> Any:
        return "job {}".format if found is result_of else found

    if not os.path.exists(path := os.path.join(sweep_folder, INPUTS)):
        yield None
        return
    with open_own(path) as file:
        yield Inputs(sweep_folder, file, lambda file: pickles.load_from(file, intercept))


def given_to(task: dict[str, Any], inputs: Inputs | None) -> dict[int, dict[str, Any]]:
    """Returns the inputs of each call that a task makes, by the call's number. ``task`` is the task's status."""
    if inputs:
        return {call: inputs.of_call(call) for call in inputs.calls_of(task["task"])}
    return {task["task"]: task.get("inputs") or {"task": task["task"]}}


def result_of(job: str) -> Any:
    """Returns the result of a dependency.

    A job that is passed as an argument is pickled as a call of this function. Pickles in existing spools hold its name,
    so it cannot move.
    """
    if not dependency_folders:  # a spawned worker, which loads the arguments only for the definitions in them
        return None
    folder = dependency_folders[job]
    bundle = os.path.normpath(folder + "/../../..") if "." in job else folder
    return load_with(bundle, lambda: _result_in(folder))


def _result_in(folder: str) -> Any:
    """Returns a job's result. For a sweep, that is a list with (inputs, result) for each call."""
    status = _completed_status(folder)
    if "tasks" not in status:
        return _value(folder, status)
    pairs: dict[int, tuple[dict[str, Any], Any]] = {}
    top = os.path.join(folder, "tasks")
    with inputs_of(folder) as inputs:
        for task in (task for thousand in _numbered_folders(top) for task in _numbered_folders(thousand)):
            if given := given_to(task_status := _completed_status(task), inputs):
                value = _value(task, task_status)
                values = value if inputs and inputs.has_chunks else [value]
                if len(values) != len(given):
                    raise RuntimeError(f"{task} has {len(values)} results for {len(given)} calls, so it is damaged")
                pairs.update(zip(given, zip(given.values(), values)))
            status["tasks"]["completed"] -= 1
    if status["tasks"]["completed"]:
        raise FileNotFoundError(f"some tasks' folders are gone from {top}")
    if inputs and len(pairs) < inputs.count:
        raise RuntimeError(f"the sweep in {folder} has results for only {len(pairs)} of its {inputs.count} calls")
    return [pairs[call] for call in sorted(pairs)]


def _numbered_folders(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(filter(str.isdecimal, os.listdir(folder)), key=int)]


def _completed_status(folder: str) -> Any:
    with open(os.path.join(folder, "status.json"), "rb") as file:
        status = json.load(file)
    if status["state"] != "completed":
        raise RuntimeError(f"the job in {folder} is {status['state']} now, so its result cannot be passed on")
    return status


def _value(folder: str, status: dict[str, Any]) -> Any:
    return (load_result if status["kind"] == "function" else _stdout_of)(folder, status["attempt"])
