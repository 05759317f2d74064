"""Shows a job as Slurm would: its ids, its state and its reason, with an array's untouched tasks in one row."""

import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from spooler.client.spool_client import SpoolClient
from spooler.model import slurm_ids
from spooler.model.errors import SpoolError, quote
from spooler.model.log_paths import log_files
from spooler.model.slurm_job import SlurmJob
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, seconds_of
from spooler.slurm.values import NULL, node_name

CODES = {
    "PENDING": "PD", "RUNNING": "R", "COMPLETING": "CG", "COMPLETED": "CD", "FAILED": "F", "CANCELLED": "CA",
    "TIMEOUT": "TO", "OUT_OF_MEMORY": "OOM", "NODE_FAIL": "NF", "REQUEUED": "RQ",
    # No job is ever in these, but programs ask for them.
    "SUSPENDED": "S", "CONFIGURING": "CF", "PREEMPTED": "PR", "BOOT_FAIL": "BF", "DEADLINE": "DL", "RESIZING": "RS",
    "REVOKED": "RV", "STOPPED": "ST", "SIGNALING": "SI", "SPECIAL_EXIT": "SE", "STAGE_OUT": "SO",
    "REQUEUE_HOLD": "RH", "REQUEUE_FED": "RF", "RESV_DEL_HOLD": "RD",
}  # fmt: skip
"""Slurm's states, with the short code of each."""
LIVE = frozenset({"PENDING", "RUNNING", "COMPLETING"})
MIN_JOB_AGE = 300
"""For how many seconds an ended job is still listed."""

_STATES = {
    State.QUEUED: "PENDING",
    State.HELD: "PENDING",
    State.RUNNING: "RUNNING",
    State.COMPLETED: "COMPLETED",
    State.FAILED: "FAILED",
    State.REJECTED: "FAILED",
    State.CANCELLED: "CANCELLED",  # not "CANCELLED by UID", which Snakemake would poll for ever
    State.TIMEOUT: "TIMEOUT",
    State.OUT_OF_MEMORY: "OUT_OF_MEMORY",
    State.LOST: "NODE_FAIL",
}
_WAITS: dict[str, str] = {
    **dict.fromkeys((ReasonCode.QUEUE, ReasonCode.RESERVED), "Priority"),
    **dict.fromkeys((ReasonCode.CPUS, ReasonCode.MEM, ReasonCode.GPUS, ReasonCode.PREEMPTING), "Resources"),
    **dict.fromkeys((ReasonCode.BEGIN, ReasonCode.BACKOFF), "BeginTime"),
    ReasonCode.JOB_LIMIT: "QOSJobLimit",
    ReasonCode.USER_CAP: "QOSResourceLimit",
    ReasonCode.ACCOUNT: "InvalidAccount",
    ReasonCode.AT_ONCE: "JobArrayTaskLimit",
    ReasonCode.TOO_LARGE: "PartitionConfig",
    ReasonCode.PAUSED: "PartitionDown",
    ReasonCode.MAINTENANCE: "ReqNodeNotAvail",
}
_STOPPING = (ReasonCode.STOPPING, ReasonCode.PREEMPTED, ReasonCode.REQUEUED, ReasonCode.UNKILLABLE)
_ENDINGS = {
    State.FAILED: "NonZeroExitCode",
    State.REJECTED: "BadConstraints",
    State.TIMEOUT: "TimeLimit",
    State.OUT_OF_MEMORY: "OutOfMemory",
    State.LOST: "NodeDown",
}


def parse_states(words: Sequence[str]) -> set[str]:
    """Returns the full names of states that were given by name or by code, or as ``all``."""
    names = {code: name for name, code in CODES.items()} | {name: name for name in CODES}
    if unknown := [word for word in words if word.upper() not in (*names, "ALL")]:
        raise SpoolError(f"Invalid job state specified: {quote(unknown[0])}; choose from {', '.join(CODES)}")
    return set(CODES) if "ALL" in map(str.upper, words) else {names[word.upper()] for word in words}


def states_behind(names: set[str] | frozenset[str]) -> list[State]:
    """Returns those of our states in which a job can have one of these states of Slurm's."""
    wanted = names | ({"RUNNING"} if "COMPLETING" in names else set())
    return [state for state, name in _STATES.items() if name in wanted]


class Row(NamedTuple):
    """A job, a task, or several tasks of an array that are alike."""

    job: Status
    """For several tasks, the first."""
    spans: Sequence[range] = ()
    """The tasks' numbers, if the row stands for several."""

    @property
    def size(self) -> int:
        return sum(map(len, self.spans)) or 1

    @property
    def id(self) -> str:
        """``7``, ``7_3`` or ``7_[4-9%2]``."""
        if self.tasks is None:
            return str(self.job.id)
        return f"{self.job.id}_[{self.tasks}]" if self.spans else f"{self.job.id}_{self.tasks}"

    @property
    def raw_id(self) -> int:
        """The number that the job has as $SLURM_JOB_ID. Several tasks have their array's."""
        return self.job.id if self.spans else slurm_ids.raw_id(self.job)

    @property
    def tasks(self) -> str | None:
        if not self.spans:
            return None if self.job.task is None else str(self.job.task)
        return ",".join(map(_span_text, self.spans)) + (f"%{self.job.at_once}" if self.job.at_once else "")

    @property
    def state(self) -> str:
        is_stopping = self.job.reason_code in _STOPPING
        return "COMPLETING" if self.job.state is State.RUNNING and is_stopping else _STATES[self.job.state]

    @property
    def reason(self) -> str:
        """Slurm's word for why it waits or failed. A wait that Slurm does not have gets our reason code."""
        job = self.job
        if job.state is State.HELD:
            return "JobHeldAdmin" if job.locked_by else "JobHeldUser"
        if job.state is State.QUEUED:
            return _WAITS.get(job.reason_code) or job.reason_code.title().replace("_", "")
        if job.reason_code == ReasonCode.DEPENDENCY:
            return "DependencyNeverSatisfied"
        return _ENDINGS.get(job.state, "None")

    @property
    def has_started(self) -> bool:
        return bool(self.job.started) and self.state != "PENDING"

    @property
    def started(self) -> str | None:
        return self.job.started if self.has_started else None

    @property
    def node(self) -> str:
        return node_name() if self.has_started else ""

    @property
    def elapsed(self) -> float:
        if not self.started:
            return 0
        return max(0, (seconds_of(self.job.ended) if self.job.ended else time.time()) - seconds_of(self.started))

    @property
    def end(self) -> float | None:
        """When it ended, or when it will reach its time limit."""
        if self.job.ended:
            return seconds_of(self.job.ended)
        return seconds_of(self.started) + self.job.request.time if self.started and self.job.request.time else None

    @property
    def exit_code(self) -> str:
        """``CODE:SIGNAL``. A failure never reads 0:0, even if it has neither or they are hidden from the caller."""
        job = self.job
        if self.state != "FAILED":
            return "0:125" if job.state is State.OUT_OF_MEMORY else "0:0"
        return f"0:{job.signal}" if job.signal else f"{job.exit_code or 1}:0"

    @property
    def dependency(self) -> str | None:
        """The jobs that it still waits for, or that it was given up for."""
        if self.job.reason_code != ReasonCode.DEPENDENCY:
            return None
        parts = (f"{'afterok' if must else 'afterany'}:{key}" for key, must in self.job.dependencies.items())
        return ",".join(parts).replace(".", "_") or None

    @property
    def command(self) -> str | None:
        command = self.asked.command if self.asked.is_from_sbatch else self.job.command
        return shlex.join(command) if isinstance(command, tuple) else command

    @property
    def asked(self) -> SlurmJob:
        return SlurmJob.of(self.job.slurm)

    @property
    def cpus_per_task(self) -> int:
        return max(1, self.job.request.cpus // (self.asked.tasks or 1))

    def log_files(self, client: SpoolClient) -> tuple[str, str]:
        """Returns the files of its stdout and its stderr. For several tasks, those of the first."""
        if self.job.is_redacted:
            return NULL, NULL
        return log_files(self.job, client.folder(self.job._replace(task=None)))


def group(first: Status, spans: Sequence[range]) -> Row:
    """Returns the row for the tasks with these numbers, which are all as ``first`` is."""
    return Row(first._replace(task=spans[0].start), spans if sum(map(len, spans)) > 1 else ())


def task_by_task(rows: Iterable[Row]) -> Iterator[Row]:
    """Yields the rows, with one for each task in the place of a row that stands for several."""
    for row in rows:
        if not row.spans:
            yield row
        yield from (Row(row.job._replace(task=number)) for span in row.spans for number in span)


def _span_text(span: range) -> str:
    if len(span) == 1:
        return str(span.start)
    return f"{span.start}-{span[-1]}" + (f":{span.step}" if span.step > 1 else "")
