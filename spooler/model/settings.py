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
    retry_backoff: float = 5.0
    capacity_cpus: int | None = None
    capacity_mem: int | None = None
    capacity_gpus: tuple[int, ...] | None = None
    capacity_cpus_per_gpu: int | None = None
    limits_cgroups: bool = True
    limits_processes: int = 8192
    limits_output: int = 256 << 20
    limits_min_free_disk: int = 200 << 20
    logs_max_size: int = 10 << 20
    logs_keep: int = 5


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("is not true or false")
    return value


def _shared(value: object) -> bool:
    if _switch(value):
        raise ValueError("is not supported by this version of Spooler")
    return False


def _cards(value: object) -> tuple[int, ...]:
    if not isinstance(value, list):
        raise ValueError("is not a list of indices; write [0, 1] for the first two cards")
    try:
        return tuple(sorted({parse_count(index, most=1023) for index in value}))
    except ValueError:
        raise ValueError("holds something that is not a card's index, as nvidia-smi shows it") from None


_PARSERS: dict[str, Callable[[object], object]] = {
    "shared": _shared,
    "settle": parse_duration,
    "abandon_after": parse_duration,
    "retry_backoff": parse_duration,
    "capacity.cpus": partial(parse_count, least=1, most=65536),
    "capacity.mem": partial(parse_size, least=1 << 20),
    "capacity.gpus": _cards,
    "capacity.cpus_per_gpu": parse_count,
    "limits.cgroups": _switch,
    "limits.processes": partial(parse_count, least=1, most=4_000_000),
    "limits.output": partial(parse_size, least=64 << 10),
    "limits.min_free_disk": parse_size,
    "logs.max_size": partial(parse_size, least=1 << 10),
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
