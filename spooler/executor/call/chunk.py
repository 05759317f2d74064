"""Runs a chunk, which is several calls of a sweep in one process.

The calls are isolated from each other as far as that is cheap: each gets its own copy of small containers among the
arguments, and its result is pickled as soon as it returns.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
from collections.abc import Iterable
from typing import Any, Callable

from .. import results, term
from ..protocol import RETURNED, Verdict
from ..serialization import exceptions, pickles

_IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, type(None)})
_MAX_COPIED_ITEMS = 1000
_NOT_MADE = Verdict(False, "exception", "the call was not made, since its task was told to stop")

Invoke = Callable[[int, Callable[[Any], Any]], tuple[Verdict, Any]]
"""Makes the call of this number, with its arguments passed through the given function."""


class _Pickled:
    """A result that is pickled at once and loads as the value itself. A later call might change the original object."""

    def __init__(self, value: object) -> None:
        self.data = _dumps(value)

    def __reduce__(self) -> Any:
        return pickle.loads, (self.data,)


class Chunk:
    """The calls that one process makes. ``size`` is roughly how many bytes their results have come to so far."""

    def __init__(self) -> None:
        self.size = 0

    def run(self, calls: Iterable[int], invoke: Invoke) -> tuple[Verdict, Any]:
        """Makes the calls, and returns the verdict with the list of their values.

        If any call failed, it returns the first exception in place of the list. That exception carries every call's
        outcome.
        """
        pid, outcomes = os.getpid(), list[tuple[Verdict, Any]]()
        for call in calls:
            os.environ["SPOOL_CALL"] = str(call)
            verdict, outcome = (
                (_NOT_MADE, InterruptedError(_NOT_MADE.reason)) if is_stopping() else invoke(call, _copy_containers)
            )
            if os.getpid() != pid:
                return verdict, outcome
            outcomes.append(self._kept(verdict, outcome))
        if not (failed := [(verdict, data) for verdict, data in outcomes if not verdict.ok]):
            return RETURNED, [value for _, value in outcomes]  # any other verdict would end a lease
        verdict, first = failed[0][0], pickles.load_from(io.BytesIO(failed[0][1]))
        vars(first)[results.CHUNK] = [(each.ok, _dumps(value) if each.ok else value) for each, value in outcomes]
        reason = f"{len(failed)} of {len(outcomes)} calls failed; the first: {verdict.reason}"
        return verdict._replace(reason=reason), first

    def _kept(self, verdict: Verdict, outcome: Any) -> tuple[Verdict, Any]:
        """Returns a call's outcome in a form that later calls cannot change."""
        try:
            if verdict.ok and type(outcome) not in _IMMUTABLE:
                outcome = _Pickled(outcome)
        except pickles.Unpicklable as error:
            verdict, outcome = exceptions.unpicklable(error)
        if not verdict.ok:
            outcome = exceptions.report(outcome, parsl=False)[0]
        self.size += sys.getsizeof(outcome.data if type(outcome) is _Pickled else outcome)
        return verdict, outcome


def is_stopping() -> bool:
    """Tells whether ``spooler.current`` has caught SIGTERM in this process.

    The job imports its own copy of the executor, apart from the one that runs this code, and a pickled ``stopping``
    belongs to that copy too. Only where Spooler cannot be imported does it belong to this one.
    """
    imported = sys.modules.get("spooler.executor.term")
    return bool(imported and imported.has_come()) or term.has_come()


def _copy_containers(value: Any, depth: int = 6) -> Any:
    """Copies small dicts, lists, sets and tuples, such as a configuration, but not the other objects in them."""
    kind = type(value)
    if kind not in (dict, list, set, tuple) or not depth or len(value) > _MAX_COPIED_ITEMS:
        return value
    if kind is dict:
        return {key: _copy_containers(item, depth - 1) for key, item in value.items()}
    return kind([item if type(item) in _IMMUTABLE else _copy_containers(item, depth - 1) for item in value])


def _dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    pickles.dump(value, buffer, parsl=False)
    return buffer.getvalue()
