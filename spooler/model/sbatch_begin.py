"""Translates the value of ``#SBATCH --begin`` into one of our ``begin`` option."""

import re
from datetime import date, timedelta

from spooler.model.errors import SpoolError, quote
from spooler.model.moment import parse_moment

_NAMED_TIMES = {"midnight": "00:00", "elevenses": "11:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_CLOCK = r"(?:^|(?<=[-t\s]))(\d\d?)(?:(:\d\d(?::\d\d)?)\s*([ap]m)?|\s*([ap]m))$"
_MONTH_FIRST = r"(\d\d?)[/.](\d\d?)(?:[/.](?:20)?(\d\d))?|(\d\d)(\d\d)(\d\d)?"


def translate_begin(value: str) -> str:
    """Slurm's dates have the month first, and a bare number after ``now+`` is seconds."""
    text = value.strip().lower()
    if re.fullmatch(r"now\s*-\s*\d+\s*[a-z]*", text):
        return "now"
    if later := re.fullmatch(r"now\s*\+\s*(\d+)\s*([a-z]*)", text):
        text = f"+{later[1]}{later[2] or 's'}"
    elif not text.startswith("+"):
        day, clock = _split(text)
        text = " ".join(filter(None, (_date(day), clock)))
    try:
        return parse_moment(text)
    except ValueError:
        forms = "write 22:00, 2027-01-05T08:00 or now+2hours"
        raise SpoolError(f"--begin {quote(value)} is not a time as Slurm writes it; {forms}") from None


def _split(text: str) -> tuple[str, str]:
    """Returns the date as it was written, and the time of day on the 24-hour clock. Either may be empty."""
    for name, clock in _NAMED_TIMES.items():
        text = text.replace(name, clock)
    if not (match := re.search(_CLOCK, text)):
        return text, ""
    hour, half = int(match[1]), match[3] or match[4]
    if half and hour <= 12:
        hour = hour % 12 + 12 * (half == "pm")
    return text[: match.start()].rstrip("-t "), f"{hour}{match[2] or ':00'}"


def _date(text: str) -> str:
    """Returns a date in ISO form. One with no year is the next such day."""
    today = date.today()
    if text in ("today", "tomorrow"):
        return str(today + timedelta(days=text == "tomorrow"))
    if not (match := re.fullmatch(_MONTH_FIRST, text)):
        return text
    month, day, *year = (int(part) for part in match.groups() if part)
    return f"{2000 + year[0] if year else today.year + ((month, day) < (today.month, today.day))}-{month}-{day}"
