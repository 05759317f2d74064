"""Options written as flags, on a command line or in a script's header."""

from collections.abc import Sequence
from typing import Any

from spooler.model.errors import SpoolError
from spooler.model.options import OPTIONS, Options, find_option, parse_options


def parse_flags(words: Sequence[str]) -> tuple[Options, list[str]]:
    """Read the leading ``--key value`` and ``--key=value`` flags. The rest, from ``--`` on, is returned untouched."""
    values: dict[str, Any] = {}
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        flag, equals, value = rest.pop(0).partition("=")
        key = find_option(flag.lstrip("-"))
        if not equals:
            if not rest or rest[0].startswith("--"):
                raise SpoolError(f"{flag} needs a value: {flag} {OPTIONS[key].metavar}")
            value = rest.pop(0)
        values[key] = [*values.get(key, []), value] if OPTIONS[key].repeats else value
    return parse_options(values), rest
