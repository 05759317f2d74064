"""Defines ``SpoolClient``, through which every front end looks at jobs and acts on them."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

from spooler.client import offline
from spooler.client.boxes import is_own, is_shared, own_boxes
from spooler.client.connection import PATIENCE, DaemonDown, NoAnswerYet, send
from spooler.model import api
from spooler.model.errors import SpoolError, explain, quote
from spooler.model.layout import Boxes, JobFolder, Layout, own_name
from spooler.model.messages import Message, SocketRequest
from spooler.model.selector import Selector
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, incomplete, timestamp

POLL = 0.1
_PAGE = 500
_POLL_WHILE_DOWN = 0.5
_ANY_JOB = Selector()

_Reply = TypeVar("_Reply", bound=Message)
_Item = TypeVar("_Item")


def in_batches(items: Sequence[_Item]) -> Iterator[list[_Item]]:
    """Splits jobs into as many as one request may name."""
    return (list(items[start : start + api.MAX_NAMED]) for start in range(0, len(items), api.MAX_NAMED))


class SpoolClient:
    """Makes requests to one spool's daemon, and answers from the spool's files where it can if the daemon is down.

    ``warn`` is called with each message that the user should see.
    """

    def __init__(self, layout: Layout, warn: Callable[[str], None]) -> None:
        self.layout = layout
        self.warn = warn
        self._last_notes: tuple[str, ...] = ()
        self._is_down = False
        self._opened = time.time(), time.monotonic()

    def folder(self, status: Status) -> JobFolder:
        return self.boxes(status).folder(status.name, status.id, status.task)

    def boxes(self, status: Status) -> Boxes:
        return self.layout.boxes_of(status.user) if self.is_shared else self.layout.boxes

    def is_anothers(self, status: Status) -> bool:
        """Returns whether the job is another user's, in which case only the daemon can reach its files."""
        return self.is_shared and not is_own(self.boxes(status))

    @cached_property
    def is_shared(self) -> bool:
        return is_shared(self.layout)

    def submitted(self, ticket: str) -> Status:
        """Has a new drop accepted, as ``accepted`` does, warns of its notes, and raises if it is rejected."""
        if not (status := self.accepted(ticket)).id:
            self.warn(f"the job is safe in the inbox, but not accepted yet: {status.reason}")
        if status.state is State.REJECTED:
            raise SpoolError(f"job {status.id} {status.state.predicate}: {_why_rejected(status)}")
        for note in status.notes if status.notes != self._last_notes else ():  # once for a loop of submits
            self.warn(note)
        self._last_notes = status.notes
        return status

    def accepted(self, ticket: str) -> Status:
        """Has a new drop accepted, starting the daemon if need be, and returns its status.

        If the drop has to stay in the inbox, the status has no id, and its reason says why.
        """
        try:
            return self._ask_to_accept(ticket)
        except (SpoolError, OSError) as error:
            return incomplete(ticket, own_name(), ReasonCode.DAEMON_DOWN, explain(error))

    def cancel(self, job: str, waiting_tasks: bool = False) -> Status:
        """Cancels a job unless it has begun, and returns its status.

        With ``waiting_tasks``, a sweep that has begun loses the tasks that still wait.
        """
        return self._jobs(api.Cancel(job=job, waiting_tasks=waiting_tasks))[0]

    def _ask_to_accept(self, ticket: str) -> Status:
        try:
            return self._jobs(api.Accept(ticket=ticket))[0]
        except NoAnswerYet:
            raise
        except DaemonDown:
            if self.is_shared:
                raise
            from spooler.client.admin import daemon_control

            daemon_control.start_for_submit(self.layout, self.warn)
            return self._jobs(api.Accept(ticket=ticket))[0]

    def listing(self, everything: bool, where: Selector = _ANY_JOB) -> list[Status]:
        """Returns those that match of the live jobs, the drops, and the newest finished jobs or all of them."""
        found: list[Status] = []
        after: int | None = 0
        try:
            while after is not None:
                page = send(self.layout, api.List(all=everything, after=after, where=where))
                found += page.jobs
                after = page.after
            found = self._in_order(found)
        except DaemonDown as down:
            self._warn_daemon_is_down(down)
            found = offline.listing(own_boxes(self.layout), everything)
        return self.matching(found, where)

    def select(self, where: Selector, states: Collection[State]) -> list[Status]:
        """Returns those of the caller's jobs that match. If ``where`` has no states, they must be in ``states``.

        A selector with a user reaches that user's jobs, and root on a shared spool has everyone's.
        """
        is_root = self.is_shared and not os.geteuid()
        where = where.but(mine=where.mine or not (where.user or is_root), states=where.states or list(states))
        found = self.listing(any(State(state).is_final for state in where.states), where)
        return [job for job in found if job.id or not self.is_anothers(job)]  # only its owner can name a drop

    def matching(self, jobs: Iterable[Status], where: Selector) -> list[Status]:
        return [job for job in jobs if where.matches(job, lambda job: not self.is_anothers(job))]

    def overview(self) -> tuple[list[Status], int]:
        """Returns a listing without the middle of a long queue, and the number of jobs that were left out."""
        try:
            summary = send(self.layout, api.Overview())
        except DaemonDown:
            return self.listing(everything=False), 0
        return self._in_order(summary.jobs), summary.more

    def _in_order(self, jobs: Iterable[Status]) -> list[Status]:
        """Sorts jobs by id, with drops last.

        A job that ended between two pages of a listing is in both, and its later status is kept.
        """
        self._is_down = False
        return sorted(
            {job.id or (job.user, job.drop): job for job in jobs}.values(), key=lambda job: job.id or math.inf
        )

    def find(self, jobs: Sequence[str]) -> list[Status]:
        """Returns the status for each JOB argument, and raises a SpoolError if one names no job."""
        try:
            return [job for batch in in_batches(jobs) for job in self._jobs(api.Find(jobs=batch))]
        except DaemonDown as down:
            self._warn_daemon_is_down(down)
            return [offline.find(own_boxes(self.layout), job) for job in jobs]

    def tasks(self, sweep: Status) -> Iterator[Status]:
        """Yields every task of a sweep, in order."""
        start = 0
        try:
            while page := self._jobs(api.Tasks(id=sweep.id, start=start, most=_PAGE, states=[])):
                yield from page
                if len(page) < _PAGE:
                    return
                start = page[-1].key.task + 1
        except DaemonDown as down:
            self._warn_daemon_is_down(down)
            found = list(offline.tasks(self.boxes(sweep), sweep))
            if len(found) < sum((sweep.tasks or {}).values()):
                raise SpoolError(
                    f"{down}, and only it knows the tasks that have no folder; run spoolctl start"
                ) from None
            yield from (task for task in found if task.key.task >= start)

    def some_tasks(self, sweep: Status, states: Collection[State], most: int) -> list[Status]:
        """Returns the first ``most`` tasks in these states, of those that have started or were named in a command."""
        try:
            return self._jobs(api.Tasks(id=sweep.id, start=0, most=most, states=list(states)))
        except DaemonDown:
            return list(
                itertools.islice((t for t in offline.tasks(self.boxes(sweep), sweep) if t.state in states), most)
            )

    def notices(self) -> list[str]:
        """Returns a line for each thing that holds up the whole spool: a pause, a full disk, an unusable GPU."""
        try:
            return [] if self._is_down else send(self.layout, api.Notices()).lines
        except DaemonDown:
            return []

    def live_use(self, jobs: Iterable[Status]) -> dict[str, api.JobUse]:
        """Returns what each of these jobs uses right now, by its key as text. Those that do not run here have none."""
        if not self._is_down and any(job.state is State.RUNNING for job in jobs):
            with contextlib.suppress(SpoolError):  # the daemon is down, or older than this client
                return {use.job: use for use in send(self.layout, api.Use()).jobs}
        return {}

    def forecasts(self, jobs: Iterable[Status]) -> dict[str, api.JobForecast]:
        """Returns the forecast of each queued or running job, by its key as text. Only a daemon can give one."""
        live = [str(job.key) for job in jobs if job.id and job.state in (State.QUEUED, State.RUNNING)]
        if live and not self._is_down:
            with contextlib.suppress(SpoolError):  # the daemon is down, or older than this client
                reply = send(self.layout, api.Forecast(jobs=live[: api.MAX_FORECASTS]))
                return {forecast.job: forecast for forecast in reply.forecasts}
        return {}

    def send(self, request: SocketRequest[_Reply], patience: float | None = PATIENCE) -> _Reply:
        """Makes a request that only a running daemon can carry out."""
        try:
            return send(self.layout, request, patience)
        except NoAnswerYet:
            raise
        except DaemonDown as down:
            raise SpoolError(f"{down}; {'have an admin ' * self.is_shared}run spoolctl start, and try again") from None

    def refresh(self, status: Status) -> Status:
        """Returns the current status of the same job, even if a newer job has taken its name."""
        if status.id:
            return self.find([str(status.key)])[0]
        with contextlib.suppress(SpoolError):
            (now,) = self.find([f"{status.drop}@"])
            # A drop that was deleted leaves its name to an earlier job.
            if not now.id or (now.submitted or "") >= self._opened_at():
                return now
        raise SpoolError(f"the drop {quote(status.drop)} was removed from the inbox")

    def _opened_at(self) -> str:
        """Returns the timestamp at which this client was made.

        The clock may have been stepped since, so this is the earlier of the times by the clock then and by the clock
        now.
        """
        by_clock, monotonic = self._opened
        return timestamp(min(by_clock, time.time() - (time.monotonic() - monotonic)))

    def wait(self, status: Status, timeout: float | None = None) -> Status:
        """Waits for the job to end, through restarts of the daemon, and returns its status.

        After ``timeout`` seconds it returns the status as it is then, and does not raise.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while not status.state.is_final:
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                break
            if status.id:
                with contextlib.suppress(DaemonDown):
                    return self._jobs(api.Wait(id=str(status.key)), patience=left)[0]
            pause = _POLL_WHILE_DOWN if self._is_down else POLL
            time.sleep(pause if deadline is None else max(0, min(pause, deadline - time.monotonic())))
            status = self.refresh(status)
        return status

    def _jobs(self, request: SocketRequest[api.Jobs], patience: float | None = PATIENCE) -> list[Status]:
        jobs = send(self.layout, request, patience).jobs
        self._is_down = False
        return jobs

    def _warn_daemon_is_down(self, down: DaemonDown) -> None:
        if not self._is_down:
            self.warn(f"{down}; going by its files, which may be out of date")
        self._is_down = True


def _why_rejected(job: Status) -> str:
    """The reason. A client sends only options that it knows, so a daemon that does not know one is older."""
    problem = job.reason.removeprefix("job.toml: ").partition(";")[0]
    is_new_value = problem == 'chunksize = "auto" is not a whole number'
    if is_new_value or 'unknown option "' in problem:  # in a script, a line number comes first
        return f"{problem}, since the daemon is of an earlier release; restart it, and submit the job again"
    return job.reason
