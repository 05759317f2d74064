"""Writes a report of use as a table, as JSON or as CSV."""

import csv
import json
from collections.abc import Sequence
from typing import Any, TextIO

from spooler.executor.injob.csv_cells import cell
from spooler.model import api
from spooler.model.moment import format_moment
from spooler.model.status import seconds_of
from spooler.model.text import printable
from spooler.model.units import format_duration

_HIDDEN = "-"
_TEXT_COLUMNS = "USER", "NAME", "OUTCOMES"


def _in_order(rows: Sequence[api.UsageRow]) -> list[api.UsageRow]:
    """The largest use first, within each period."""
    return sorted(rows, key=lambda row: (row.since, -row.gpu_hours, -row.cpu_hours))


def keys(by_name: bool) -> list[str]:
    """The keys of a row in JSON, and the columns of CSV."""
    own = [key for key in api.UsageRow.__annotations__ if key not in ("since", "until") and (by_name or key != "name")]
    return [*own, "since", "until", "complete_from"]


def _objects(report: api.UsageReport, by_name: bool) -> list[dict[str, Any]]:
    wanted = keys(by_name)
    rows = (vars(row) | {"complete_from": report.complete_from} for row in _in_order(report.rows))
    return [{key: row[key] for key in wanted} for row in rows]


def write_json(report: api.UsageReport, file: TextIO, by_name: bool) -> None:
    print("[" + ",\n ".join(map(json.dumps, _objects(report, by_name))) + "]", file=file)


def write_csv(report: api.UsageReport, file: TextIO, by_name: bool) -> None:
    """What is not known is an empty cell, and no name can become a spreadsheet's formula."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(keys(by_name))
    writer.writerows(map(cell, row.values()) for row in _objects(report, by_name))


def gap(report: api.UsageReport) -> str | None:
    """A warning, if the period begins before the history is complete."""
    return f"{_completeness(report)}; attempts before that may be missing" if _has_gap(report) else None


def _has_gap(report: api.UsageReport) -> bool:
    return report.since < report.complete_from


def _completeness(report: api.UsageReport) -> str:
    return f"the history is complete from {_moment(report.complete_from)}"


def _moment(stamp: str) -> str:
    return format_moment(seconds_of(stamp))


def table(report: api.UsageReport, by_name: bool) -> str:
    """Returns the period, the rows with their total, and notes on what is not known."""
    total, period = report.total, f"from {_moment(report.since)} to {_moment(report.until)}"
    completeness = gap(report) or _completeness(report)
    if not report.rows:
        return f"no job ran {period}\n{completeness}"
    rows = [_cells(row) for row in _in_order(report.rows)]
    rows += [_cells(total) | {"USER": "total", "NAME": ""}] if len(rows) > 1 else []
    left_out = ["NAME"] * (not by_name) + ["GPU-H", "GPU-USED", "GPU-IDLE"] * (not total.gpu_hours)
    headings = [heading for heading in rows[0] if heading not in left_out]
    widths = {heading: max(len(heading), *(len(row[heading]) for row in rows)) for heading in headings}
    lines = [
        "  ".join((str.ljust if each in _TEXT_COLUMNS else str.rjust)(row[each], widths[each]) for each in headings)
        for row in (dict(zip(headings, headings, strict=True)), *rows)
    ]
    unmeasured = [
        f"{_hours(hours)} {unit}-hours"
        for unit, hours in (("CPU", total.cpu_hours_unmeasured), ("GPU", total.gpu_hours_unmeasured))
        if hours
    ]
    notes = [f"the use of {' and '.join(unmeasured)} was not measured: ? is unknown, + is at least"] * bool(unmeasured)
    return "\n".join([period, *map(str.rstrip, lines), *notes, completeness])


def _cells(row: api.UsageRow) -> dict[str, str]:
    counts = ((getattr(row, outcome), outcome) for outcome in (*api.OUTCOMES, "running"))
    return {
        "USER": printable(row.user),
        "NAME": _HIDDEN if row.name is None else printable(row.name),
        "JOBS": str(row.jobs),
        "WAIT": _wait(row.mean_wait),
        "MAX-WAIT": _wait(row.max_wait),
        "CPU-H": _hours(row.cpu_hours),
        "CPU-USED": _hours(row.cpu_hours_used, row.cpu_hours_unmeasured),
        "GPU-H": _hours(row.gpu_hours),
        "GPU-USED": _hours(row.gpu_hours_used, row.gpu_hours_unmeasured),
        "GPU-IDLE": _hours(row.gpu_hours_idle, row.gpu_hours_unmeasured),
        "OUTCOMES": ", ".join(f"{count} {outcome}" for count, outcome in counts if count),
    }


def _wait(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def _hours(hours: float | None, unmeasured: float = 0.0) -> str:
    if hours is None:
        return "?"
    return ("<0.01" if 0 < hours < 0.005 else f"{hours:.2f}") + "+" * bool(unmeasured)
