"""Puts a job's forecast into words."""

import time

from spooler.model import api
from spooler.model.states import State
from spooler.model.status import Status, seconds_of
from spooler.model.units import format_duration

_SOON = 1.0


def in_full(job: Status, forecast: api.JobForecast | None) -> str | None:
    """Returns when a queued job is likely to start and end, or a running one to end, and the time left to its limit."""
    if not forecast:
        return None
    parts = [of_start(forecast)] if job.state is State.QUEUED else []
    if forecast.end:
        parts.append(f"likely to end {when(forecast.end)}")
    elif job.state is State.RUNNING:
        parts.append(f"no likely end, since {forecast.why_none}")
    if job.state is State.RUNNING and job.request.time and job.started and not job.tasks:
        parts.append(f"{rounded(max(0, seconds_of(job.started) + job.request.time - time.time()))} left to its limit")
    return "; ".join(parts)


def of_start(forecast: api.JobForecast) -> str:
    if not (forecast.start and forecast.earliest and forecast.latest):
        return f"no forecast: {forecast.why_none}"
    earliest, latest = (_from_now(stamp) for stamp in (forecast.earliest, forecast.latest))
    span = "" if earliest == latest else f" ({earliest} to {latest})"
    return f"likely to start {when(forecast.start)}{span}"


def starts_at_once(forecast: api.JobForecast) -> bool:
    return bool(forecast.latest and _from_now(forecast.latest) == "now")


def in_brief(forecast: api.JobForecast | None) -> str:
    """Returns the cell for the table's column LIKELY."""
    if forecast and forecast.start:
        return f"start {when(forecast.start)}"
    return f"end {when(forecast.end)}" if forecast and forecast.end else "-"


def when(stamp: str) -> str:
    return "now" if (words := _from_now(stamp)) == "now" else f"in {words}"


def _from_now(stamp: str) -> str:
    return "now" if (seconds := seconds_of(stamp) - time.time()) < _SOON else rounded(seconds)


def rounded(seconds: float) -> str:
    """A forecast is never exact to the second over an hour, nor to the minute over a day."""
    step = 1 if seconds < 600 else 60 if seconds < 6 * 3600 else 3600
    return format_duration(round(seconds / step) * step)
