"""Parses moments as people write them: a time of day, a date and time, or a time from now.

A moment stays text until ``seconds_at`` fixes it, in the time zone of the process that calls it. A client does that
before it writes a drop or sends a request, so the zone is the user's and not the daemon's.

The message of a ValueError from here is written to follow "KEY = VALUE".
"""

import re
import time
from datetime import datetime, timedelta, timezone

from spooler.model.units import parse_duration

_CLOCK = r"(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.(?P<fraction>\d{1,9}))?)?"
_ZONE = r"(?P<zone>z|utc|(?P<sign>[-+])(?P<zone_hours>[01]\d)(?::?(?P<zone_minutes>[0-5]\d))?)"
_MOMENT = rf"(?:(?P<year>\d{{4}})-(?P<month>\d\d?)-(?P<day>\d\d?)(?:t|\s+|$))?(?:{_CLOCK}\s*{_ZONE}?)?"
_FORMS = "write 22:00, 2027-01-05T08:00 or +2h"
_YEARS = range(1971, 2200)


def parse_moment(value: object) -> str:
    """Checks a moment, and returns it as text. It also takes the dates and times of TOML, and a ``timedelta``."""
    if isinstance(value, timedelta):
        value = f"+{value.total_seconds():.3f}s"
    if not isinstance(value, str) and not hasattr(value, "isoformat"):
        raise ValueError(f"is not a time; {_FORMS}")
    text = str(value).strip()
    seconds_at(text, time.time())
    return text


def seconds_at(moment: str, now: float) -> float:
    """The moment in seconds since the epoch. A time of day means the next time that the clock shows it."""
    text = moment.lower()
    if text == "now":
        return now
    if text.startswith(("+", "now+")):
        return now + _delay(text.partition("+")[2])
    if not text or not (match := re.fullmatch(_MOMENT, text, re.ASCII)):
        raise ValueError(f"is not a time; {_FORMS}")
    zone = None
    if match["zone"]:
        offset = timedelta(hours=int(match["zone_hours"] or 0), minutes=int(match["zone_minutes"] or 0))
        zone = timezone(-offset if match["sign"] == "-" else offset)
    today = datetime.fromtimestamp(now, zone)
    year, month, day = (int(match[part] or getattr(today, part)) for part in ("year", "month", "day"))
    hour, minute, second = (int(match[part] or 0) for part in ("hour", "minute", "second"))
    if year not in _YEARS:
        raise ValueError(f"is not between the years {_YEARS[0]} and {_YEARS[-1]}")
    try:
        found = datetime(year, month, day, hour, minute, second, tzinfo=zone)
    except ValueError as error:
        raise ValueError(f"is not a time: {error}") from None
    if not match["year"] and found.timestamp() < now:
        found += timedelta(days=1)  # on the clock, so it is 23 or 25 hours across a change to or from summer time
    return found.timestamp() + float(f"0.{match['fraction'] or 0}")


def _delay(text: str) -> float:
    try:
        return parse_duration(text, needs_unit=True)
    except ValueError:
        raise ValueError("is not a time from now; write +30m, +2h or +1d") from None


def fixed(moment: str) -> str:
    """The moment as seen from here and now, in a form that means the same anywhere and at any later time."""
    at = datetime.fromtimestamp(seconds_at(moment, time.time()), timezone.utc)
    return at.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def format_moment(seconds: float) -> str:
    """The local date and time with its zone. Seconds are left out if they are zero."""
    local = time.localtime(seconds)
    return time.strftime(f"%Y-%m-%d %H:%M{':%S' if local.tm_sec else ''} %Z", local)
