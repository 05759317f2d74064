"""Runs a task of a sweep with ``chunksize = "auto"``, which claims one call after another until its time is up.

The time is long enough to be worth a process, and short enough that a crash loses little and other jobs get their turn.
"""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator
from typing import Any

from ..protocol import Verdict
from ..serialization.sweep_inputs import Inputs
from ..system.claims import Claimer
from . import chunk

_LEAST_SECONDS, _USUAL_SECONDS, _MOST_SECONDS = 0.5, 30.0, 600.0
_TIMES_THE_SET_UP, _TIMES_A_LONG_SET_UP = 20, 5
_SHARE_OF_TIME_LIMIT = 0.1
_ASSUMED_TIME_LIMIT = 10.0
_MOST_RESULT_BYTES = 32 << 20


def run(inputs: Inputs, claimer: Claimer, invoke: chunk.Invoke, started: float) -> tuple[Verdict, Any]:
    """Makes the task's calls, and returns as ``Chunk.run`` does. A retry makes just the calls of the earlier attempt.

    ``started`` is when the task began to load its function, on the monotonic clock.
    """
    pid, made = os.getpid(), chunk.Chunk()
    calls = claimer.earlier_calls() or _while_there_is_time(claimer.new_calls(), made, started, _time_limit(inputs))
    verdict, outcome = made.run(calls, invoke)
    if os.getpid() != pid:
        return verdict, outcome
    if not claimer.finish() and verdict.ok:
        verdict = verdict._replace(code="no_calls_left")
    if verdict.ok and not outcome:
        verdict = verdict._replace(reason="no call was left for it")
    return verdict, outcome


def _time_limit(inputs: Inputs) -> float:
    """The limit of the sweep's tasks. Its status has it also where the spool or an update has set it."""
    try:
        with open(os.path.join(inputs.folder, "status.json"), "rb") as file:
            return float(json.load(file)["request"]["time"] or math.inf)
    except (OSError, ValueError):  # a full disk or a power cut has left none for now
        return _ASSUMED_TIME_LIMIT


def _while_there_is_time(calls: Iterator[int], made: chunk.Chunk, started: float, time_limit: float) -> Iterator[int]:
    """Passes on calls until the task has run long enough. It is resumed when the last one has been made.

    A task's set-up is the loading of its function, and whatever its first call took beyond the mean of the others,
    since that call may import a library or load a model. Only a second call tells that from a call that is just slow.
    """
    loading = time.monotonic() - started
    most = loading + min(_MOST_SECONDS, (time_limit - loading) * _SHARE_OF_TIME_LIMIT)
    first = 0.0
    for later, call in enumerate(calls):
        yield call
        spent = time.monotonic() - started
        first = first or spent
        set_up = max(loading, first - (spent - first) / later) if later else first
        enough = max(_LEAST_SECONDS, min(_TIMES_THE_SET_UP * set_up, _USUAL_SECONDS), _TIMES_A_LONG_SET_UP * set_up)
        if spent >= min(enough, most) or made.size >= _MOST_RESULT_BYTES or chunk.is_stopping():
            return
