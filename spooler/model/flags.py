"""Parses and spells job options as flags, for a command line or a script's header."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from spooler.model.errors import SpoolError
from spooler.model.notify import is_url
from spooler.model.options import OPTIONS, Options, find_option, parse_options
from spooler.model.text import normal_key
from spooler.model.units import format_duration, format_size


def parse_flags(words: Sequence[str]) -> tuple[Options, list[str]]:
    """Reads the leading ``--key value`` and ``--key=value`` flags, and returns the rest untouched.

    The rest starts at the first word that is no flag, which may be ``--``, or ``-`` for standard input.
    """
    values: dict[str, Any] = {}
    rest = list(reversed(words))
    while rest and rest[-1].startswith("-") and rest[-1] not in ("-", "--"):
        flag, equals, value = rest.pop().partition("=")
        key = find_option(flag.lstrip("-"))
        if not equals and not OPTIONS[key].metavar:
            value = "true"
        elif not equals:
            if not rest or rest[-1].startswith("--"):
                raise SpoolError(f"{flag} needs a value: {flag} {OPTIONS[key].metavar}")
            value = rest.pop()
        if key == "notify" and rest and is_url(rest[-1]):  # as a command, it would be shown in the status
            raise SpoolError(f"{flag} takes one URL; repeat the flag for each")
        if OPTIONS[key].repeats:
            values.setdefault(key, []).append(value)
        else:
            values[key] = value
    return parse_options(values), rest[::-1]


def takes_next_word(word: str) -> bool:
    """Whether a flag's value is the word after it. It is not for ``--key=value``, a switch, or what is no option."""
    option = OPTIONS.get(normal_key(word.lstrip("-")))
    return bool(option and option.metavar)


def take_switches(words: Sequence[str], switches: Collection[str]) -> tuple[set[str], list[str]]:
    """Takes a command's own switches, which are no options of a job, out of its leading flags."""
    found, kept, rest = set(), list[str](), list(reversed(words))
    while rest and rest[-1].startswith("-") and rest[-1] not in ("-", "--"):
        if (word := rest.pop()) in switches:
            found.add(word)
        else:
            kept += [word, rest.pop()] if takes_next_word(word) and rest else [word]
    return found, kept + rest[::-1]


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def flags_of(options: Options) -> Iterator[str]:
    """Yields the words that ``parse_flags`` reads back as these options. A command must be a shell line.

    The URLs of ``notify`` are left out, since these words are for showing.
    """
    for key, spelled in options._replace(notify=()).spelled().items():
        if key == "env":
            values = [f"{name}={value}" for name, value in spelled.items()]
        elif key == "param":
            values = [
                f"{name}=" + ",".join(choice.replace(",", "\\,") for choice in choices)
                for name, choices in spelled.items()
            ]
        elif key == "on_end" and not isinstance(spelled, str):
            import shlex  # a plain submit does not pay for it

            values = [shlex.join(spelled)]
        elif key in ("mem", "gpu_mem", "time", "grace"):
            values = [_rounded(key, getattr(options, key)) or str(spelled)]
        else:
            values = list(spelled) if OPTIONS[key].repeats else [str(spelled)]
        for value in values:
            is_joined = value.startswith("--") or not OPTIONS[key].metavar
            yield from [f"{flag_of(key)}={value}"] if is_joined else [flag_of(key), value]


def _rounded(key: str, number: float) -> str | None:
    """Returns a size or a duration as people write it, unless that would change its value."""
    text = format_size(number) if key.endswith("mem") else format_duration(number)
    try:
        return text if OPTIONS[key].parse(text) == number else None
    except ValueError:
        return None
