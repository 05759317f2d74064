"""Parses the ends of a period in the past, as ``--since`` and ``--until`` take them.

Days and times are local to the process that calls this, so a client parses them and sends timestamps. The message of a
ValueError from here is written to follow "KEY VALUE".
"""

import contextlib
import re
from datetime import date, datetime, timedelta

from spooler.model.errors import SpoolError, quote
from spooler.model.moment import format_moment, seconds_at
from spooler.model.units import parse_duration

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NAMED_DAY = r"(?P<last>last[- ]+)?(?P<day>[a-z]{3,})(?:\s+(?P<clock>\d\d?:\d\d.*))?"
_DATE = r"\d{4}-\d\d?-\d\d?"
_MONTH = r"\d{4}-\d\d?"
_NOT_A_TIME = "is not a time; write 2h, yesterday, tuesday, last-tuesday, last-month, 2027-01-05 or 2027-01-05T08:00"
_USUAL_LENGTH = 30 * 86400


def bounds(since: str | None, until: str | None, now: float, dashes: str = "--") -> tuple[float, float]:
    """Returns a report's start, and the first moment after it. It ends now and lasts 30 days, unless these say."""
    first, last = spans_of(since, until, now, dashes)
    end = now if not last else last[0] if last[0] == last[1] else round(last[1] + 0.001)
    start = first[0] if first else max(0, min(end, now) - _USUAL_LENGTH)
    if start > now:
        raise SpoolError(f"{dashes}since {quote(since)} means {format_moment(start)}, which has not come yet")
    return start, end


def spans_of(
    since: object, until: object, now: float, dashes: str
) -> tuple[tuple[float, float] | None, tuple[float, float] | None]:
    """Returns ``span_of`` each end that is given. A SpoolError puts ``dashes`` before the name of a bad one."""

    def span(key: str, value: object) -> tuple[float, float] | None:
        try:
            return None if value is None else span_of(value, now)
        except ValueError as error:
            raise SpoolError(f"{dashes}{key} {quote(value)} {error}") from None

    first, last = span("since", since), span("until", until)
    if first and last and last[1] < first[0]:
        raise SpoolError(
            f"{dashes}until {quote(until)} means {format_moment(last[1])}, "
            f"which is before {dashes}since {quote(since)}, {format_moment(first[0])}"
        )
    return first, last


def span_of(value: object, now: float) -> tuple[float, float]:
    """Returns the first and the last millisecond that a value names, in seconds since the epoch.

    They differ only for a day or a month. A ``timedelta`` is a time ago, and a ``date`` or a ``datetime`` is itself.
    """
    text = f"{value.total_seconds():.3f}s" if isinstance(value, timedelta) else str(value).strip().lower()
    today = date.fromtimestamp(now)
    if text == "now":
        return now, now
    if month := re.fullmatch(r"(this|last)[- ]+month", text):
        text = f"{today if month[1] == 'this' else today.replace(day=1) - timedelta(days=1):%Y-%m}"
    if re.fullmatch(_MONTH, text):
        first = seconds_at(f"{text}-01", now)
        following = (date.fromtimestamp(first) + timedelta(days=31)).replace(day=1)
        return first, datetime.combine(following, datetime.min.time()).timestamp() - 0.001
    if named := re.fullmatch(_NAMED_DAY, text):
        text = f"{_day_named(named['day'], bool(named['last']), today)} {named['clock'] or ''}".strip()
    elif re.match(r"\d\d?:\d\d", text):
        text = f"{today} {text}"
    if re.match(_DATE, text):
        first = seconds_at(text, now)
        if not re.fullmatch(_DATE, text):
            return first, first
        midnight = datetime.combine(date.fromtimestamp(first) + timedelta(days=1), datetime.min.time())
        return first, midnight.timestamp() - 0.001  # by the clock, since a day may have 23 or 25 hours
    with contextlib.suppress(ValueError):
        then = max(0, now - parse_duration(text.removesuffix(" ago"), needs_unit=True))
        return then, then
    raise ValueError(_NOT_A_TIME)


def _day_named(word: str, is_before_today: bool, today: date) -> date:
    """Returns today, yesterday, or the latest day with a weekday's name or the start of it."""
    if word in ("today", "yesterday") and not is_before_today:
        return today - timedelta(days=word == "yesterday")
    for number, name in enumerate(_WEEKDAYS):
        if name.startswith(word):
            return today - timedelta(days=(today.weekday() - number) % 7 or 7 * is_before_today)
    raise ValueError(_NOT_A_TIME)
