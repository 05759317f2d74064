"""The view Usage: the report for a period, as totals, charts by day, a table and CSV."""

import io
import time
from collections import defaultdict
from datetime import date
from typing import NamedTuple

from starlette.responses import Response

from spooler.cli.views import report as report_view
from spooler.client import usage
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.period import bounds
from spooler.model.status import seconds_of
from spooler.model.text import printable
from spooler.web.visit import Visit

_PERIODS = {
    "Today": ("today", None),
    "7 days": ("7d", None),
    "30 days": (None, None),
    "This month": ("this-month", None),
    "Last month": ("last-month", "last-month"),
    "A year": ("365d", None),
}
_MOST_ROWS = 200
_MOST_DAYS = 400


class _Answers(NamedTuple):
    """The report, and the same period's by day and user unless it is too long."""

    report: api.UsageReport
    days: api.UsageReport | None


def page(visit: Visit) -> Response:
    visit.need_daemon()
    values: dict[str, object] = {"periods": _PERIODS, "by_name": _is_by_name(visit)}
    try:
        report, days = visit.site.answers.get(("usage", *sorted(visit.query.items())), lambda: _ask(visit))
    except SpoolError as error:  # the form stays on the page, so that the user can mend it
        if visit.finds_outage():
            raise
        return visit.render("usage.html", 400, error=str(error), **values)
    rows = sorted(report.rows, key=lambda row: (-row.gpu_hours, -row.cpu_hours))
    kinds = {"GPU": "gpu_hours"} if report.total.gpu_hours else {}
    charts = {kind: _chart(visit, days, key) for kind, key in (kinds | {"CPU": "cpu_hours"}).items() if days}
    return visit.render(
        "usage.html",
        error=None,
        report=report,
        rows=rows[:_MOST_ROWS],
        gap=report_view.gap(report),
        charts=charts,
        least_shown=report_view.LEAST_SHOWN,
        outcomes=(*api.OUTCOMES, "running"),
        **values,
    )


def as_csv(visit: Visit) -> Response:
    visit.need_daemon()
    report, text = _report(visit), io.StringIO()
    report_view.write_csv(report, text, _is_by_name(visit))
    first, last = (date.fromtimestamp(at) for at in (seconds_of(report.since), seconds_of(report.until) - 0.001))
    headers = {"Content-Disposition": f'attachment; filename="usage-{first}-to-{last}.csv"'}
    return Response(text.getvalue().encode(errors="backslashreplace"), headers=headers, media_type="text/csv")


def _is_by_name(visit: Visit) -> bool:
    """A personal spool has one user, so its names say more."""
    return (visit.choice("by", ("user", "name")) or ("user" if visit.client.is_shared else "name")) == "name"


def _report(visit: Visit) -> api.UsageReport:
    since, until = bounds(visit.query.get("since"), visit.query.get("until"), time.time(), dashes="")
    return usage.report(visit.client, since, until, by_name=_is_by_name(visit))


def _ask(visit: Visit) -> _Answers:
    report = _report(visit)
    since, until = seconds_of(report.since), seconds_of(report.until)
    has_days = report.rows and until - since <= _MOST_DAYS * 86400
    return _Answers(report, usage.report(visit.client, since, until, by_day=True) if has_days else None)


def _chart(visit: Visit, days: api.UsageReport, key: str) -> dict[str, object]:
    """Returns what ``charts.js`` draws: each day's booked hours, stacked by user."""
    by_user: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for row in days.rows:
        if hours := getattr(row, key):
            by_user[row.user][str(date.fromtimestamp(seconds_of(row.since)))] = hours
    series = [
        {"name": printable(user), "colour": visit.colour_of(user), "x": list(hours), "y": list(hours.values())}
        for user, hours in sorted(by_user.items())
    ]
    ends = seconds_of(days.since), seconds_of(days.until) - 0.001
    return {"kind": "days", "series": series, "days": [str(date.fromtimestamp(at)) for at in ends]}
