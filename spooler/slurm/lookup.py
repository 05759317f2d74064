"""Gets the rows that Slurm's commands show or act on.

Programs take a missing row to mean that the job has ended. So with the daemon down, a command still prints the rows
that the spool's files have, for scripts that read only those, and then fails, for programs that check its exit code.
"""

import bisect
import contextlib
import glob
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from spooler.client import offline
from spooler.client.boxes import own_boxes
from spooler.client.connection import DaemonDown, NoAnswerYet, send
from spooler.client.spool_client import POLL, SpoolClient, in_batches
from spooler.model import api
from spooler.model.errors import SpoolError, quote
from spooler.model.selector import Selector
from spooler.model.slurm_job import PARTITION, SlurmJob
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, timestamp
from spooler.model.target import Key
from spooler.slurm.command_line import Given
from spooler.slurm.rows import Row, group
from spooler.slurm.targets import Target, is_known, users_in

_RESTART = 5.0
"""How long a command that changes jobs waits for a daemon which may be restarting."""


class Filter(NamedTuple):
    """What a job must have one of each. An empty collection allows any."""

    users: Collection[str] = ()
    names: Collection[str] = ()
    partitions: Collection[str] = ()
    """Every job is in the one partition, and is also found under the names that it asked for."""
    accounts: Collection[str] = ()

    @classmethod
    def of(cls, client: SpoolClient, given: Given) -> "Filter":
        return cls(users_in(client, given), *map(given.items_of, ("name", "partition", "account")))

    def matches(self, job: Status) -> bool:
        asked = SlurmJob.of(job.slurm)
        return (
            (not self.users or job.user in self.users)
            and (not self.names or (job.name in self.names and not job.is_redacted))
            and (not self.partitions or any(p in self.partitions for p in (PARTITION, *asked.partition.split(","))))
            and (not self.accounts or asked.account in self.accounts)
        )


class Lookup:
    """One command's questions about jobs. Call ``check_complete`` after showing the answers."""

    def __init__(self, client: SpoolClient) -> None:
        self.client = client
        self._down: DaemonDown | None = None

    def listing(self, wanted: Filter, ended_since: float | None) -> list[Status]:
        """Returns the live jobs, and those that ended since then."""
        users, names = wanted.users, wanted.names
        for user in users:
            if not is_known(self.client, user):
                self.client.warn(f"Invalid user: {quote(user)}")
        where = Selector(
            user=next(iter(users)) if len(users) == 1 else None,
            name=glob.escape(next(iter(names))) if len(names) == 1 else None,
            live_since=None if ended_since is None else timestamp(ended_since),
        )
        found = {job.id: job for job in self._listing(where) if job.id and job.state is not State.REJECTED}
        jobs = self.client.matching((job for _, job in sorted(found.items())), where)
        return [job for job in jobs if wanted.matches(job) and (where.live_since or not job.state.is_final)]

    def _listing(self, where: Selector) -> Iterator[Status]:
        after: int | None = 0
        while after is not None and not self._down:
            with self._asking():
                page = send(self.client.layout, api.List(all=bool(where.live_since), after=after, where=where))
                yield from page.jobs
                after = page.after
        if self._down:
            yield from offline.listing(own_boxes(self.client.layout), everything=True)

    def find(self, targets: Iterable[Target]) -> dict[Key, Status]:
        """Returns those of the jobs that exist. It has the sweep of each task too."""
        keys = sorted({key for target in targets for key in (target.key, Key(target.key.id))})
        found: list[Status] = []
        with self._asking():
            for batch in in_batches(list(map(str, keys))):
                found += send(self.client.layout, api.Find(jobs=batch, skips_unknown=True)).jobs
        for key in keys if self._down else ():
            with contextlib.suppress(SpoolError):
                found.append(offline.find(own_boxes(self.client.layout), str(key)))
        return {job.key: job for job in found}

    def rows(self, jobs: Iterable[Status], states: Collection[State]) -> Iterator[Row]:
        """Yields the rows of these jobs that are in these states, with a sweep's tasks in the place of the sweep."""
        for job in jobs:
            if any(state in states for state in job.tasks or [job.state]):
                yield from self._task_rows(job, states) if job.tasks else [Row(job)]

    def named_rows(self, targets: Sequence[Target], found: dict[Key, Status], states: Collection[State]) -> list[Row]:
        """Returns the rows that the targets name, each once. ``found`` is from ``find``."""
        rows: dict[str, Row] = {}
        whole = {target.key for target in targets if not target.spans}
        for target in sorted(targets, key=lambda target: target.key):
            sweep = Key(target.key.id)
            if (job := found.get(target.key)) and not (sweep in whole and (target.spans or target.key.is_task)):
                every = self.rows([_with_sweeps(job, found[sweep]) if target.key.is_task else job], states)
                rows |= {row.id: row for row in (_only(every, target.spans) if target.spans else every)}
        return list(rows.values())

    def _task_rows(self, sweep: Status, states: Collection[State]) -> list[Row]:
        tasks: list[Status] = []
        untouched: dict[State, tuple[Status, list[range]]] = {}
        start: int | None = 0
        while start is not None and not self._down:
            with self._asking():
                page = send(self.client.layout, api.Outline(id=sweep.id, start=start, states=list(states)))
                tasks += page.tasks
                for first in page.untouched:
                    untouched.setdefault(first.state, (first, []))[1].extend(range(*span) for span in page.spans)
                start = page.stop
        if self._down:
            return [row for row in self._task_rows_from_files(sweep) if row.job.state in states]
        rows = [Row(_with_sweeps(task, sweep)) for task in tasks]
        rows += [group(_with_sweeps(first, sweep), spans) for first, spans in untouched.values()]
        # A sweep that was cleaned has no tasks any more.
        return rows or [Row(sweep)] * (sweep.state.is_final and sweep.state in states)

    def _task_rows_from_files(self, sweep: Status) -> list[Row]:
        """Tasks that have not started have no files, so the sweep's own id stands for them."""
        rows = [Row(task) for task in offline.tasks(self.client.boxes(sweep), sweep)]
        if not sweep.state.is_final and len(rows) < sum((sweep.tasks or {}).values()):
            rows.append(Row(sweep._replace(state=State.QUEUED, reason_code=ReasonCode.DAEMON_DOWN)))
        return rows

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except DaemonDown as down:
            self._down = down

    def wait_for_daemon(self) -> None:
        """Gives a daemon that is down a moment to come back, and raises if it does not."""
        deadline = time.monotonic() + _RESTART
        while True:
            self._down = None
            with self._asking():
                send(self.client.layout, api.Ping())
            if not self._down or self._is_unused or isinstance(self._down, NoAnswerYet) or time.monotonic() > deadline:
                break
            time.sleep(POLL)
        self.check_complete("nothing was changed")

    def check_complete(self, consequence: str = "jobs may be missing or out of date here") -> None:
        """Raises if any answer did not come from the daemon."""
        if self._down and not self._is_unused:
            way_out = f"{'have an admin ' * self.client.is_shared}run spoolctl start"
            raise SpoolError(f"{self._down}, so {consequence}; {way_out}")

    @property
    def _is_unused(self) -> bool:
        """Whether it is a personal spool before its first job, which will start the daemon."""
        return not self.client.is_shared and not self.client.layout.state.exists()


def _with_sweeps(task: Status, sweep: Status) -> Status:
    """Gives a task what only its sweep's status has."""
    return task._replace(locked_by=task.locked_by or sweep.locked_by, after=sweep.after, after_any=sweep.after_any)


def _only(rows: Iterable[Row], wanted: Sequence[range]) -> Iterator[Row]:
    """Yields what is left of a sweep's rows when only these tasks count."""
    for row in rows:
        own = row.spans or ([] if row.job.task is None else [range(row.job.task, row.job.task + 1)])
        if spans := [both for span in own for other in _near(wanted, span) if (both := _common(span, other))]:
            yield group(row.job, spans)


def _near(spans: Sequence[range], span: range) -> Sequence[range]:
    """Returns those of the rising spans that reach into this one."""
    first = bisect.bisect_left(spans, span.start, key=lambda each: each[-1])
    return spans[first : bisect.bisect_right(spans, span[-1], key=lambda each: each.start)]


def _common(one: range, other: range) -> range:
    step, stop = math.lcm(one.step, other.step), min(one.stop, other.stop)
    candidates = one[bisect.bisect_left(one, other.start) :][: step // one.step]
    return next((range(number, stop, step) for number in candidates if number in other), range(0))
