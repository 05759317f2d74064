"""Runs a task of a sweep with ``chunksize = "auto"``, which claims one call after another until its time is up.

The time is long enough to be worth a process, and short enough that a crash loses little and other jobs get their turn.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Any

from ..protocol import Verdict
from ..serialization.claims import Claimer
from ..serialization.sweep_inputs import Inputs
from . import chunk

_LEAST_SECONDS, _MOST_SECONDS = 0.5, 30.0
_TIMES_THE_SET_UP = 20
_SHARE_OF_TIME_LIMIT = 0.1
_MOST_RESULT_BYTES = 32 << 20


def run(inputs: Inputs, claimer: Claimer, invoke: chunk.Invoke, started: float) -> tuple[Verdict, Any]:
    """Makes the task's calls, and returns as ``Chunk.run`` does. A retry makes just the calls of the earlier attempt.

    ``started`` is when the task began to load its function, on the monotonic clock.
    """
    pid, made = os.getpid(), chunk.Chunk()
    calls = claimer.earlier_calls() or _while_there_is_time(claimer.new_calls(), made, started, inputs.time_limit)
    verdict, outcome = made.run(calls, invoke)
    if os.getpid() == pid and not claimer.finish() and verdict.ok:
        verdict = Verdict(True, "no_calls_left", verdict.reason if outcome else "no call was left for it")
    return verdict, outcome


def _while_there_is_time(
    calls: Iterator[int], made: chunk.Chunk, started: float, time_limit: float | None
) -> Iterator[int]:
    """Passes on calls until the task has run long enough. It is resumed when the last one has been made.

    A task's set-up is the loading of its function, and whatever its first call took beyond the mean of the others,
    since that call may import a library or load a model.
    """
    most = min(_MOST_SECONDS, time_limit * _SHARE_OF_TIME_LIMIT) if time_limit else _MOST_SECONDS
    first = 0.0
    for later, call in enumerate(calls):
        yield call
        spent = time.monotonic() - started
        first = first or spent
        set_up = first - (spent - first) / later if later else first
        is_time_up = spent >= most or (spent >= _LEAST_SECONDS and spent >= _TIMES_THE_SET_UP * set_up)
        if is_time_up or made.size >= _MOST_RESULT_BYTES or chunk.is_stopping():
            return
