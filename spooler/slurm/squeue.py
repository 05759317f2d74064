"""``squeue``: lists the jobs that wait or run, in the user's format."""

import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError, quote
from spooler.model.slurm_job import CLUSTER, PARTITION
from spooler.model.status import seconds_of
from spooler.slurm import command_line, targets, values
from spooler.slurm.columns import Field, Format
from spooler.slurm.command_line import Flag, Given
from spooler.slurm.lookup import Filter, Lookup
from spooler.slurm.rows import CODES, LIVE, MIN_JOB_AGE, Row, parse_states, states_behind, task_by_task
from spooler.slurm.spool import open_client
from spooler.slurm.values import NULL

_FLAGS = (
    Flag("jobs", "j", "IDS", "only these jobs, such as 7,8_3"),
    Flag("name", "n", "NAMES", "only jobs with these names", variable="SQUEUE_NAMES"),
    Flag("user", "u", "USERS", "only these users' jobs", aliases=("users",), variable="SQUEUE_USERS"),
    Flag("me", help="only your own jobs"),
    Flag("states", "t", "STATES", "only jobs in these states, such as PD,R, or all", variable="SQUEUE_STATES"),
    Flag("nodelist", "w", "NODES", "only jobs that have started on these nodes"),
    Flag("partition", "p", "NAMES", "only jobs that asked for these partitions", variable="SQUEUE_PARTITION"),
    Flag("account", "A", "NAMES", "only jobs that named these accounts", variable="SQUEUE_ACCOUNT"),
    Flag("array", "r", help="a row for each task of an array"),
    Flag("format", "o", "FORMAT", "the columns, as in '%i %.8j %T'"),
    Flag("Format", "O", "FIELDS", "the columns by name, as in jobid,name:30,state"),
    Flag("long", "l", help="more columns"),
    Flag("start", help="when the waiting jobs are likely to start"),
    Flag("sort", "S", "LETTERS", "the order, as in u,-M", variable="SQUEUE_SORT"),
    Flag("noheader", "h", help="no header"),
    *(Flag("clusters", "M", "NAMES"), Flag("all", "a"), Flag("local"), Flag("hide")),
)
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_ORDERS: dict[str, Callable[[Row], Any]] = {
    **dict.fromkeys("iAF", lambda row: row.job.key),
    **dict.fromkeys("pQ", lambda row: row.job.priority),
    **dict.fromkeys("PD", lambda row: 0),
    "C": lambda row: row.job.request.cpus,
    "e": lambda row: row.end or float("inf"),
    "j": lambda row: row.job.name,
    "l": lambda row: row.job.request.time or float("inf"),
    "L": lambda row: (row.job.request.time or float("inf")) - row.elapsed,
    "m": lambda row: row.job.request.mem or 0,
    "M": lambda row: row.elapsed,
    "N": lambda row: row.node,
    "S": lambda row: seconds_of(row.started) if row.started else float("inf"),
    "t": lambda row: CODES[row.state],
    "T": lambda row: row.state,
    "u": lambda row: row.job.user,
    "V": lambda row: row.job.submitted or "",
}


def main(argv: list[str]) -> int:
    if (given := command_line.parse(argv, "squeue [OPTION]...", _FLAGS)) is None:
        return 0
    lookup, starts = Lookup(open_client()), dict[str, str | None]()
    layout = _format(given, _fields(lookup.client, starts))
    rows = _sorted(_select(given, lookup), given.get("sort", "t,-p"))
    if layout.has("starttime"):
        forecasts = lookup.client.forecasts(row.job for row in rows if not row.has_started)
        starts |= {job: forecast.start for job, forecast in forecasts.items()}
    if "long" in given and "noheader" not in given:
        print(time.ctime())
    shown = task_by_task(rows) if "array" in given else rows
    sys.stdout.writelines(layout.lines(shown, with_header="noheader" not in given))
    lookup.check_complete()
    return 0


def _select(given: Given, lookup: Lookup) -> list[Row]:
    states = parse_states(given.items_of("states")) or ({"PENDING"} if "start" in given else LIVE)
    where, oldest = Filter.of(lookup.client, given), time.time() - MIN_JOB_AGE
    if named := targets.jobs_in(lookup.client, given):
        found = lookup.find(named)
        if len(named) == 1 and not found:
            lookup.check_complete()
            raise SpoolError("Invalid job id specified")
        rows = lookup.named_rows(named, found, states_behind(states))
    else:
        rows = list(lookup.rows(lookup.listing(where, None if states <= LIVE else oldest), states_behind(states)))
    nodes = given.items_of("nodelist")
    return [row for row in rows if row.state in states and where.matches(row.job) and (not nodes or row.node in nodes)]


def _sorted(rows: list[Row], order: str) -> list[Row]:
    rows.sort(key=_ORDERS["i"])
    for item in reversed(order.split(",")):
        if not (match := re.fullmatch(r"([-+]?)(.)", item)) or match[2] not in _ORDERS:
            raise SpoolError(f"cannot sort by {quote(item)}; choose from {', '.join(_ORDERS)}")
        rows.sort(key=_ORDERS[match[2]], reverse=match[1] == "-")
    return rows


def _format(given: Given, fields: list[Field[Row]]) -> Format[Row]:
    if "format" in given:
        return Format.short(given["format"], fields)
    if "Format" in given:
        return Format.long(given["Format"], fields)
    if "start" in given or "long" in given:
        return Format.short(_START if "start" in given else _LONG, fields)
    if not (text := os.environ.get("SQUEUE_FORMAT")) and (names := os.environ.get("SQUEUE_FORMAT2")):
        return Format.long(names, fields)
    return Format.short(text or _DEFAULT, fields)


def _fields(client: SpoolClient, starts: Mapping[str, str | None]) -> list[Field[Row]]:
    """``starts`` will have the forecast for each job that waits."""

    def start(row: Row) -> str:
        earliest = row.job.begin if row.reason == "BeginTime" else None
        return values.moment(row.started or starts.get(str(row.job.key)) or earliest, "N/A")

    return [
        Field("i", "JobArrayID", "JOBID", lambda row: row.id),
        Field("A", "JobID", "JOBID", lambda row: row.raw_id),
        Field("F", "ArrayJobID", "ARRAY_JOB_ID", lambda row: row.job.id),
        Field("K", "ArrayTaskID", "ARRAY_TASK_ID", lambda row: row.tasks or "N/A"),
        Field("j", "Name", "NAME", lambda row: row.job.name, is_users_text=True),
        Field("u", "UserName", "USER", lambda row: row.job.user),
        Field("U", "UserID", "UID", lambda row: targets.uid_of(row.job.user)),
        Field("T", "State", "STATE", lambda row: row.state),
        Field("t", "StateCompact", "ST", lambda row: CODES[row.state]),
        Field("r", "Reason", "REASON", lambda row: row.reason),
        Field("R", "ReasonList", "NODELIST(REASON)", _node_or_reason),
        Field("E", "Dependency", "DEPENDENCY", lambda row: row.dependency or NULL),
        Field("Q", "PriorityLong", "PRIORITY", lambda row: row.job.priority),
        Field("", "RestartCnt", "RESTART_COUNT", lambda row: row.job.attempt - 1),
        Field("V", "SubmitTime", "SUBMIT_TIME", lambda row: values.moment(row.job.submitted, "N/A")),
        Field("S", "StartTime", "START_TIME", start),
        Field("e", "EndTime", "END_TIME", lambda row: values.moment(row.end, "N/A")),
        Field("M", "TimeUsed", "TIME", lambda row: values.short_duration(row.elapsed), is_duration=True),
        Field(
            "l", "TimeLimit", "TIME_LIMIT", lambda row: values.short_duration(row.job.request.time), is_duration=True
        ),
        Field("L", "TimeLeft", "TIME_LEFT", _time_left, is_duration=True),
        Field("C", "NumCPUs", "CPUS", lambda row: row.job.request.cpus),
        Field("c", "MinCPUs", "MIN_CPUS", lambda row: row.job.request.cpus),
        Field("", "NumTasks", "TASKS", lambda row: row.asked.tasks or 1),
        Field("", "cpus-per-task", "CPUS_PER_TASK", lambda row: row.cpus_per_task),
        Field("m", "MinMemory", "MIN_MEMORY", lambda row: values.memory(row.job.request.mem)),
        Field("b", "tres-per-node Gres", "TRES_PER_NODE", _gpus),
        Field("", "tres-alloc tres", "TRES_ALLOC", lambda row: ",".join(values.resources(row.job.request))),
        Field("D", "NumNodes", "NODES", lambda row: 1),
        Field("N", "NodeList", "NODELIST", lambda row: row.node),
        Field("B", "BatchHost", "EXEC_HOST", lambda row: row.node or "n/a"),
        Field("Y", "SchedNodes", "SCHEDNODES", lambda row: NULL),
        Field("P", "Partition", "PARTITION", lambda row: PARTITION),
        Field("a", "Account", "ACCOUNT", lambda row: row.asked.account or NULL, is_users_text=True),
        Field("k", "Comment", "COMMENT", lambda row: row.asked.comment or NULL, is_users_text=True),
        Field("w", "WCKey", "WCKEY", lambda row: row.asked.wckey or NULL, is_users_text=True),
        Field("", "Cluster", "CLUSTER", lambda row: CLUSTER),
        Field("q", "QOS", "QOS", lambda row: "normal"),
        Field("f", "Feature", "FEATURES", lambda row: NULL),
        Field("v", "Reservation", "RESERVATION", lambda row: NULL),
        Field("o", "Command", "COMMAND", lambda row: row.command or NULL, is_users_text=True),
        Field("Z", "WorkDir", "WORK_DIR", lambda row: row.job.cwd or NULL, is_users_text=True),
        Field("", "StdOut", "STDOUT", lambda row: row.log_files(client)[0], is_users_text=True),
        Field("", "StdErr", "STDERR", lambda row: row.log_files(client)[1], is_users_text=True),
    ]


def _node_or_reason(row: Row) -> str:
    return row.node if row.reason == "None" else f"({row.reason})"


def _time_left(row: Row) -> str:
    limit = row.job.request.time
    return values.short_duration(limit and max(0, limit - int(row.elapsed)))


def _gpus(row: Row) -> str:
    return f"gres:gpu:{row.job.request.gpus}" if row.job.request.gpus else "N/A"
