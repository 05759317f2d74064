"""The ``signal`` option, ``USR1@90s``: how it is written, and whether it fits a job's time limit."""

import re
import signal

from spooler.model.units import format_duration, parse_duration

_EXAMPLE = "write USR1@90s for SIGUSR1, 90 seconds before the time limit"
_RECIPIENTS = "script", "srun"  # as executor/system/recipients.py names them


def parse_signal(value: object) -> str:
    """Returns the option in its standard spelling. A ValueError's text continues the sentence "KEY = VALUE ..."."""
    name, at, time = value.partition("@") if isinstance(value, str) else ("", "", "")
    if not at:
        raise ValueError(f"is not a signal with a time; {_EXAMPLE}")
    to, colon, name = name.strip().rpartition(":")
    if colon and to not in _RECIPIENTS:
        raise ValueError(f"names no recipient; before the colon write {' or '.join(_RECIPIENTS)}")
    found = _signal_named(name)
    try:
        seconds = round(parse_duration(time), 3)
    except ValueError as error:
        raise ValueError(f"has a time that {error}") from None
    if not seconds:
        raise ValueError(f"leaves no time between the signal and the limit; {_EXAMPLE}")
    return f"{to}{colon}{found.name.removeprefix('SIG')}@{seconds:.3f}".rstrip("0").rstrip(".") + "s"


def _signal_named(name: str) -> signal.Signals:
    try:
        is_number = re.fullmatch(r"[0-9]{1,2}", name)
        found = signal.Signals(int(name)) if is_number else signal.Signals[f"SIG{name.upper().removeprefix('SIG')}"]
    except (KeyError, ValueError):
        raise ValueError(f"names no signal; {_EXAMPLE}") from None
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError(f"names {found.name}, which no program can catch; {_EXAMPLE}")
    return found


def number_and_seconds(option: str) -> tuple[int, float]:
    name, _, time = option.partition("@")
    return _signal_named(name.rpartition(":")[2]).value, parse_duration(time)


def recipient(option: str) -> str:
    """Returns what stands before the signal's name, as in ``srun:USR1@90s``, or "" if nothing does."""
    return option.partition("@")[0].rpartition(":")[0]


def why_never_sent(option: str | None, limit: float | None) -> str | None:
    """Returns why a job with this time limit would not get its signal, or None if it would or wants none."""
    if not option:
        return None
    if not limit:
        return f"signal {option} is never sent, since the job has no time limit; give it a time"
    if limit <= number_and_seconds(option)[1]:
        return f"signal {option} does not fit in the time limit of {format_duration(limit)}; it must be shorter"
    return None
