"""Parses the ends of a period in the past, as ``--since`` and ``--until`` take them.

Days and times are local to the process that calls this, so a client parses them and sends timestamps. The message of a
ValueError from here is written to follow "KEY VALUE".
"""

import contextlib
import re
from datetime import date, datetime, timedelta

from spooler.model.moment import seconds_at
from spooler.model.units import parse_duration

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NAMED_DAY = r"(?P<last>last[- ]+)?(?P<day>[a-z]{3,})(?:\s+(?P<clock>\d\d?:\d\d.*))?"
_DATE = r"\d{4}-\d\d?-\d\d?"
_NOT_A_TIME = "is not a time; write 2h, yesterday, tuesday, last-tuesday, 2027-01-05 or 2027-01-05T08:00"


def span_of(value: object, now: float) -> tuple[float, float]:
    """Returns the first and the last millisecond that a value names, in seconds since the epoch.

    They differ only for a whole day. A ``timedelta`` is a time ago, and a ``date`` or a ``datetime`` is itself.
    """
    text = f"{value.total_seconds():.3f}s" if isinstance(value, timedelta) else str(value).strip().lower()
    today = date.fromtimestamp(now)
    if text == "now":
        return now, now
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
