"""Reads and validates ``spooler.toml``, the settings of a spool."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from spooler.model.errors import SpoolError, explain, quote, suggest
from spooler.model.text import normal_key, read_toml
from spooler.model.units import parse_count, parse_duration, parse_size, parse_time_limit

_DESKTOP_PROGRAMS = ("Xorg", "Xwayland", "gnome-shell", "gnome-remote-desktop-daemon", "kwin_wayland", "kwin_x11")


@dataclass(frozen=True)
class UserLimits:
    """The limits on one user. The first five cap all of the user's jobs together, and the next five each job."""

    cpus: int | None = None
    mem: int | None = None
    gpus: int | None = None
    queued: int | None = None
    submits_per_hour: int | None = 500_000
    default_mem: int | None = None
    max_mem: int | None = None
    default_time: float | None = None
    max_time: float | None = None
    max_grace: float | None = 600.0
    """This applies only on a shared spool, where a long grace period would get around ``max_time``."""
    weight: float = 1.0
    """Under fair share, a user with twice the weight gets twice as much of a busy machine."""
    keep_for: float | None = None
    """How long after its end a job's folder is deleted. None keeps it until someone cleans it."""
    interactive_time: float | None = 4 * 3600.0
    """The default time limit of an interactive job, which may be forgotten while it holds a GPU."""

    def mem_for(self, machine: int) -> int | None:
        """The memory limit of a job that asks for none. It would escape the user's limits, so it gets the lowest."""
        ceilings = [size for size in (self.max_mem, self.mem) if size]
        return self.default_mem or (min(*ceilings, machine) if ceilings else None)

    def time_for(self, is_interactive: bool | None) -> float | None:
        """The time limit of a job that asks for none."""
        if is_interactive and self.interactive_time:
            return min(self.interactive_time, self.max_time or math.inf)
        return self.default_time or self.max_time


@dataclass(frozen=True)
class Settings:
    """The contents of ``spooler.toml``.

    The key ``key`` of the table ``[table]`` is the field ``table_key``. Where a number or the list of GPUs is None, the
    daemon works it out from the machine.
    """

    shared: bool = False
    admin_group: str | None = None
    allowed_group: str | None = None
    settle: float = 2.0
    abandon_after: float = 3600.0
    retry_backoff: float = 5.0
    capacity_cpus: int | None = None
    capacity_mem: int | None = None
    capacity_gpus: tuple[int, ...] | None = None
    capacity_cpus_per_gpu: int | None = None
    capacity_gpu_mem: int | None = None
    gpus_small_context: int = 512 << 20
    gpus_ignored_programs: tuple[str, ...] = _DESKTOP_PROGRAMS
    gpus_idle_after: float = 1800.0
    gpus_stop_idle_after: float | None = None
    """How long after its warning an idle job is stopped. With None it is neither warned nor stopped."""
    limits_cgroups: bool = True
    limits_processes: int = 8192
    limits_output: int = 256 << 20
    limits_min_free_disk: int = 200 << 20
    logs_max_size: int = 10 << 20
    logs_keep: int = 5
    mail_from: str | None = None
    """The sender of the mail that ``#SBATCH --mail-type`` asks for. With None, none is sent."""
    mail_server: str = "localhost:25"
    scheduling_predict: bool = True
    shares_half_life: float = 3 * 86400
    shares_gpu_weight: int | None = None
    users: UserLimits = UserLimits()
    exceptions: Mapping[str, UserLimits] = field(default_factory=dict)
    """The limits of the users who have a ``[users.NAME]`` table of their own."""

    def limits_of(self, user: str) -> UserLimits:
        return self.exceptions.get(user, self.users)


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("is not true or false")
    return value


def _group(value: object) -> str:
    if not isinstance(value, str) or not value.isprintable() or not value.strip():
        raise ValueError("is not the name of a group")
    return value.strip()


def _address(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.+-]+@[\w-]+(\.[\w-]+)+", value.strip(), re.ASCII):
        raise ValueError('is not an address; write one such as "spool@example.org"')
    return value.strip()


def _mail_server(value: object) -> str:
    match = re.fullmatch(r"([\w.-]+)(?::([0-9]{1,5}))?", value.strip(), re.ASCII) if isinstance(value, str) else None
    if not match or not 0 < int(match[2] or 25) < 65536:
        raise ValueError('is not such as "localhost:25"; it takes no password, since every user could read that')
    return f"{match[1]}:{match[2] or 25}"


def _weight(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0.001 <= value <= 1000:
        raise ValueError("is not a number from 0.001 to 1000")
    return float(value)


def _cards(value: object) -> tuple[int, ...]:
    if not isinstance(value, list):
        raise ValueError("is not a list of indices; write [0, 1] for the first two cards")
    try:
        return tuple(sorted({parse_count(index, most=1023) for index in value}))
    except ValueError:
        raise ValueError("holds something that is not a card's index, as nvidia-smi shows it") from None


def _programs(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(name, str) and name.strip(" /") for name in value):
        raise ValueError('is not a list of names; write ["Xorg", "gnome-shell"]')
    if any(character in name for name in value for character in "*?,"):
        raise ValueError("holds a pattern or a comma; give each program's name by itself, in quotes")
    return tuple(os.path.basename(name.strip().rstrip("/")) for name in value)  # nvidia-smi shows their folders too


_PARSERS: dict[str, Callable[[object], object]] = {
    "shared": _boolean,
    "admin_group": _group,
    "allowed_group": _group,
    "settle": parse_duration,
    "abandon_after": parse_duration,
    "retry_backoff": parse_duration,
    "capacity.cpus": partial(parse_count, least=1, most=65536),
    "capacity.mem": partial(parse_size, least=1 << 20),
    "capacity.gpus": _cards,
    "capacity.cpus_per_gpu": parse_count,
    "capacity.gpu_mem": partial(parse_size, least=1 << 20),
    "gpus.small_context": parse_size,
    "gpus.ignored_programs": _programs,
    "gpus.idle_after": parse_time_limit,
    "gpus.stop_idle_after": parse_time_limit,
    "limits.cgroups": _boolean,
    "limits.processes": partial(parse_count, least=1, most=4_000_000),
    "limits.output": partial(parse_size, least=64 << 10),
    "limits.min_free_disk": parse_size,
    "logs.max_size": partial(parse_size, least=1 << 10),
    "logs.keep": partial(parse_count, least=1, most=1000),
    "mail.from": _address,
    "mail.server": _mail_server,
    "scheduling.predict": _boolean,
    "shares.half_life": parse_time_limit,
    "shares.gpu_weight": partial(parse_count, least=1),
}

_USER_PARSERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("cpus", "gpus", "queued", "submits_per_hour"), partial(parse_count, most=10**9)),
    **dict.fromkeys(("mem", "default_mem", "max_mem"), partial(parse_size, least=1 << 20)),
    **dict.fromkeys(("default_time", "max_time", "keep_for", "interactive_time"), parse_time_limit),
    "max_grace": parse_duration,
    "weight": _weight,
}


def _flatten(table: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{normal_key(key)}.{normal_key(inner)}", item) for inner, item in value.items())
        else:
            yield normal_key(key), value


def _parse(
    pairs: Iterable[tuple[str, object]], parsers: Mapping[str, Callable[[object], object]], within: str = ""
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key not in parsers:
            misplaced = [known for known in parsers if known.rpartition(".")[2] == key.rpartition(".")[2]]
            hint = f"did you mean {misplaced[0]}?" if misplaced else suggest(key, parsers)
            raise SpoolError(f"unknown key {within}{key}; {hint}")
        if (name := key.replace(".", "_")) in values:
            raise SpoolError(f"{within}{key} is given twice")
        try:
            values[name] = parsers[key](value)
        except ValueError as error:
            shown = "" if key == "mail.server" else f" = {quote(value)}"  # which may have been given a password
            raise SpoolError(f"{within}{key}{shown} {error}") from None
    return values


def _user_limits(table: Mapping[str, Any], base: UserLimits, within: str) -> UserLimits:
    """Parses a table of limits on top of ``base``. ``false`` lifts for one user what [users] sets for all."""
    lifted: dict[str, Any] = {
        normal_key(key): None
        for key, value in table.items()
        if value is False and normal_key(key) in _USER_PARSERS.keys() - {"weight"}
    }
    pairs = ((normal_key(key), value) for key, value in table.items() if normal_key(key) not in lifted)
    limits = replace(base, **lifted, **_parse(pairs, _USER_PARSERS, within))
    for default, most in (("default_mem", "max_mem"), ("default_mem", "mem"), ("default_time", "max_time")):
        if (getattr(limits, default) or 0) > (getattr(limits, most) or math.inf):
            raise SpoolError(f"{within}{default} is more than {most}")
    return limits


def read_settings(path: Path) -> Settings:
    if not os.path.lexists(path):
        # A file whose name differs only in case is not read instead, since a shared spool checks who can change the
        # file by its exact name.
        with contextlib.suppress(OSError):
            if alike := [name for name in os.listdir(path.parent) if name.lower() == path.name]:
                raise SpoolError(f"{path.with_name(alike[0])} would not be read; rename it to {path.name}")
        return Settings()
    try:
        table = read_toml(path, str(path))
    except OSError as error:
        raise SpoolError(explain(error)) from None
    users: dict[str, Any] = next(
        (table.pop(key) for key in list(table) if normal_key(key) == "users" and isinstance(table[key], dict)), {}
    )
    own = {name: users.pop(name) for name in list(users) if isinstance(users[name], dict)}
    try:
        everyone = _user_limits(users, UserLimits(), "users.")
        exceptions = {name: _user_limits(limits, everyone, f"users.{name}.") for name, limits in own.items()}
        return Settings(**_parse(_flatten(table), _PARSERS), users=everyone, exceptions=exceptions)
    except SpoolError as error:
        raise SpoolError(f"{path}: {error}") from None
