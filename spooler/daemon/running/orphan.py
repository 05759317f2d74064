"""Supervises a job whose launcher has died. Its resources stay booked until its processes are gone."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Callable

from spooler.daemon.deadline import Deadline
from spooler.daemon.store.attempt_record import POLL, AttemptRecord
from spooler.daemon.store.outbox import Outbox
from spooler.executor import protocol
from spooler.executor.protocol import Cgroup, EarlierUse, Process, Record, Signalled, Stop
from spooler.executor.system import cgroup, log_rotation, output_peers, output_span, procfs
from spooler.executor.system.early_signal import EarlySignal
from spooler.executor.system.oom import OomWatch
from spooler.executor.system.termination import Termination
from spooler.host.processes import OrphanFinder
from spooler.model.errors import SpoolError
from spooler.model.status import Status, Usage
from spooler.model.text import read_start

_SEARCH_EVERY = 5.0


class Orphan:
    """Does a dead launcher's work for one attempt: it rotates the logs, enforces the deadline and stops the job.

    It touches the job's folder only with the owner's rights.
    """

    def __init__(
        self,
        status: Status,
        record: AttemptRecord,
        outbox: Outbox,
        max_output: int,
        deadline_in: Callable[[Record], Deadline],
        early_signal: EarlySignal | None,
    ) -> None:
        self._early_signal = early_signal
        self._deadline_in = deadline_in
        self.pids: list[int] = []
        self.usage = Usage()
        self._status = status
        self._record = record
        self._folder = outbox.folder(status)
        self._account = outbox.account
        self._max_output = max_output

    async def supervise(self, first: Process, group: Cgroup | None) -> Record:
        """Returns the attempt's record once its processes are gone."""
        with contextlib.ExitStack() as cleanup:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._mark_output_unwatched, cleanup)
            oom = cleanup.enter_context(contextlib.closing(OomWatch(group))) if group else None
            await self._until_gone(first, group, oom)
        return self._with_verdict(self._record.read())

    async def _until_gone(self, first: Process, group: Cgroup | None, oom: OomWatch | None) -> None:
        finder = OrphanFinder(first, self._account.uid, self._folder.path)
        memory, earlier = cgroup.PeakMemory(group) if group else None, self._record.read().earlier_use
        search_at, termed_at = 0.0, math.inf
        termination: Termination | None = None

        def find_processes() -> list[int]:
            return cgroup.members(group) if group else finder.find()

        while True:
            await asyncio.to_thread(self._rotate_logs)
            oom_cause = oom.cause() if oom else ""
            if self._early_signal:
                await self._signal_if_due(self._early_signal, first, find_processes)
            stop = self._due_stop(first, oom_cause)
            must_end = stop or not procfs.is_alive(first)
            if must_end or time.monotonic() >= search_at:
                self.pids = await asyncio.to_thread(find_processes)
                if group and memory and cgroup.cpu_seconds(group):  # a cgroup that is gone reads as 0
                    self.usage = _usage(group, memory, earlier, met_limit=oom_cause == protocol.MEMORY)
                if not self.pids:
                    return
                search_at = time.monotonic() + _SEARCH_EVERY
                if must_end and not termination:
                    termination, termed_at = Termination(find_processes), time.monotonic()
            kill_at = termed_at + (stop.grace if stop else self._status.grace)
            if time.monotonic() >= kill_at:
                if group:
                    cgroup.kill(group)
                else:
                    procfs.send(self.pids, signal.SIGKILL)
            elif termination:
                await _advance_for_one_poll(termination, kill_at)
                continue
            await asyncio.sleep(POLL)

    def _mark_output_unwatched(self, cleanup: contextlib.ExitStack) -> None:
        """Records the doubt about the job's ``output`` file, and shows it to other jobs there until ``cleanup``.

        The file itself is not touched, since it may be on a filesystem that hangs. So its span stays open.
        """
        for field, log in (("output_doubt", self._folder.stdout), ("error_doubt", self._folder.stderr)):
            with self._account.acting():
                span = output_span.load(str(log))
                if span and not span.is_closed:
                    cleanup.enter_context(output_peers.announce_unwatched(span.device, span.inode))
            if span and (doubt := span.final_doubt):
                self._record.append(**{field: doubt.value})

    def _rotate_logs(self) -> None:
        with self._account.acting():
            for log in map(str, (self._folder.stdout, self._folder.stderr)):
                if log_rotation.size(log) > self._max_output:
                    log_rotation.rotate(log, self._max_output)

    async def _signal_if_due(self, early: EarlySignal, first: Process, find: Callable[[], list[int]]) -> None:
        record = self._record.read()
        deadline, age = self._deadline_in(record), time.monotonic() - procfs.started_at(first)
        due = early.due_after(deadline.limit, bool(record.time_limit and record.time_limit.changed), record.signalled)
        time_left = (deadline.limit or math.inf) - age
        if age < due or time_left <= 0 or record.stop or not procfs.is_alive(first):
            return
        stop = early.as_stop(time_left, deadline.grace)
        self._record.append(signalled=Signalled(early.number, age, bool(stop)), **{"stop": stop} if stop else {})
        if not stop:
            await asyncio.to_thread(lambda: early.send(find(), first.pid))

    def _due_stop(self, first: Process, oom_cause: str) -> Stop | None:
        record = self._record.read()
        if record.stop:
            return record.stop
        deadline = self._deadline_in(record)._replace(since=procfs.started_at(first))  # from when the launcher counted
        if oom_cause:
            stop = Stop(0, oom_cause)
        elif time.monotonic() > deadline.term_at and procfs.is_alive(first):
            stop = Stop(deadline.grace, protocol.TIME)
        else:
            return None
        self._record.append(stop=stop)
        return stop

    def _with_verdict(self, record: Record) -> Record:
        """Adds to the record the verdict that a function's process left in its folder.

        The verdict is appended to the record's file too, in case the daemon dies next.
        """
        with contextlib.suppress(OSError, SpoolError):
            if self._status.kind == "function" and not record.verdict:
                with self._account.acting():
                    verdict = protocol.parse(read_start(self._folder.verdict, 1 << 14)).verdict
                record = record._replace(verdict=verdict)
                self._record.append(verdict=verdict)
                with self._account.acting():
                    self._folder.verdict.unlink()
        return record


def _usage(group: Cgroup, memory: cgroup.PeakMemory, earlier: EarlierUse | None, met_limit: bool) -> Usage:
    """What the job has used of its cgroup. After a lease, the kernel's peak may be another task's."""
    before = earlier.cpu_seconds if earlier else 0.0
    cpu_seconds = None if before is None else round(max(0.0, cgroup.cpu_seconds(group) - before), 3)
    return Usage(cpu_seconds, memory.final(met_limit, peak=0 if earlier else None))


async def _advance_for_one_poll(termination: Termination, kill_at: float) -> None:
    until = time.monotonic() + POLL
    while termination.due < until:
        await asyncio.sleep(termination.due - time.monotonic())
        await asyncio.to_thread(termination.advance, kill_at)
