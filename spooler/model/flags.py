"""Parses job options that are written as flags, on a command line or in a script's header."""

from collections.abc import Sequence
from typing import Any

from spooler.model.errors import SpoolError
from spooler.model.options import OPTIONS, Options, find_option, parse_options


def parse_flags(words: Sequence[str]) -> tuple[Options, list[str]]:
    """Reads the leading ``--key value`` and ``--key=value`` flags, and returns the rest, from ``--`` on, untouched."""
    values: dict[str, Any] = {}
    rest = list(reversed(words))
    while rest and rest[-1].startswith("-") and rest[-1] != "--":
        flag, equals, value = rest.pop().partition("=")
        key = find_option(flag.lstrip("-"))
        if not equals:
            if not rest or rest[-1].startswith("--"):
                raise SpoolError(f"{flag} needs a value: {flag} {OPTIONS[key].metavar}")
            value = rest.pop()
        if OPTIONS[key].repeats:
            values.setdefault(key, []).append(value)
        else:
            values[key] = value
    return parse_options(values), rest[::-1]
