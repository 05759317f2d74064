"""``sacct``: lists jobs that are live or have ended, with how they ended and what they used."""

import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from typing import NamedTuple

from spooler.model.errors import SpoolError, quote
from spooler.model.slurm_job import CLUSTER, PARTITION
from spooler.model.states import State
from spooler.model.status import ATTEMPT_KEYS, Usage, seconds_of
from spooler.slurm import command_line, targets, values
from spooler.slurm.columns import escaped
from spooler.slurm.command_line import Flag, Given
from spooler.slurm.console import warn
from spooler.slurm.lookup import Filter, Lookup
from spooler.slurm.rows import CODES, Row, parse_states, states_behind, task_by_task
from spooler.slurm.spool import open_client

_FLAGS = (
    Flag("jobs", "j", "IDS", "only these jobs, of any user and any day"),
    Flag("name", "", "NAMES", "only jobs with these names"),
    Flag("user", "u", "USERS", "these users' jobs, and not your own", aliases=("uid",)),
    Flag("allusers", "a", help="every user's jobs"),
    Flag("state", "s", "STATES", "only jobs in these states, such as F,TO"),
    Flag("starttime", "S", "TIME", "only jobs that had not ended by then (default: midnight)"),
    Flag("endtime", "E", "TIME", "only jobs that were submitted by then"),
    Flag("partition", "r", "NAMES", "only jobs that asked for these partitions"),
    Flag("account", "A", "NAMES", "only jobs that named these accounts", aliases=("accounts",)),
    Flag("allocations", "X", help="no row for the batch step"),
    Flag("duplicates", "D", help="a row for each earlier attempt too"),
    Flag("array", help="a row for each task of an array"),
    Flag("format", "o", "FIELDS", "the columns, as in jobid,jobname%30,state", aliases=("fields",)),
    Flag("brief", "b", help="only the id, the state and the exit code"),
    Flag("helpformat", "e", help="list the fields"),
    Flag("parsable2", "P", help="put | between the columns"),
    Flag("parsable", "p", help="put | after each column"),
    Flag("delimiter", "", "TEXT", "use this instead of |"),
    Flag("units", "", "[KMGT]", "the unit of memory"),
    Flag("noheader", "n", help="no header"),
    *(Flag("clusters", "M", "NAMES"), Flag("allclusters", "L"), Flag("local")),
)
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_USERS_TEXT = ("JobName", "Account", "Comment", "WCKey", "WorkDir")
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 7 * 86400}
_MOMENT = (
    r"(?:(?P<year>\d{4})-(?P<month>\d\d?)-(?P<day>\d\d?)|(?P<mm>\d\d)[/.]?(?P<dd>\d\d)(?:[/.]?(?P<yy>\d\d))?)?"
    r"(?:(?:^|[-T ])(?P<clock>\d\d?(?::\d\d){1,2}))?"
)
_NAMED_TIMES = {"today": "00:00", "midnight": "00:00", "noon": "12:00"}


class _Line(NamedTuple):
    """One line of the output: an attempt of a job, or the batch step of that attempt."""

    row: Row
    is_earlier: bool = False
    is_step: bool = False

    @property
    def state(self) -> str:
        if self.is_step:
            is_killed = self.row.job.signal and self.row.state != "OUT_OF_MEMORY"
            if is_killed or self.row.state == "TIMEOUT":
                return "CANCELLED"
        elif self.is_earlier:
            return "REQUEUED"
        return "RUNNING" if self.row.state == "COMPLETING" else self.row.state

    @property
    def exit_code(self) -> str:
        signal = self.is_step and self.state == "CANCELLED" and self.row.job.signal
        return f"0:{signal}" if signal else self.row.exit_code


class _Field(NamedTuple):
    """A column. As in Slurm's formats, a negative width aligns it to the left."""

    title: str
    width: int
    value: Callable[[_Line], object]


def main(argv: list[str]) -> int:
    if (given := command_line.parse(argv, "sacct [OPTION]...", _FLAGS)) is None:
        return 0
    known = _fields(given.get("units", "").upper())
    if "helpformat" in given:
        print(*(field.title for field in known), sep="\n")
        return 0
    asked = ["JobID", "State", "ExitCode"] * ("brief" in given) + given.items_of("format")
    fields = [_chosen(item, known) for item in asked or (os.environ.get("SACCT_FORMAT") or _DEFAULT).split(",")]
    lookup = Lookup(open_client())
    sys.stdout.writelines(_table(fields, _select(given, lookup), given))
    lookup.check_complete()
    return 0


def _select(given: Given, lookup: Lookup) -> Iterator[_Line]:
    """Asks for the jobs at once, so that an error comes before any output, and makes their lines as they are read."""
    named, where, states = (
        targets.jobs_in(lookup.client, given),
        Filter.of(lookup.client, given),
        parse_states(given.items_of("state")),
    )
    if not where.users and "allusers" not in given and not named and os.geteuid():
        where = where._replace(users=[targets.own_user(lookup.client)])
    first = _moment(given["starttime"]) if "starttime" in given else 0 if named else _moment("midnight")
    last = _moment(given["endtime"]) if "endtime" in given else math.inf
    if last < first:
        raise SpoolError(f"the start time, {values.moment(first, '')}, is after the end time")
    has_period = "starttime" in given or "endtime" in given
    ours = states_behind(states if states and not has_period and "duplicates" not in given else set(CODES))
    if named:
        if any(target.step not in (None, "batch") for target in named):
            warn("only a job's batch step is recorded")
        named = [target for target in named if target.step in (None, "batch")]
        rows = lookup.named_rows(named, lookup.find(named), ours)
    else:
        rows = list(lookup.rows(lookup.listing(where, first), ours))
    only_steps = {target.key.id for target in named if target.step} - {t.key.id for t in named if not t.step}

    def lines() -> Iterator[_Line]:
        for row in task_by_task(rows) if "array" in given else rows:
            for line in (*(_earlier_attempts(row) if "duplicates" in given else ()), _Line(row)):
                is_in_state = not states or line.state in states or (has_period and _was_in(line, states, first, last))
                if (
                    is_in_state
                    and where.matches(row.job)
                    and _overlaps(row.job.submitted, line.row.job.ended, first, last)
                ):
                    if row.job.id not in only_steps:
                        yield line
                    if line.row.has_started and "allocations" not in given:
                        yield line._replace(is_step=True)

    return lines()


def _overlaps(start: str | None, end: str | None, first: float, last: float) -> bool:
    return bool(start and int(seconds_of(start)) <= last and (not end or seconds_of(end) >= first))


def _was_in(line: _Line, states: set[str], first: float, last: float) -> bool:
    """Whether it waited or ran at some time in the period, if those states were asked for."""
    job, started = line.row.job, line.row.started
    return ("RUNNING" in states and _overlaps(started, job.ended, first, last)) or (
        "PENDING" in states and _overlaps(job.submitted, started or job.ended, first, last)
    )


def _earlier_attempts(row: Row) -> Iterator[_Line]:
    for attempt in row.job.attempts_json():
        if attempt["attempt"] < row.job.attempt:
            fields = {key: attempt[key] for key in (*ATTEMPT_KEYS, "ended")}
            fields |= {"state": State(attempt["state"]), "usage": Usage(**attempt["usage"])}
            yield _Line(Row(row.job._replace(**fields)), is_earlier=True)


def _moment(given: str) -> float:
    """Parses a time as sacct does. A date with no year is in this one, and a time with no date is today."""
    text, today = _NAMED_TIMES.get(given.lower(), given), date.today()
    if relative := re.fullmatch(r"now(?:([-+][0-9]{1,9})([a-z]*))?", text.lower()):
        for unit, seconds in _UNITS.items():
            if unit.startswith(relative[2] or ""):
                return max(0, time.time() + int(relative[1] or 0) * seconds)
    if (match := re.fullmatch(_MOMENT, text)) and text:
        year, month, day = match["year"] or match["yy"], match["month"] or match["mm"], match["day"] or match["dd"]
        year = f"20{year}" if year and len(year) == 2 else year
        parts = year or today.year, month or today.month, day or today.day, *(match["clock"] or "0").split(":")
        with contextlib.suppress(ValueError, OverflowError):
            return max(0, time.mktime(time.strptime(" ".join(map(str, (*parts, 0, 0)[:6])), "%Y %m %d %H %M %S")))
    raise SpoolError(f"Invalid time specification {quote(given)}; write 2027-01-05, 2027-01-05T08:00 or now-2hours")


def _chosen(item: str, known: Sequence[_Field]) -> _Field:
    """Finds a field such as ``state%20``. The start of a name will do."""
    match = re.fullmatch(r"\s*(\w+)(?:%(-?[0-9]{1,4}))?\s*", item)
    name = match[1].lower() if match else None
    fitting = [field for field in known if name and field.title.lower().startswith(name)]
    if not match or not fitting:
        raise SpoolError(f"the field {quote(item)} is not supported; sacct --helpformat lists those that are")
    field = next((field for field in fitting if field.title.lower() == name), fitting[0])
    return field._replace(width=int(match[2])) if match[2] else field


def _table(fields: Sequence[_Field], lines: Iterator[_Line], given: Given) -> Iterator[str]:
    is_parsable, delimiter = "parsable" in given or "parsable2" in given, given.get("delimiter", "|")

    def joined(cells: Sequence[str]) -> str:
        if is_parsable:
            return delimiter.join(cells) + delimiter * ("parsable2" not in given) + "\n"
        return "".join(f"{_fitted(cell, field.width)} " for cell, field in zip(cells, fields, strict=True)) + "\n"

    def cell(field: _Field, line: _Line) -> str:
        text = str(field.value(line))
        return escaped(text, [delimiter] * is_parsable) if field.title in _USERS_TEXT else text

    if "noheader" not in given:
        yield joined([field.title if is_parsable else field.title[: abs(field.width) or None] for field in fields])
        if not is_parsable:
            yield joined(["-" * abs(field.width) for field in fields])
    yield from (joined([cell(field, line) for field in fields]) for line in lines)


def _fitted(text: str, width: int) -> str:
    if width and len(text) > abs(width):
        return text[: abs(width) - 1] + "+"
    return text.ljust(-width) if width < 0 else text.rjust(width)


def _fields(unit: str) -> list[_Field]:
    if unit not in ("", *"KMGT"):
        raise SpoolError(f"--units cannot be {quote(unit)}; choose from K, M, G, T")

    def of_job(value: Callable[[Row], object]) -> Callable[[_Line], object]:
        return lambda line: "" if line.is_step else value(line.row)

    def size(amount: int, usual: str) -> str:
        return f"{amount / 1024 ** ('KMGT'.index(unit) + 1):.2f}".removesuffix(".00") + unit if unit else usual

    def peak(line: _Line) -> str:
        amount = line.row.job.usage.peak_mem
        return size(amount, f"{amount >> 10}K") if amount and line.is_step else ""

    def resources(row: Row) -> str:
        return ",".join(sorted(values.resources(row.job.request)))

    def start(line: _Line) -> str:
        return values.moment(line.row.started, "None" if line.row.job.ended else "Unknown")

    def cpus(line: _Line) -> int:
        return line.row.job.request.cpus

    return [
        _Field("JobID", -12, lambda line: line.row.id + ".batch" * line.is_step),
        _Field("JobIDRaw", -12, lambda line: f"{line.row.raw_id}{'.batch' * line.is_step}"),
        _Field("JobName", 10, lambda line: "batch" if line.is_step else line.row.job.name),
        _Field("User", 9, of_job(lambda row: row.job.user)),
        _Field("UID", 6, of_job(lambda row: targets.uid_of(row.job.user))),
        _Field("State", 10, lambda line: line.state),
        _Field("ExitCode", 8, lambda line: line.exit_code),
        _Field("Reason", 22, of_job(lambda row: row.reason)),
        _Field("Submit", 19, lambda line: values.moment(line.row.job.submitted, "Unknown")),
        _Field("Start", 19, start),
        _Field("End", 19, lambda line: values.moment(line.row.job.ended, "Unknown")),
        _Field("Elapsed", 10, lambda line: values.duration(line.row.elapsed)),
        _Field("ElapsedRaw", 10, lambda line: int(line.row.elapsed)),
        _Field("Timelimit", 10, of_job(lambda row: values.duration(row.job.request.time))),
        _Field("TimelimitRaw", 10, of_job(_limit_in_minutes)),
        _Field("AllocCPUS", 10, cpus),
        _Field("NCPUS", 10, cpus),
        _Field("ReqCPUS", 8, cpus),
        _Field("CPUTime", 10, lambda line: values.duration(int(line.row.elapsed) * cpus(line))),
        _Field("CPUTimeRAW", 10, lambda line: int(line.row.elapsed) * cpus(line)),
        _Field("TotalCPU", 10, lambda line: _cpu_time(line.row.job.usage.cpu_seconds or 0)),
        _Field("ReqMem", 10, of_job(lambda row: size(row.job.request.mem or 0, values.memory(row.job.request.mem)))),
        _Field("MaxRSS", 10, peak),
        _Field("AllocTRES", 10, lambda line: resources(line.row) if line.row.has_started else ""),
        _Field("ReqTRES", 10, of_job(resources)),
        _Field("NNodes", 8, lambda line: 1),
        _Field("AllocNodes", 10, lambda line: int(line.row.has_started)),
        _Field("NTasks", 8, lambda line: 1 if line.is_step else ""),
        _Field("NodeList", 15, lambda line: line.row.node or "None assigned"),
        _Field("Partition", 10, of_job(lambda row: PARTITION)),
        _Field("Account", 10, lambda line: line.row.asked.account),
        _Field("Comment", 14, of_job(lambda row: row.asked.comment)),
        _Field("WCKey", 10, of_job(lambda row: row.asked.wckey)),
        _Field("QOS", 10, of_job(lambda row: "normal")),
        _Field("Cluster", 10, lambda line: CLUSTER),
        _Field("Priority", 10, of_job(lambda row: row.job.priority)),
        _Field("WorkDir", 20, of_job(lambda row: row.job.cwd or "")),
    ]


def _limit_in_minutes(row: Row) -> int | str:
    return math.ceil(row.job.request.time / 60) if row.job.request.time else "UNLIMITED"


def _cpu_time(seconds: float) -> str:
    """Returns ``01:02.345``, and from an hour on ``01:00:02``."""
    minutes, rest = divmod(round(seconds * 1000), 60_000)
    return f"{minutes:02}:{rest / 1000:06.3f}" if 0 < seconds < 3600 else values.duration(seconds)
