"""spooler.toml."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from spooler.model.errors import SpoolError, explain, quote, suggest
from spooler.model.text import normal_key, read_toml
from spooler.model.units import parse_count, parse_duration, parse_size


@dataclass(frozen=True)
class Settings:
    """A key of a table is the field ``table_key``. None means detected."""

    shared: bool = False
    settle: float = 2.0
    abandon_after: float = 3600.0
    capacity_cpus: int | None = None
    logs_max_size: int = 10 << 20
    logs_keep: int = 5


def _shared(value: object) -> bool:
    if value is not False:
        raise ValueError("is not supported by this version of Spooler" if value is True else "is not true or false")
    return False


def _log_size(value: object) -> int:
    if (size := parse_size(value)) < 1024:
        raise ValueError("is less than 1K")
    return size


_PARSERS: dict[str, Callable[[object], object]] = {
    "shared": _shared,
    "settle": parse_duration,
    "abandon_after": parse_duration,
    "capacity.cpus": partial(parse_count, least=1, most=65536),
    "logs.max_size": _log_size,
    "logs.keep": partial(parse_count, least=1, most=1000),
}


def _flatten(table: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{normal_key(key)}.{normal_key(inner)}", item) for inner, item in value.items())
        else:
            yield normal_key(key), value


def read_settings(path: Path) -> Settings:
    if not os.path.lexists(path):
        return Settings()
    try:
        table = read_toml(path, str(path))
    except OSError as error:
        raise SpoolError(explain(error)) from None
    values: dict[str, Any] = {}
    for key, value in _flatten(table):
        if key not in _PARSERS:
            misplaced = [known for known in _PARSERS if known.rpartition(".")[2] == key.rpartition(".")[2]]
            hint = f"did you mean {misplaced[0]}?" if misplaced else suggest(key, _PARSERS)
            raise SpoolError(f"{path}: unknown key {key}; {hint}")
        if (field := key.replace(".", "_")) in values:
            raise SpoolError(f"{path}: {key} is given twice")
        try:
            values[field] = _PARSERS[key](value)
        except ValueError as error:
            raise SpoolError(f"{path}: {key} = {quote(value)} {error}") from None
    return Settings(**values)
