"""The view Sweep: its progress and its failures. The table of runs and their curves are a part."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from starlette.responses import Response

from spooler.client import output
from spooler.client.comparison.direction import higher_is_better
from spooler.client.comparison.means import averaged
from spooler.client.comparison.order import SortKey, parse_sort, sorted_by
from spooler.client.comparison.runs import table_of
from spooler.client.comparison.table import Column, Role, Table, is_number
from spooler.client.result_rows import Row
from spooler.model.states import FAILURES
from spooler.model.status import Status
from spooler.web.views import curves, log
from spooler.web.views.job import heading_and_details
from spooler.web.views.sweep_runs import MOST_RUNS, Runs, SweepRuns
from spooler.web.visit import Visit

_ROWS, _MOST_COLUMNS, _MOST_CURVES = 100, 40, 20
_MOST_FAILURES, _EVIDENCE_LINES = 10, 3
_ROW: Any = object()
"""The key under which a row of the table has its run."""


class Failure(NamedTuple):
    """A task that failed, with the end of its stderr."""

    task: Status
    lines: list[str]


class Heading(NamedTuple):
    """The head of a column."""

    column: Column
    is_numeric: bool
    order: str | None
    """Whether the table is sorted by it "ascending" or "descending"."""
    link: str
    best: float | None
    """The column's best value, if its name tells which end is good."""


def page(visit: Visit) -> Response:
    job = visit.job
    failed = sum(count for state, count in (job.tasks or {}).items() if state in FAILURES)
    failures = []
    if failed and not job.is_redacted:
        failures = visit.site.answers.get(("failures", job.id, failed), lambda: _failures(visit))
    return visit.render("sweep.html", **heading_and_details(visit), failed=failed, failures=failures)


def _failures(visit: Visit) -> list[Failure]:
    tasks = visit.client.some_tasks(visit.job, FAILURES, _MOST_FAILURES)
    ends = (output.end_of_stderr(visit.client, task).rstrip().split("\n")[-_EVIDENCE_LINES:] for task in tasks)
    return [Failure(task, [log.as_text(line) for line in end if line]) for task, end in zip(tasks, ends, strict=True)]


def runs_part(visit: Visit) -> Response:
    job, site = visit.job, visit.site
    if not job.tasks:
        return visit.render("error_part.html", 400, error=f"job {job.key} is not a sweep")
    if not visit.client.is_anothers(job):
        output.folder_of(visit.client, job)  # raises if it has been cleaned, which would otherwise pass for no runs
    known = site.sweeps.get((job.id, job.submitted), SweepRuns, at_least=math.inf)
    runs = site.answers.get(("runs", job.id, job.ended), lambda: known.refreshed(visit))
    visit.warnings += runs.notes
    table = _table(runs)
    inputs = [column.name for column in table.columns if column.role is Role.INPUT]
    mean = visit.query.get("mean") if visit.query.get("mean") in inputs else None
    table, order = _sorted(visit, averaged(table, [mean]) if mean else table)
    first = min(visit.count("row") or 0, max(0, len(table.rows) - 1) // _ROWS * _ROWS)
    rows = table.rows[first : first + _ROWS]
    drawn = _drawn(visit, runs, runs.rows if mean else [row[_ROW] for row in rows])
    folded = {name for column in table.columns for name in (column.spread, column.count)}
    columns = [column for column in table.columns if column.name not in folded]
    return visit.render(
        "runs.html",
        job=job,
        table=table,
        headings=[_heading(visit, column, table, order) for column in columns[:_MOST_COLUMNS]],
        more_columns=len(columns[_MOST_COLUMNS:]),
        rows=[(row.get(_ROW), row) for row in rows],
        first=first,
        per_page=_ROWS,
        limit=None if runs.is_whole else min(MOST_RUNS, len(runs.rows)),
        inputs=inputs,
        mean=mean,
        colours={key: run.colour for key, run in drawn.items()},
        with_curves=sum(map(bool, runs.extremes.values())),
        **curves.charts_of(visit, list(drawn.values())),
    )


def _table(runs: Runs) -> Table:
    table = table_of(runs.rows, lambda row: runs.extremes.get((row.job.key, row.call), {})).choosing((), ())
    return replace(table, rows=[{**cells, _ROW: run} for cells, run in zip(table.rows, runs.rows, strict=True)])


def _sorted(visit: Visit, table: Table) -> tuple[Table, SortKey | None]:
    """A column that is not there, or not yet, leaves the runs in their own order."""
    key = parse_sort(visit.query.get("sort", ""))
    if not (column := next((column for column in table.columns if column.name == key.name), None)):
        return table, None
    key = key._replace(descending=bool(column.higher_is_better) if key.descending is None else key.descending)
    return sorted_by(table, [key]), key


def _heading(visit: Visit, column: Column, table: Table, order: SortKey | None) -> Heading:
    """A click sorts the best first, and a second click the other way round."""
    values = [row[column.name] for row in table.rows if column.name in row]
    descending = order.descending if order and order.name == column.name else None
    goes_down = bool(column.higher_is_better) if descending is None else not descending
    best = None
    if column.role is Role.VALUE and (is_higher := higher_is_better(column.name)) is not None:
        finite = [value for value in values if is_number(value) and math.isfinite(value)]
        best = (max if is_higher else min)(finite) if len(set(finite)) > 1 else None
    return Heading(
        column,
        is_numeric=column.role is not Role.NUMBER and bool(values) and all(map(is_number, values)),
        order=None if descending is None else "descending" if descending else "ascending",
        link=visit.link(sort=f"{column.name}:{'desc' if goes_down else 'asc'}", row=None),
        best=best,
    )


def _drawn(visit: Visit, runs: Runs, rows: list[Row]) -> Mapping[Any, curves.Run]:
    """Returns the curves of the first of these rows that have any, by task and call."""
    rows = [row for row in rows if runs.extremes.get((row.job.key, row.call))][:_MOST_CURVES]
    rows.sort(key=lambda row: (row.job.key, row.call or 0))  # so that sorting the table leaves the colours alone
    return {
        (row.job.key, row.call): curves.Run(
            f"{row.job.key} {curves.inputs_in_words(row)}", number, curves.metrics_of(visit, row).curves
        )
        for number, row in enumerate(rows)
    }
