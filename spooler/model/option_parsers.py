"""The parsers of options' values. Each takes what TOML, a flag or Python gave, and trusts nothing about its type.

The text of a ValueError continues the sentence "KEY = VALUE ...".
"""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Literal

from spooler.model.errors import quote
from spooler.model.sweep import BUILT_IN, EACH, MAX_TASKS, parse_array, variable_of
from spooler.model.target import TICKET_PREFIX
from spooler.model.units import parse_count, parse_size


def listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple | range) else [value]


def parse_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise ValueError("is not text; put it in quotes")
    if not (text := _argument(value)).strip():
        raise ValueError("is empty")
    return text


def parse_texts(value: object) -> tuple[str, ...]:
    return tuple(map(parse_text, listed(value)))


def _argument(value: object) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    # A float is refused because 1e-3 or 3.10 would reach the job spelled another way.
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("holds a value that is not text; put it in quotes")
    if isinstance(value, int) and abs(value) >> 10_000:  # Python refuses to spell it
        raise ValueError("holds a number of thousands of digits; put it in quotes")
    if "\0" in str(value):
        raise ValueError("holds a NUL character")
    try:
        str(value).encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise ValueError("holds half of a Unicode character") from None
    return str(value)


def parse_switch(value: object) -> bool:
    if not isinstance(value, bool | str) or (word := str(value).lower()) not in ("true", "false"):
        raise ValueError("is neither true nor false")
    return word == "true"


def parse_chunksize(value: object) -> int | Literal["auto"]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return parse_count(value, least=1, most=MAX_TASKS)
    except ValueError:
        raise ValueError(f'is neither "auto" nor a whole number between 1 and {MAX_TASKS}') from None


def parse_snapshot(value: object) -> bool | str:
    """A switch, or the size that the snapshot may have."""
    try:
        return parse_switch(value)
    except ValueError:
        if not isinstance(value, str) or not value[:1].isdigit():
            raise ValueError("is neither true, false nor a size such as 500M") from None
    parse_size(value, least=1)
    return value


def parse_name(value: object) -> str:
    if len(name := parse_text(value)) > 1000:
        raise ValueError("is longer than 1000 characters")
    return name


def parse_command(value: object) -> tuple[str, ...] | str:
    if not isinstance(value, list | tuple):
        return parse_text(value)
    if not value or value[0] == "":
        raise ValueError("is empty")
    return tuple(map(_argument, value))


def parse_files(value: object) -> tuple[str, ...]:
    names = tuple(map(parse_text, listed(value)))
    if any(path.is_absolute() or ".." in path.parts for path in map(PurePosixPath, names)):
        raise ValueError("names a file outside the drop; list paths within its folder")
    return names


def _pairs(value: object, form: str) -> list[tuple[str, object]]:
    """Names with their values, from a TOML table or from ``NAME=VALUE`` flags."""
    if isinstance(value, Mapping):
        return list(value.items())
    parts = [parse_text(item).partition("=") for item in listed(value)]
    if not all(equals for _, equals, _ in parts):
        raise ValueError(f"needs {form}")
    return [(name, text) for name, _, text in parts]


def parse_env(value: object) -> dict[str, str]:
    pairs = _pairs(value, "NAME=VALUE")
    if any(not name or "=" in name or "\0" in name for name, _ in pairs):
        raise ValueError("has a variable whose name is empty or holds =")
    return {_argument(name): _argument(text) for name, text in pairs}


parse_memory = partial(parse_size, least=1 << 20)


def parse_begin(value: object) -> str:
    from spooler.model.moment import parse_moment  # a plain submit does not pay for it

    return parse_moment(value)


def parse_early_signal(value: object) -> str:
    from spooler.model.signal_option import parse_signal  # a plain submit does not pay for it

    return parse_signal(value)


def parse_requeues(value: object) -> int:
    try:
        return parse_count(value, most=1000)
    except ValueError as error:  # Slurm's is a switch, so people leave the number out
        raise ValueError(f"{error}; it is the number of further attempts, such as 3") from None


def parse_jobs(value: object) -> tuple[str, ...]:
    """A list of jobs. Commas separate only ids and tickets, since a name may hold a comma."""
    jobs: list[str] = []
    for text in map(parse_text, listed(value)):
        parts = [part.strip() for part in text.split(",")]
        jobs += parts if all(re.fullmatch(rf"\d+(\.\d+)?|{TICKET_PREFIX}.*", part) for part in parts) else [text]
    return tuple(jobs)


def parse_task_numbers(value: object) -> str:
    if isinstance(value, range) and value:
        value = f"{value[0]}-{value[-1]}:{value.step}"
    elif isinstance(value, list | tuple):
        value = ",".join(map(parse_text, value))
    elif isinstance(value, int) and not isinstance(value, bool):  # a count to some, and one task's number to Slurm
        count = parse_count(value, most=MAX_TASKS)
        raise ValueError(f'is a bare number; write "0-{max(count, 1) - 1}" for that many tasks, or "{count}" for one')
    parse_array(text := parse_text(value))
    return text


def parse_param(value: object) -> dict[str, tuple[str, ...]]:
    grid: dict[str, tuple[str, ...]] = {}
    variables = set()
    for name, choices in _pairs(value, "NAME=VALUE,VALUE"):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,99}", str(name)):
            raise ValueError(f"has the name {quote(name)}; use letters, digits, _ and -")
        if name in (*BUILT_IN, EACH):
            raise ValueError(f"has the name {name}, which the spool fills in itself; choose another")
        if variable_of(name) in variables:
            raise ValueError(f"gives {name} twice; write {name}=A,B")
        variables.add(variable_of(name))
        if isinstance(choices, str):
            choices = [part.strip().replace("\\,", ",") for part in re.split(r"(?<!\\),", choices)]
            if "" in choices:
                raise ValueError(f"has an empty value for {name}")
        if not (values := tuple(map(_choice, listed(choices)))):
            raise ValueError(f"has no value for {name}")
        grid[name] = values
    return grid


def _choice(value: object) -> str:
    return str(value).lower() if isinstance(value, bool | float) else _argument(value)


def parse_cluster(value: object) -> str:
    return parse_name(value).strip()


def is_scheduler_file(cluster: str) -> bool:
    """Whether a cluster is given by the path of its scheduler file, and not by an address or a name."""
    return "://" not in cluster and ("/" in cluster or cluster.endswith(".json"))


def parse_modules(value: object) -> tuple[str, ...]:
    names = [name.strip() for text in map(parse_text, listed(value)) for name in text.split(",")]
    if wrong := [name for name in names if not all(part.isidentifier() for part in name.split("."))]:
        raise ValueError(f"holds {quote(wrong[0])}, which is not the name of a module")
    return tuple(dict.fromkeys(names))
