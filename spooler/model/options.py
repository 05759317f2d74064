"""The table of a job's options. Each has one name and one parser, for job.toml, flags, script headers and Python."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from spooler.model import option_parsers as parsers
from spooler.model.errors import SpoolError, nearest, quote, suggest
from spooler.model.notify import parse_occasions, parse_urls
from spooler.model.text import normal_key
from spooler.model.units import parse_count, parse_duration, parse_time_limit

DEFAULT_GRACE = 30.0
ALL_DEFAULTS = "all"
_NONE: Mapping[str, Any] = {}


class Option(NamedTuple):
    """All that is known about one option, apart from what it does to a job."""

    parse: Callable[[object], object]
    metavar: str
    """What its value is called in the help. A switch has none: its flag stands alone, or is given ``=false``."""
    help: str
    repeats: bool = False
    """Whether its flag may be given several times."""
    unit: str | None = None
    """How to write the parsed number so that ``parse`` reads it back, for a parser that insists on a unit."""
    for_commands: bool = True
    """Whether commands and scripts may have it."""
    for_functions: bool = True
    is_for_submit: bool = True
    """False if it makes sense only in a folder that is copied into the inbox."""
    may_be_default: bool = True
    """False if it belongs to one job, and so has no place in a user's defaults.toml."""
    elsewhere: str = ""
    """What other queues call it, with spaces between. Someone who types one of those is pointed to this option."""
    is_secret: bool = False
    """Whether its value must never be shown. A client sends it with the environment, and not in job.toml."""


def _parse_default_names(value: object) -> tuple[str, ...]:
    names = tuple(normal_key(name) for text in parsers.parse_texts(value) for name in text.split(","))
    if wrong := [name for name in names if name not in (*OPTIONS, ALL_DEFAULTS)]:
        meant = nearest(wrong[0], OPTIONS)
        raise ValueError("names no option; " + (f"did you mean {meant}?" if meant else "write one such as mem, or all"))
    return names


class Options(NamedTuple):
    """The options of one job. None, or an empty value, means that it did not say.

    This class is also the option table: a field added here is known to job.toml, ``spoolctl submit`` and its help,
    script headers and ``Spool.options``, and reaches the daemon as ``JobSpec.options``.
    """

    command: Annotated[
        tuple[str, ...] | str | None,
        Option(
            parsers.parse_command,
            "TEXT",
            "a command line for bash",
            for_functions=False,
            may_be_default=False,
            elsewhere="cmd run script exec",
        ),
    ] = None
    name: Annotated[
        str | None,
        Option(
            parsers.parse_name,
            "NAME",
            "the job's name (default: the script's or the program's)",
            elsewhere="job_name label",
        ),
    ] = None
    files: Annotated[
        tuple[str, ...],
        Option(
            parsers.parse_files,
            "PATH",
            "a file that the drop must hold to be whole",
            repeats=True,
            is_for_submit=False,
            may_be_default=False,
        ),
    ] = ()
    cwd: Annotated[
        str | None,
        Option(
            parsers.parse_text,
            "DIR",
            "where the job runs (default: here)",
            elsewhere="chdir dir directory workdir working_directory",
        ),
    ] = None
    snapshot: Annotated[
        bool | str | None,
        Option(
            parsers.parse_snapshot,
            "",
            "run in a copy of the git checkout as it is now; --snapshot=500M allows a larger one",
            for_functions=False,
            elsewhere="freeze",
        ),
    ] = None
    env: Annotated[
        Mapping[str, str],
        Option(
            parsers.parse_env,
            "NAME=VALUE",
            "set a variable; may be repeated",
            repeats=True,
            elsewhere="environment export",
            is_secret=True,
        ),
    ] = _NONE
    python: Annotated[
        str | None, Option(parsers.parse_text, "PATH", "an interpreter, venv or conda prefix, whose bin leads PATH")
    ] = None
    output: Annotated[
        str | None,
        Option(
            parsers.parse_text,
            "FILE",
            "append stdout and stderr here; {id} and {task} are filled in",
            elsewhere="log stdout",
        ),
    ] = None
    error: Annotated[
        str | None, Option(parsers.parse_text, "FILE", "append stderr here, and not to --output", elsewhere="stderr")
    ] = None
    cpus: Annotated[
        int | None,
        Option(
            parse_count,
            "N",
            "cores of its own (default: 1, more with GPUs)",
            elsewhere="cores cpus_per_task ntasks threads",
        ),
    ] = None
    mem: Annotated[
        int | None,
        Option(parsers.parse_memory, "SIZE", "memory for all its processes, such as 8G", unit="{}B", elsewhere="ram"),
    ] = None
    gpus: Annotated[int | None, Option(parse_count, "N", "GPUs of its own", elsewhere="gres")] = None
    gpu_mem: Annotated[
        int | None,
        Option(parsers.parse_memory, "SIZE", "share GPUs, using this much of each", unit="{}B", elsewhere="vram"),
    ] = None
    time: Annotated[
        float | None, Option(parse_time_limit, "TIME", "how long it may run, such as 1h30m", unit="{:.3f}s")
    ] = None
    grace: Annotated[float | None, Option(parse_duration, "TIME", "time from TERM to KILL (default: 30s)")] = None
    signal: Annotated[
        str | None,
        Option(parsers.parse_early_signal, "SIG@TIME", "send it a signal this long before its time limit: USR1@90s"),
    ] = None
    priority: Annotated[
        int | None, Option(partial(parse_count, least=-1_000_000), "N", "higher goes first (default: 0)")
    ] = None
    after: Annotated[
        tuple[str, ...],
        Option(
            parsers.parse_jobs,
            "JOB",
            "start once JOB has completed; may be repeated",
            repeats=True,
            may_be_default=False,
            elsewhere="dependency depends depends_on",
        ),
    ] = ()
    after_any: Annotated[
        tuple[str, ...],
        Option(parsers.parse_jobs, "JOB", "start once JOB has ended, however", repeats=True, may_be_default=False),
    ] = ()
    begin: Annotated[
        str | None,
        Option(
            parsers.parse_begin,
            "TIME",
            "start no sooner than 22:00, 2027-01-05T08:00 or +2h",
            elsewhere="at delay not_before start start_time",
        ),
    ] = None
    hold: Annotated[bool | None, Option(parsers.parse_switch, "", "accept it as held, until spoolctl release")] = None
    retries: Annotated[
        int | None, Option(partial(parse_count, most=1000), "N", "more attempts if it fails, times out or is lost")
    ] = None
    requeue: Annotated[
        int | None, Option(parsers.parse_requeues, "N", "more attempts, at once, if it times out or is lost")
    ] = None
    preemptible: Annotated[
        bool | None,
        Option(
            parsers.parse_switch,
            "",
            "use what is idle, and be stopped and queued again when another job needs it",
            elsewhere="preemptable preempt scavenger spot",
        ),
    ] = None
    notify: Annotated[
        tuple[str, ...],
        Option(
            parse_urls,
            "URL",
            "send a message here when it ends; may be repeated",
            repeats=True,
            elsewhere="email mail mail_user webhook",
            is_secret=True,
        ),
    ] = ()
    notify_on: Annotated[
        tuple[str, ...],
        Option(
            parse_occasions,
            "WHEN",
            "start, end (the default), fail, limit, idle or none",
            repeats=True,
            elsewhere="mail_type",
        ),
    ] = ()
    on_end: Annotated[
        tuple[str, ...] | str | None,
        Option(parsers.parse_command, "TEXT", "run this when it ends, with its status as JSON on stdin"),
    ] = None
    array: Annotated[
        str | None,
        Option(
            parsers.parse_task_numbers,
            "RANGE",
            "a sweep of numbered tasks: 0-99, or 0-99%4 for 4 at once",
            may_be_default=False,
        ),
    ] = None
    param: Annotated[
        Mapping[str, tuple[str, ...]],
        Option(
            parsers.parse_param,
            "NAME=A,B",
            "a task for each value, put in for {NAME}; repeat for a grid",
            repeats=True,
            for_functions=False,
            may_be_default=False,
        ),
    ] = _NONE
    each: Annotated[
        str | None,
        Option(
            parsers.parse_text,
            "FILE",
            "a task for each line, put in for {}; - is stdin",
            for_functions=False,
            may_be_default=False,
        ),
    ] = None
    chunksize: Annotated[
        int | Literal["auto"] | None,
        Option(parsers.parse_chunksize, "N", "calls that one task makes, or auto", for_commands=False),
    ] = None
    preload: Annotated[
        tuple[str, ...],
        Option(
            parsers.parse_modules, "MODULE", "import it once, and not in each call", repeats=True, for_commands=False
        ),
    ] = ()
    dask: Annotated[
        str | None, Option(parsers.parse_cluster, "CLUSTER", "run it on Dask: an address, a scheduler file or a name")
    ] = None
    no_default: Annotated[
        tuple[str, ...],
        Option(
            _parse_default_names,
            "NAME",
            "go without this option of your defaults.toml, or all",
            repeats=True,
            may_be_default=False,
            elsewhere="no_defaults",
        ),
    ] = ()

    @property
    def is_sweep(self) -> bool:
        return bool(self.array or self.param or self.each)

    @property
    def has_auto_chunks(self) -> bool:
        return self.chunksize == "auto"

    def __repr__(self) -> str:
        return f"Options({', '.join(self.given())})"  # some values are secrets

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value not in (None, (), {})}

    def spelled(self) -> dict[str, Any]:
        """The options that were given, as plain values that ``parse_options`` reads back."""
        return {
            key: unit.format(value) if (unit := OPTIONS[key].unit) else value for key, value in self.given().items()
        }

    def inapplicable(self, is_function: bool) -> str | None:
        """The first given option that this kind of job cannot have."""
        return next(
            (name for name in (_NOT_FOR_FUNCTIONS if is_function else _NOT_FOR_COMMANDS) if getattr(self, name)), None
        )

    def overridden_by(self, other: "Options") -> "Options":
        tables: dict[str, Any] = {"env": {**self.env, **other.env}, "param": {**self.param, **other.param}}
        tables["no_default"] = tuple(dict.fromkeys(self.no_default + other.no_default))
        return self._replace(**other.given() | tables)


OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in Options.__annotations__.items()}
_NOT_FOR_COMMANDS = [name for name, option in OPTIONS.items() if not option.for_commands]
_NOT_FOR_FUNCTIONS = [name for name, option in OPTIONS.items() if not option.for_functions]


def find_option(spelling: str) -> str:
    key = normal_key(spelling)
    if key not in OPTIONS:
        meant = next((name for name, option in OPTIONS.items() if key in option.elsewhere.split()), key)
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
            is_hidden = OPTIONS[key].is_secret or key == "notify_on"  # which is easily given the URL by mistake
            raise SpoolError(f"{key} {error}" if is_hidden else f"{key} = {quote(value)} {error}") from None
    return Options(**parsed)
