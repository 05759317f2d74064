"""Parses and formats counts, sizes and durations as people write them.

The message of a ValueError from here is written to follow "KEY = VALUE".
"""

import math
import re

_NUMBER = r"(\d{1,15}(?:\.\d+)?|\.\d+)"
_SIZE = rf"{_NUMBER}\s*(?:([kmgt])i?b?|b)"
_PART = rf"{_NUMBER}\s*([a-z]+)\s*"
_CLOCK = r"(?:(\d{1,6})-)?(\d{1,6}):([0-5]?\d):([0-5]?\d)"
_SECONDS = {
    word: seconds
    for words, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for word in words.split()
}
_LONGEST = 100 * 365 * 86400


def _spelling(value: object) -> str:
    """Returns any value as lower-case text, so that a TOML time or a ``timedelta`` parses like a string."""
    try:
        return str(value).strip().lower()
    except (ValueError, RecursionError):  # thousands of digits, or of tables within tables
        return ""


def parse_count(value: object, least: int = 0, most: int = 1_000_000) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?\d{1,18}\s*", value):
        value = int(value.strip())
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise ValueError("is not a whole number")
    if not least <= value <= most:
        raise ValueError(f"is not between {least} and {most}")
    return value


def parse_size(value: object, least: int = 0) -> int:
    """Parses a size into bytes.

    K, M, G and T are powers of 1024 however they are spelled. A bare number is refused, as too easily misread.
    """
    text = _spelling(value)
    match = re.fullmatch(_SIZE, "0b" if text == "0" else text)
    if not match:
        problem = "has no unit" if re.fullmatch(_NUMBER, text) else "is not a size"
        raise ValueError(f"{problem}; write 8G or 512M")
    size = int(float(match[1]) * (1 << 10 * " kmgt".index(match[2] or " ")))
    if not least <= size < 10**15:
        raise ValueError(f"is less than {format_size(least)}" if size < least else "is more than any machine has")
    return size


def parse_duration(value: object, needs_unit: bool = False) -> float:
    """Parses a duration into seconds. It takes a number of seconds, ``1h30m``, ``1:30:00`` or ``1-12:00:00``."""
    text = _spelling(value)
    seconds = math.nan
    if isinstance(value, float) or re.fullmatch(_NUMBER, text):
        if needs_unit:  # Slurm would read minutes, and most other programs seconds
            raise ValueError(f"has no unit; write {text}m, {text}h or {text}d")
        seconds = float(text)
    elif clock := re.fullmatch(_CLOCK, text):
        seconds = sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    elif re.fullmatch(r"\d{1,6}:[0-5]\d", text):
        raise ValueError(f"is ambiguous; write {text}:00 for hours and minutes, or 0:{text} for minutes and seconds")
    elif text and not re.sub(_PART, "", text):
        seconds = sum(float(number) * _SECONDS.get(unit, math.nan) for number, unit in re.findall(_PART, text))
    if not 0 <= seconds <= _LONGEST:
        raise ValueError("is not a duration; write 30s, 90m, 1h30m or 1:30:00")
    return float(seconds)


def parse_time_limit(value: object) -> float:
    if (seconds := round(parse_duration(value, needs_unit=True), 3)) <= 0:
        raise ValueError("leaves no time; leave it out for no limit")
    return seconds


def format_size(size: float) -> str:
    for unit in "BKMG":
        if size < 1024:
            return f"{round(size, 1):g}{unit}"
        size /= 1024
    return f"{round(size, 1):g}T"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 1 if seconds >= 1 else 2):g}s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    parts = (
        [(days, "d"), (hour, "h")] if days else [(hour, "h"), (minute, "m")] if hour else [(minute, "m"), (second, "s")]
    )
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith('s') else 's'}"
