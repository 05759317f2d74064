"""Loads a sweep's runs for its table, and at each refresh reads again only the tasks that have changed.

``rows_of`` unpickles results in a child process, so this one never does.
"""

import itertools
import math
import threading
from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from spooler.client.job_metrics import Points
from spooler.client.result_rows import Row, rows_of
from spooler.model.status import Status
from spooler.model.target import Key
from spooler.web.views import log
from spooler.web.views.curves import metrics_of
from spooler.web.visit import Visit

MOST_RUNS = 2000
_MOST_TEXT, _MOST_KEYS = 300, 100


class Runs(NamedTuple):
    """A sweep's first runs."""

    rows: list[Row]
    extremes: Mapping[tuple[Key, int | None], Mapping[str, Points]]
    """For each task and call, just those points of each metric that the table needs."""
    is_whole: bool
    notes: list[str]


class SweepRuns:
    """What has been read of one sweep."""

    def __init__(self) -> None:
        self._rows: dict[Key, list[Row]] = {}
        self._endings: dict[Key, object] = {}
        self._extremes: dict[tuple[Key, int | None], Mapping[str, Points]] = {}
        self._notes: dict[Key, list[str]] = {}
        self._lock = threading.Lock()

    def refreshed(self, visit: Visit) -> Runs:
        with self._lock:
            tasks = list(itertools.islice(visit.client.tasks(visit.job), MOST_RUNS))
            changed = self._load(visit, tasks)
            rows = [(task, row) for task in tasks for row in self._rows.get(task.key, ())]
            rows.sort(key=lambda pair: pair[1].call or 0)  # the calls of an automatic chunk are not neighbours
            is_whole = len(rows) < MOST_RUNS or (
                len(rows) == MOST_RUNS and len(self._rows) >= sum((visit.job.tasks or {}).values())
            )
            shown = [row if task.state.is_final else _waiting(row, task) for task, row in rows[:MOST_RUNS]]
            for row in shown:
                if row.job.key in changed or (row.job.started and not row.job.state.is_final):
                    curves, notes = metrics_of(visit, row)
                    self._extremes[row.job.key, row.call] = {name: _extremes(each) for name, each in curves.items()}
                    self._notes[row.job.key] = list(notes)
            first_notes = next(filter(None, self._notes.values()), [])
            return Runs(shown, dict(self._extremes), is_whole, first_notes)

    def _load(self, visit: Visit, tasks: list[Status]) -> set[Key]:
        """Reads the rows of the tasks that are new or have ended anew, as far as there is room. Returns those tasks."""
        stale, count = [], 0
        for task in tasks:
            if count >= MOST_RUNS:
                break
            count += len(self._rows.get(task.key, ()))
            is_claiming = visit.job.growing and not task.state.is_final
            if is_claiming or self._endings.get(task.key) != _ending(task):
                stale.append(task)
        if not stale:
            return set()
        loaded: dict[Key, list[Row]] = {}
        if visit.job.kind == "function" and visit.client.is_anothers(visit.job):
            self._notes[visit.job.key] = ["the inputs, results and metrics of another user's functions are private"]
            loaded = {task.key: [Row(task, task.state)] for task in stale}
        else:
            for row in rows_of(visit.client, visit.job, "brief", stale, MOST_RUNS):
                result = log.as_text(row.result) if row.result and row.job.kind != "function" else row.result
                brief = replace(row, inputs=_brief(row.inputs), result=_brief(result))
                loaded.setdefault(row.job.key, []).append(brief)
        if sum(map(len, loaded.values())) < MOST_RUNS:  # the others have no calls, and were not just left out
            loaded |= {task.key: [] for task in stale if task.key not in loaded and task.state.is_final}
        self._rows |= loaded
        self._endings |= {task.key: _ending(task) for task in stale if task.key in loaded}
        return set(loaded)


def _ending(task: Status) -> object:
    return task.attempt, task.ended


def _waiting(row: Row, task: Status) -> Row:
    """The row of a live task, whose inputs were read earlier and whose state may have changed since."""
    return replace(row, job=task, state=task.state)


def _brief(value: Any) -> Any:
    """Cuts a long text or list short, since it is kept for as long as the page is open and fills only one cell."""
    if isinstance(value, dict):
        return {key: _brief(item) for key, item in itertools.islice(value.items(), _MOST_KEYS)}
    is_json = isinstance(value, str) and value.startswith("{")  # a command's last line, whose keys become columns
    text = value if isinstance(value, str) else repr(value[:_MOST_TEXT]) if isinstance(value, list) else ""
    return text[:_MOST_TEXT] + "…" if len(text) > _MOST_TEXT and not is_json else value


def _extremes(points: Points) -> Points:
    numbers = [point for point in points if not math.isnan(point[1])] or points
    return [min(numbers, key=itemgetter(1)), max(numbers, key=itemgetter(1)), points[-1]]
