"""Reads the metrics of runs and makes charts of them, for a job's part "curves" and for a sweep."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from starlette.responses import Response

from spooler.client import output
from spooler.client.comparison.direction import higher_is_better
from spooler.client.job_metrics import MetricsReader, Points, thinned
from spooler.client.result_rows import Row, rows_of
from spooler.model.text import printable
from spooler.web.visit import Visit

_MOST_POINTS = 400
_MOST_CHARTS, _MOST_CURVES = 6, 20
_LARGEST = 1e300
"""An axis cannot be worked out for values beyond this."""
_FAR = 3
"""A run has diverged if it gets this many times as far from the best value as the median run does."""
_LARGEST_FILE = 64 << 20
"""A file is read whole, into some fifteen times its size."""


class Metrics(NamedTuple):
    """What one run has logged, thinned for drawing, and what the user should know about that."""

    curves: Mapping[str, Points]
    notes: Sequence[str]


class Run(NamedTuple):
    """A run's curves, with what tells them from those of others."""

    label: str
    colour: int
    """The curve's number. Past the last colour, they come again as dotted lines."""
    curves: Mapping[str, Points]


class Chart(NamedTuple):
    """One metric's chart. ``charts.js`` draws it from ``data``."""

    title: str
    data: Mapping[str, object]
    last: str | None
    """The latest value, if there is only one curve."""
    notes: Sequence[str]
    off_scale: Sequence[str]
    """The labels of the runs that go beyond the axis, the furthest first."""


def metrics_of(visit: Visit, row: Row) -> Metrics:
    def read() -> Metrics:
        reader = MetricsReader(visit.client, _LARGEST_FILE)
        curves = {name: thinned(points, _MOST_POINTS) for name, points in reader.read(row).items()}
        return Metrics(curves, reader.notes())

    job = row.job
    key = job.key, row.call, job.attempt, job.ended
    return visit.site.curves.get(key, read, at_least=math.inf if job.state.is_final else 0)


def part(visit: Visit) -> Response:
    """A task that makes several calls has a curve for each."""
    job = visit.job
    rows = [Row(job, job.state)]
    if job.started and not visit.client.is_anothers(job):
        output.folder_of(visit.client, job)  # raises if it has been cleaned, which would otherwise pass for no metrics
    if job.kind == "function" and job.task is not None and job.started and not visit.client.is_anothers(job):
        key = "calls", job.key, job.attempt, job.ended
        rows = visit.site.answers.get(key, lambda: list(rows_of(visit.client, job, "none"))[:_MOST_CURVES], 60) or rows
    found = [metrics_of(visit, row) for row in rows]
    visit.warnings += found[0].notes
    runs = [
        Run(inputs_in_words(row) if rows[1:] else job.name, number, metrics.curves)
        for number, (row, metrics) in enumerate(zip(rows, found, strict=True))
    ]
    return visit.render("curves.html", job=job, **charts_of(visit, runs))


def inputs_in_words(row: Row) -> str:
    return " ".join(f"{name}={value}" for name, value in row.inputs.items())[:120]


def charts_of(visit: Visit, runs: Sequence[Run]) -> dict[str, object]:
    """Returns the values for the macro ``metric_charts``: the first few metrics, or the one that the query names."""
    names = list(dict.fromkeys(name for run in runs for name in run.curves))
    chosen = [name for name in names if name == visit.query.get("metric")] or names[:_MOST_CHARTS]
    is_log, is_whole = "log" in visit.query, "whole" in visit.query
    charts = [_chart(name, [run for run in runs if name in run.curves], is_log, is_whole) for name in chosen]
    return {"metric_names": names, "charts": charts}


def _chart(name: str, runs: Sequence[Run], is_log: bool, is_whole: bool) -> Chart:
    """A value that cannot be drawn leaves a gap, and a note says so."""
    series, diverged, is_cut = [], [], False
    for run in runs:
        points = [(step, value) for step, value in run.curves[name] if abs(step) < _LARGEST]
        if gaps := [(step, value) for step, value in points if not abs(value) < _LARGEST]:
            diverged.append((run.label, *gaps[0]))
        is_cut |= is_log and any(value <= 0 for _, value in points)
        values = [float(f"{value:.7g}") if abs(value) < _LARGEST else None for _, value in points]
        series.append({"name": printable(run.label), "colour": run.colour, "x": [x for x, _ in points], "y": values})
    notes = ["values of 0 and below are left out of a logarithmic scale"] if is_cut else []
    if diverged:
        label, step, value = diverged[0]
        who = f" in {label}" + (f", and in {len(diverged) - 1} more" if diverged[1:] else "") if runs[1:] else ""
        notes.append(f"{'NaN' if math.isnan(value) else f'{value:g}'} at step {step}{who}")
    last = None if runs[1:] else "{1:.4g} at step {0}".format(*runs[0].curves[name][-1])
    ends, off_scale = (None, []) if is_log or is_whole else range_without_diverged(name, runs)
    data = {"kind": "lines", "log": is_log, "whole": is_whole, "range": ends, "series": series}
    return Chart(name, data, last, notes, off_scale)


def range_without_diverged(name: str, runs: Sequence[Run]) -> tuple[list[float] | None, list[str]]:
    """Returns the ends of an axis that a few far-off runs do not flatten, and their labels; or None if all fit.

    Only the bad end is ever cut, since the one run that learns is far off too. So the name must tell which that is.
    """
    if (is_higher := higher_is_better(name)) is None:
        return None, []
    sign = -1 if is_higher else 1
    each = ((run.label, [sign * value for _, value in run.curves[name] if abs(value) < _LARGEST]) for run in runs)
    if not (extremes := [(label, min(values), max(values)) for label, values in each if values]):
        return None, []
    best, worsts = min(low for _, low, _ in extremes), [worst for _, _, worst in extremes]
    reach = _FAR * (statistics.median_low(worsts) - best)
    top = max(worst for worst in worsts if worst - best <= reach)
    if not reach or max(worsts) - best < _FAR * (top - best):
        return None, []
    margin = (top - best) / 20
    ends = sorted([sign * (best - margin), sign * (top + margin)])
    return ends, [label for label, _, worst in sorted(extremes, key=lambda each: -each[2]) if worst > top]
