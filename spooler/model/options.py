"""A job's options: one name and one parser each, for job.toml, flags and script headers alike."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from spooler.model.errors import SpoolError, quote, suggest
from spooler.model.sweep import BUILT_IN, EACH, MAX_TASKS, parse_array, variable_of
from spooler.model.target import TICKET_PREFIX
from spooler.model.text import normal_key
from spooler.model.units import parse_count, parse_duration, parse_size, parse_time_limit

DEFAULT_GRACE = 30.0
_NONE: Mapping[str, Any] = {}


class Options(NamedTuple):
    """What a job asks for. None, or an empty value, means that it did not say."""

    command: tuple[str, ...] | str | None = None
    name: str | None = None
    files: tuple[str, ...] = ()
    cwd: str | None = None
    env: Mapping[str, str] = _NONE
    python: str | None = None
    output: str | None = None
    cpus: int | None = None
    mem: int | None = None
    gpus: int | None = None
    gpu_mem: int | None = None
    time: float | None = None
    grace: float | None = None
    priority: int | None = None
    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    retries: int | None = None
    array: str | None = None
    param: Mapping[str, tuple[str, ...]] = _NONE
    each: str | None = None
    chunksize: int | None = None
    preload: tuple[str, ...] = ()
    dask: str | None = None

    @property
    def is_sweep(self) -> bool:
        return bool(self.array or self.param or self.each)

    def __repr__(self) -> str:
        return f"Options({', '.join(self.given())})"  # env may hold secrets

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value not in (None, (), {})}

    def spelled(self) -> dict[str, Any]:
        """The options that were given, as plain values that ``parse_options`` reads back."""
        units = {"mem": "{}B", "gpu_mem": "{}B", "time": "{:.3f}s"}
        return {key: units[key].format(value) if key in units else value for key, value in self.given().items()}

    def overridden_by(self, other: "Options") -> "Options":
        tables: dict[str, Any] = {"env": {**self.env, **other.env}, "param": {**self.param, **other.param}}
        return self._replace(**other.given() | tables)


def _listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple | range) else [value]


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise ValueError("is not text; put it in quotes")
    if not (text := _argument(value)).strip():
        raise ValueError("is empty")
    return text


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


def _name(value: object) -> str:
    if len(name := _text(value)) > 1000:
        raise ValueError("is longer than 1000 characters")
    return name


def _command(value: object) -> tuple[str, ...] | str:
    if not isinstance(value, list | tuple):
        return _text(value)
    if not value or value[0] == "":
        raise ValueError("is empty")
    return tuple(map(_argument, value))


def _files(value: object) -> tuple[str, ...]:
    names = tuple(map(_text, _listed(value)))
    if any(path.is_absolute() or ".." in path.parts for path in map(PurePosixPath, names)):
        raise ValueError("names a file outside the drop; list paths within its folder")
    return names


def _pairs(value: object, form: str) -> list[tuple[str, object]]:
    """From a table, or from flags."""
    if isinstance(value, Mapping):
        return list(value.items())
    parts = [_text(item).partition("=") for item in _listed(value)]
    if not all(equals for _, equals, _ in parts):
        raise ValueError(f"needs {form}")
    return [(name, text) for name, _, text in parts]


def _env(value: object) -> dict[str, str]:
    pairs = _pairs(value, "NAME=VALUE")
    if any(not name or "=" in name or "\0" in name for name, _ in pairs):
        raise ValueError("has a variable whose name is empty or holds =")
    return {_argument(name): _argument(text) for name, text in pairs}


_memory = partial(parse_size, least=1 << 20)


def _jobs(value: object) -> tuple[str, ...]:
    """Commas part ids and tickets only, since a name may hold one."""
    jobs: list[str] = []
    for text in map(_text, _listed(value)):
        parts = [part.strip() for part in text.split(",")]
        jobs += parts if all(re.fullmatch(rf"\d+(\.\d+)?|{TICKET_PREFIX}.*", part) for part in parts) else [text]
    return tuple(jobs)


def _array(value: object) -> str:
    if isinstance(value, range) and value:
        value = f"{value[0]}-{value[-1]}:{value.step}"
    elif isinstance(value, list | tuple):
        value = ",".join(map(_text, value))
    elif isinstance(value, int) and not isinstance(value, bool):  # a count to some, and one task's number to Slurm
        count = parse_count(value, most=MAX_TASKS)
        raise ValueError(f'is a bare number; write "0-{max(count, 1) - 1}" for that many tasks, or "{count}" for one')
    parse_array(text := _text(value))
    return text


def _param(value: object) -> dict[str, tuple[str, ...]]:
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
        if not (values := tuple(map(_choice, _listed(choices)))):
            raise ValueError(f"has no value for {name}")
        grid[name] = values
    return grid


def _choice(value: object) -> str:
    return str(value).lower() if isinstance(value, bool | float) else _argument(value)


def _cluster(value: object) -> str:
    return _name(value).strip()


def is_scheduler_file(cluster: str) -> bool:
    return "://" not in cluster and ("/" in cluster or cluster.endswith(".json"))


def _modules(value: object) -> tuple[str, ...]:
    names = [name.strip() for text in map(_text, _listed(value)) for name in text.split(",")]
    if wrong := [name for name in names if not all(part.isidentifier() for part in name.split("."))]:
        raise ValueError(f"holds {quote(wrong[0])}, which is not the name of a module")
    return tuple(dict.fromkeys(names))


class Option(NamedTuple):
    parse: Callable[[object], object]
    metavar: str
    help: str
    repeats: bool = False


OPTIONS = {
    "command": Option(_command, "TEXT", "a command line for bash"),
    "name": Option(_name, "NAME", "the job's name (default: the script's or the program's)"),
    "files": Option(_files, "PATH", "a file that the drop must hold to be whole", repeats=True),
    "cwd": Option(_text, "DIR", "where the job runs (default: here)"),
    "env": Option(_env, "NAME=VALUE", "set a variable; may be repeated", repeats=True),
    "python": Option(_text, "PATH", "an interpreter, venv or conda prefix, whose bin leads PATH"),
    "output": Option(_text, "FILE", "append stdout and stderr here; {id} and {task} are filled in"),
    "cpus": Option(parse_count, "N", "cores of its own (default: 1, more with GPUs)"),
    "mem": Option(_memory, "SIZE", "memory for all its processes, such as 8G"),
    "gpus": Option(parse_count, "N", "GPUs of its own"),
    "gpu_mem": Option(_memory, "SIZE", "share GPUs, using this much of each"),
    "time": Option(parse_time_limit, "TIME", "how long it may run, such as 1h30m"),
    "grace": Option(parse_duration, "TIME", "time from TERM to KILL (default: 30s)"),
    "priority": Option(partial(parse_count, least=-1_000_000), "N", "higher goes first (default: 0)"),
    "after": Option(_jobs, "JOB", "start once JOB has completed; may be repeated", repeats=True),
    "after_any": Option(_jobs, "JOB", "start once JOB has ended, however", repeats=True),
    "retries": Option(partial(parse_count, most=1000), "N", "more attempts if it fails, times out or is lost"),
    "array": Option(_array, "RANGE", "a sweep of numbered tasks: 0-99, or 0-99%4 for 4 at once"),
    "param": Option(_param, "NAME=A,B", "a task for each value, put in for {NAME}; repeat for a grid", repeats=True),
    "each": Option(_text, "FILE", "a task for each line, put in for {}; - is stdin"),
    "chunksize": Option(partial(parse_count, least=1, most=MAX_TASKS), "N", "calls that one task makes"),
    "preload": Option(_modules, "MODULE", "import it once, and not in each call", repeats=True),
    "dask": Option(_cluster, "CLUSTER", "run it on Dask: an address, a scheduler file or a name"),
}

# What other queues call them, where the spelling would lead to no option or to the wrong one.
_ELSEWHERE = {
    "command": ("cmd", "run", "script", "exec"),
    "name": ("job_name", "label"),
    "cwd": ("chdir", "dir", "directory", "workdir", "working_directory"),
    "env": ("environment", "export"),
    "output": ("error", "log", "stderr", "stdout"),
    "cpus": ("cores", "cpus_per_task", "ntasks", "threads"),
    "mem": ("ram",),
    "gpus": ("gres",),
    "gpu_mem": ("vram",),
    "after": ("dependency", "depends", "depends_on"),
}


def find_option(spelling: str) -> str:
    key = normal_key(spelling)
    if key not in OPTIONS:
        meant = next((ours for ours, theirs in _ELSEWHERE.items() if key in theirs), key)
        raise SpoolError(f"unknown option {quote(spelling)}; {suggest(meant, OPTIONS)}")
    return key


def parse_options(values: Mapping[str, object]) -> Options:
    parsed: dict[str, Any] = {}
    for spelling, value in values.items():
        key = find_option(spelling)
        if key in parsed:
            raise SpoolError(f"{key} is given twice")
        try:
            parsed[key] = OPTIONS[key].parse(value)
        except ValueError as error:
            # An environment may hold secrets, so its values stay out of messages.
            raise SpoolError(f"env {error}" if key == "env" else f"{key} = {quote(value)} {error}") from None
    return Options(**parsed)
