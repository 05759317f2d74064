"""Renders the templates. Every value is escaped, and characters that would not show are spelled out."""

import hashlib
import re
import time
from datetime import date, datetime

import jinja2
from markupsafe import Markup
from starlette.responses import Response

from spooler.cli import forecast
from spooler.cli.views import history, plain, report, use
from spooler.model.events import Event
from spooler.model.moment import format_moment
from spooler.model.status import seconds_of
from spooler.model.text import printable
from spooler.model.units import format_duration, format_size, plural
from spooler.web import plotly

_MOMENT = re.compile(r"(2\d{3}-\d\d-\d\d \d\d:\d\d(?::\d\d)?) [\w+-]+")
_EVENTS: dict[str, str] = {
    Event.ACCEPT: "Submitted",
    Event.ACCEPT_HELD: "Submitted as held",
    Event.REJECT: "Rejected",
    Event.WITHDRAW: "Withdrawn",
    Event.HOLD: "Held",
    Event.RELEASE: "Released",
    Event.KILL: "Killed",
    Event.CANCEL: "Cancelled",
    Event.UPDATE: "Updated",
    Event.RETRY: "Retried",
    Event.RETRY_FAILED_TASKS: "Failed tasks retried",
    Event.START: "Started",
    Event.DEPENDENCY_FAILS: "Cancelled",
    Event.BACK_OFF: "Queued again",
    Event.REQUEUE: "Queued again",
    Event.SKIP: "Skipped",
    Event.LAST_TASK_ENDS: "The last task ended",
    Event.NOTIFICATION_FAILS: "A notification failed",
    Event.COMPLETE: "Completed",
    Event.FAIL: "Failed",
    Event.TIME_OUT: "Timed out",
    Event.RUN_OUT_OF_MEMORY: "Ran out of memory",
    Event.STOP: "Stopped",
    Event.LOSE: "Lost",
    Event.PREEMPT: "Pre-empted",
    Event.RESTORE: "Restored",
}


def clock(moment: str | float | None, with_seconds: bool = False) -> str:
    """Returns a timestamp or seconds since the epoch in the server's local time, with no date if it is today's."""
    if moment is None:
        return ""
    seconds = seconds_of(moment) if isinstance(moment, str) else moment
    day, today = date.fromtimestamp(seconds), date.today()
    prefix = "" if day == today else "%b %-d, " if abs(day - today).days < 180 else "%Y-%m-%d "
    return time.strftime(f"{prefix}%H:%M{':%S' if with_seconds else ''}", time.localtime(seconds))


def short_times(text: str) -> str:
    """Writes the full times in a sentence of the daemon's as ``clock`` does. One in another zone stays as it is."""

    def shortened(found: re.Match[str]) -> str:
        try:
            seconds = datetime.fromisoformat(found[1]).timestamp()
        except ValueError:
            return found[0]
        return clock(seconds) if format_moment(seconds) == found[0] else found[0]

    return _MOMENT.sub(shortened, text)


def sentence(text: str) -> str:
    """Starts a text with a capital, and leaves the rest as it is."""
    return text[:1].upper() + text[1:]


def _hours(hours: float) -> str:
    if 0 < hours < report.LEAST_SHOWN:
        return "<0.01"
    return f"{hours:,.{0 if hours >= 100 or not hours else 1 if hours >= 10 else 2}f}"


def _as_text(value: object) -> object:
    if value is None:
        return ""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("spooler.web"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "clock": clock,
    "date_and_time": lambda stamp: time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds_of(stamp))),
    "duration": format_duration,
    "event_in_words": lambda event: _EVENTS.get(event, sentence(event.replace("_", " "))),
    "hours": _hours,
    "label": plain.label,
    "local_time": history.local_time,
    "number": "{:,}".format,
    "percent": "{:.0%}".format,
    "plural": plural,
    "printable": printable,
    "rounded": forecast.rounded,
    "seconds_run": plain.seconds_run,
    "sentence": sentence,
    "short_times": short_times,
    "size": format_size,
    "task_counts": plain.progress,
    "use_in_brief": use.in_brief,
    "when": forecast.when,
    "words": lambda name: name.replace("_", " "),
}
_templates.globals |= {"plotly_url": plotly.URL, "seconds_between": history.seconds_between}
for _name in _templates.list_templates():  # now, since an upgrade may replace the files under a page that is left open
    _templates.get_template(_name)


def html(template: str, status: int = 200, /, **values: object) -> Response:
    body = _templates.get_template(template).render(values).encode(errors="backslashreplace")
    return Response(body, status, {"ETag": f'W/"{hashlib.sha256(body).hexdigest()[:20]}"'}, "text/html")
