"""Writes a report of use as tables, as JSON or as CSV."""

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
_TEXT_COLUMNS = "USER", "NAME"
_OUTCOME_COLUMNS = {key: key.upper() for key in (*api.OUTCOMES, "running")} | {"out_of_memory": "OOM"}
LEAST_SHOWN = 0.005
"""Fewer hours than this round to 0.00."""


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


def tables(report: api.UsageReport, by_name: bool, is_narrowed: bool) -> str:
    """Returns the table of use and the table of outcomes, which are apart so that each fits into 80 columns.

    ``is_narrowed`` says that a selector has left jobs out.
    """
    total, period = report.total, f"from {_moment(report.since)} to {_moment(report.until)}"
    job, completeness = "matching job" if is_narrowed else "job", gap(report) or _completeness(report)
    if not report.rows:
        return f"no {job} ran {period}\n{completeness}"
    rows = [_cells(row) for row in _in_order(report.rows)]
    rows += [_cells(total) | {"USER": "total", "NAME": ""}] if len(rows) > 1 else []
    whose = ["USER", "NAME"] if by_name else ["USER"]
    use = ["JOBS", "WAIT", "MAX-WAIT", "CPU-H", "CPU-USED"] + ["GPU-H", "GPU-USED", "GPU-IDLE"] * bool(total.gpu_hours)
    outcomes = [heading for key, heading in _OUTCOME_COLUMNS.items() if getattr(total, key)]
    return "\n".join(
        [
            f"{job}s that ran {period}",
            *_lines(rows, whose + use),
            *_unmeasured(total, any("?" in (row["CPU-USED"], row["GPU-USED"]) for row in rows)),
            "\nhow their attempts ended; jobs that never started are not counted",
            *_lines(rows, whose + outcomes),
            f"\n{completeness}",
        ]
    )


def _lines(rows: Sequence[dict[str, str]], headings: Sequence[str]) -> list[str]:
    widths = {heading: max(len(heading), *(len(row[heading]) for row in rows)) for heading in headings}
    return [
        "  ".join((str.ljust if each in _TEXT_COLUMNS else str.rjust)(row[each], widths[each]) for each in headings)
        for row in (dict(zip(headings, headings, strict=True)), *rows)
    ]


def _unmeasured(total: api.UsageRow, has_unknown: bool) -> list[str]:
    """The note that explains the marks in the table of use, if it has any."""
    parts = {"CPU": total.cpu_hours_unmeasured, "GPU": total.gpu_hours_unmeasured}
    if not has_unknown and max(parts.values()) < LEAST_SHOWN:
        return []
    amounts = " and ".join(f"{_hours(hours)} {unit}-H" for unit, hours in parts.items() if hours)
    return [f"not measured: {amounts}; ? is unknown, + is at least"]


def _cells(row: api.UsageRow) -> dict[str, str]:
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
        **{heading: str(getattr(row, key)) for key, heading in _OUTCOME_COLUMNS.items()},
    }


def _wait(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def _hours(hours: float | None, unmeasured: float = 0.0) -> str:
    """An unmeasured part that is too small to show, like that of a job which could not start, gets no mark."""
    if hours is None:
        return "?"
    return ("<0.01" if 0 < hours < LEAST_SHOWN else f"{hours:.2f}") + "+" * (unmeasured >= LEAST_SHOWN)
