"""Prints a function's results as JSON, for ``spoolctl``.

It runs with the caller's rights under the submitter's Python, which has the modules that the pickles need. Each line of
stdin names one job or task, and gets a line of stdout with an entry for each of its calls. A line of
``null`` asks for the calls that have not had an entry, which with ``chunksize = "auto"`` no task has claimed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from .. import results
from ..serialization import exceptions, pickles
from ..serialization.sources import SOURCES, Sources
from ..serialization.sweep_inputs import Inputs

_MAX_DEPTH = 20


def main(spare_cloudpickle: str, bundle: str, form: str) -> None:
    """Answers each line of stdin. ``form`` says how to give a result: as "data", as "text", or "none" to omit it."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # importing the project may print
    pickles.import_cloudpickle(spare_cloudpickle)
    if os.path.exists(sources := os.path.join(bundle, SOURCES)):
        Sources(sources).install()
    with results.inputs_of(bundle) as inputs:
        unseen = set(range(inputs.count)) if inputs and inputs.is_auto else set()
        for question in map(json.loads, sys.stdin):
            if question:
                rows = _rows(question[0], question[1], inputs, form)
                unseen.difference_update(row.get("call") for row in rows)
            else:
                rows = _entries(sorted(unseen), inputs) if inputs else []
            print(json.dumps(rows), file=answers, flush=True)


def _entries(calls: Iterable[int], inputs: Inputs) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = [{"call": call, "is_in_chunk": inputs.has_chunks} for call in calls]
    for entry in entries:
        with contextlib.suppress(Exception):  # then the task could not load them either, and has said why
            entry["inputs"] = _as_json(inputs.of_call(entry["call"]))
    return entries


def _rows(folder: str, status: dict[str, Any], inputs: Inputs | None, form: str) -> list[dict[str, Any]]:
    """Returns an entry for each call of a job or task. The entries' keys are fields of the client's ``Row``."""
    calls = _entries(inputs.calls_of(status["task"]), inputs) if inputs and "task" in status else [{}]
    is_chunk = bool(inputs and inputs.has_chunks)
    if form == "none" or not (status["state"] == "completed" or (is_chunk and status["state"] == "failed")):
        return calls
    try:
        value = results.load_result(folder, status["attempt"])
        if status["state"] == "completed":
            outcomes = [(True, each) for each in value] if is_chunk else [(True, value)]
        else:
            outcomes = results.outcomes_in(value) or []
        if outcomes and len(outcomes) != len(calls):
            raise ValueError(f"it has {len(outcomes)} results for {len(calls)} calls, so its files are damaged")
        for call, (returned, outcome) in zip(calls, outcomes):
            if returned:
                call["result"] = _as_json(outcome) if form == "data" else _text(outcome)
            else:
                call["error"] = exceptions.summary(outcome)
    except Exception as error:
        cause = (
            str(error)
            if isinstance(error, results.NotOwn)
            else f"cannot load or show its result with {sys.executable}: {exceptions.summary(error)}"
        )
        return [call | {"error": cause} for call in calls] if status["state"] == "completed" else calls
    return calls


def _text(value: object) -> str:
    return value if isinstance(value, str) else repr(value)


def _as_json(value: Any, depth: int = 0) -> Any:
    """Converts a value to the types that JSON can hold. Any part that has no such form becomes its ``repr``."""
    if isinstance(value, float) and not math.isfinite(value):
        return repr(float(value))
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if depth < _MAX_DEPTH and not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif isinstance(value, tuple) and hasattr(value, "_asdict"):
            value = value._asdict()
        elif hasattr(value, "tolist"):  # an array or a tensor
            return _as_json(value.tolist(), depth + 1)
        if isinstance(value, Mapping):
            return {str(key): _as_json(item, depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple, set, frozenset)):
            return [_as_json(item, depth + 1) for item in value]
    return repr(value)
