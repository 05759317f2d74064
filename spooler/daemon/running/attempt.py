"""Takes one attempt from its committed start to its ending. A new one and an adopted one take the same path."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from spooler.daemon.backends import Backend
from spooler.daemon.context import Context
from spooler.daemon.deadline import Deadline
from spooler.daemon.faults import RETRY_AFTER, OngoingFault, is_transient
from spooler.daemon.launch.launcher_pool import LauncherKey
from spooler.daemon.launch.prepare import early_signal_of
from spooler.daemon.launch.snapshot import notes_for_sweep, notes_on_delivery, unless_undelivered
from spooler.daemon.running import leases
from spooler.daemon.running.gpu_use import GpuUse
from spooler.daemon.running.kill_timer import KillTimer, NoKillTimer
from spooler.daemon.running.orphan import Orphan
from spooler.daemon.running.outcome import conclude, unless_requeued
from spooler.daemon.running.preparation import Findings, Preparation
from spooler.daemon.running.stalls import Cause, Stall
from spooler.daemon.scheduling.bookings import Running
from spooler.daemon.store.attempt_record import POLL, AttemptRecord
from spooler.executor import protocol
from spooler.executor.protocol import Cgroup, Gone, Launch, Record, Stop
from spooler.executor.system import cgroup, procfs
from spooler.host.machine import boot_id, move_to_cores
from spooler.host.processes import owner_of
from spooler.model.errors import Refused
from spooler.model.events import Change, Event
from spooler.model.states import ReasonCode
from spooler.model.status import Allocation, Request, Status, Usage, seconds_of, timestamp
from spooler.model.target import Key
from spooler.model.units import format_duration

log = logging.getLogger(__name__)

_LAUNCHERS_TO_TRY = 4
_SHUTDOWN_TAKES = 5.0
_MOST_NOTES = 50
_UNKILLABLE_AFTER = 1.0
_TOLD_TO_STOP = ReasonCode.STOPPING, ReasonCode.PREEMPTED, ReasonCode.REQUEUED


class Attempt:
    """One run of a job or a task: it sends the job to a launcher, passes on orders, and cleans up afterwards.

    One with a lease becomes the attempt of a later task at ``recall_lease``, and calls ``on_move`` with its old key.
    Whoever acts on a sweep or its tasks has ``Dispatcher.recall_leases`` called first, so no order meets a lease.
    """

    def __init__(self, context: Context, backend: Backend, status: Status, on_move: Callable[[Key], None]) -> None:
        is_guarded, user = context.kind.distrusts_launchers, context.users[status.user]
        self.key = status.key
        self.record = AttemptRecord(context.layout.record(status.key, status.attempt), is_guarded)
        self.cgroup: Cgroup | None = None
        self.orphan: Orphan | None = None
        self.peak_mem = 0
        """The most memory that the poller has measured."""
        self.gpu_use = GpuUse()
        self.is_ending = status.reason_code in _TOLD_TO_STOP
        """Whether it has been told to stop."""
        self.is_measured_here = backend.is_measured_here
        self.why_limit_is_fixed = backend.why_limit_is_fixed
        self.leased = context.store.sweep_tasks(status.id).leased_with(status.task) if status.task is not None else ()
        """The tasks that may follow this one in its slot."""
        self.has_moved = False
        self.seconds = math.inf
        """How long its processes ran, once its launcher has said."""
        self._on_move = on_move
        self._is_adopted = self.was_lease_sent = False
        self._committed: asyncio.Event | None = None
        """It is set once the start is in the ledger."""
        self._recall_timer: asyncio.TimerHandle | None = None
        self._has_scratch = status.slurm is not None and backend.is_measured_here
        self._preparation = Preparation(context, backend, user, self._has_scratch)
        self._context = context
        self._backend = backend
        self._store = context.store
        self._user = user
        self._tries = 0
        self._stall: Stall | None = None
        self._stalled_at = 0.0
        self._is_new = False
        """True while nothing has been added to the record that this daemon made, so that it need not be read."""
        self._began = time.monotonic()
        self._first_sent: float | None = None
        self._setting_up: asyncio.Timeout | None = None
        """The wait for the owner's files, which an order to stop ends."""
        self._kill_timer = (
            KillTimer(self.record, user.account.uid, user.outbox.folder(status), self._is_delivering)
            if is_guarded
            else NoKillTimer()
        )
        self.running = Running.of(status, status.allocation, self._began)
        """The attempt as the scheduler sees it. ``_apply_record`` keeps its end in step with the record."""

    @property
    def status(self) -> Status:
        return self._store.live[self.key]

    @property
    def age(self) -> float:
        """For how long this daemon has known it."""
        return time.monotonic() - self._began

    def create_record(self, started: Status) -> None:
        self.record.create(started)
        self._is_new = True

    def lease(self, tasks: Sequence[int]) -> None:
        """Lets these tasks follow this one. It must go into the same commit as the start."""
        self.record.add_lease([self.key.task, *tasks])
        self._store.set_lease(self.key, tasks)
        self.leased, sweep_tasks = tasks, self._store.sweep_tasks(self.key.id)
        self._user.outbox.note_leased(self.status, sweep_tasks.rest.first, sweep_tasks.last_taken)

    def recall_lease(self) -> None:
        """Ends the lease, if there is one, without waiting for the launcher. An OSError means that it goes on.

        The tasks that have run get their statuses, and those that have not go back into the line.
        """
        if not self.leased:
            return
        first, leased = self.status, self.leased
        steps = self.record.recall_lease() if self.was_lease_sent else []
        if steps is None:
            leases.lose(self._context, first, self._backend.start, leased)
        elif steps := steps[: len(leased)]:
            self.record.move_to(self._context.layout.record(last := Key(first.id, leased[len(steps) - 1]), 1))
            leases.fold(self._context, first, self._backend.start, leased, steps, self._is_adopted)
            self.key, self.has_moved = last, True
            self.running = self.running._replace(job=self.status)
            self._kill_timer.follow_move(self._user.outbox.folder(self.status))
            self._on_move(first.key)
        self.leased, self._committed = (), self._store.set_lease(first.key, ())
        if self._recall_timer:
            self._recall_timer.cancel()

    def _recall_in(self, seconds: float) -> None:
        """Sets the timer that ends the lease if its last task runs long, or its launcher does not answer."""

        def recall() -> None:
            try:
                self.recall_lease()
            except OSError:
                self._recall_in(RETRY_AFTER)

        self._recall_timer = asyncio.get_running_loop().call_later(seconds, recall)

    def kill(self, grace: float | None, change: Change) -> None:
        status = self.status
        grace = status.grace if grace is None else grace
        now = timestamp()  # the job may have ended by the time that the order has been given
        self._order(Stop(grace))
        log.info("job %s (%s) is told to stop by %s", status.key, status.name, change.by)
        reason = f"stopping: TERM, then KILL after {format_duration(grace)}"
        self._store.apply(self.key, change._replace(reason=reason, time=now))

    def preempt(self, for_job: Key) -> None:
        """Stops a preemptible job, to be queued again, unless it is ending already. Either way it sets ``is_ending``.

        It raises OSError, and changes nothing, if the order cannot be written.
        """
        status, record = self.status, self.record.read()
        assert status.preemptible
        if not (self.is_ending or record.stop or time.monotonic() >= self.deadline(record).term_at):
            stop = Stop(status.grace, protocol.PREEMPTED, for_job=str(for_job))
            self._order(stop)
            log.info("job %s (%s) is pre-empted for job %s", status.key, status.name, for_job)
            self._explain_order(stop)
        self.is_ending = True

    def why_not_requeued(self) -> str | None:
        """A kill, or a limit that the daemon enforces, stands even if the job answers its TERM with a requeue."""
        stop = self.record.read().stop
        is_for_good = stop and stop.why not in (protocol.PREEMPTED, protocol.REQUEUED)
        return "is being stopped for good" if is_for_good or self.status.reason_code == ReasonCode.STOPPING else None

    def requeue(self, by: str) -> None:
        """Stops the job, to be queued again however it then ends. A job that has another order keeps that."""
        status = self.status
        if status.reason_code not in _TOLD_TO_STOP and not self.record.read().stop:
            self._order(stop := Stop(status.grace, protocol.REQUEUED))
            log.info("job %s (%s) is requeued by %s", status.key, status.name, by)
            self._explain_order(stop)
            self.is_ending = True

    def _explain_order(self, stop: Stop) -> None:
        """Shows in the status that the job is stopped only to be queued again."""
        if self.status.reason_code in _TOLD_TO_STOP:
            return
        if stop.why == protocol.PREEMPTED:
            self.explain(ReasonCode.PREEMPTED, f"giving way to job {stop.for_job}; it will be queued again")
        elif stop.why == protocol.REQUEUED:
            self.explain(ReasonCode.REQUEUED, "being stopped, to be queued again")

    def adopt(self) -> None:
        """Reads what the last daemon ordered, which it may have died before it could put into the status."""
        self._is_adopted, self.was_lease_sent = True, bool(self.leased)
        with contextlib.suppress(OSError):  # ``run`` tries again
            self.recall_lease()
        ran = max(0.0, time.time() - seconds_of(self.status.started or timestamp()))
        self.running = self.running._replace(started=self._began - ran)
        with contextlib.suppress(OSError):  # ``run`` reads the record again, and reports the fault
            if stop := self.record.read().stop:
                self.is_ending = True
                self.running = self.running._replace(stops_by=self._began + stop.grace + self._backend.time_to_finish)
                self._explain_order(stop)

    def explain(self, code: ReasonCode, reason: str, **fields: Any) -> None:
        if fields or (code, reason) != (self.status.reason_code, self.status.reason):
            self._store.apply(self.key, Change(Event.EXPLAIN, code, reason, fields=fields))

    def _add_notes(self, notes: tuple[str, ...]) -> None:
        """Gives the job, or a task's sweep, those of the notes that it does not have yet."""
        job = self._store.live[Key(self.key.id)]
        if new := [note for note in notes if note not in job.notes and len(job.notes) < _MOST_NOTES]:
            code = ReasonCode.parse(job.reason_code, ReasonCode.RUNNING)
            self._store.apply(job.key, Change(Event.EXPLAIN, code, job.reason, fields={"notes": (*job.notes, *new)}))

    def stop_over_limit(self, why: str, found: int, grace: float) -> None:
        with contextlib.suppress(OSError):  # the poller tries again
            earlier = self.record.read().stop
            if not earlier or earlier.grace > grace:
                self._order(Stop(grace, why, found))

    def handle_stall(self, record: Record, stall: Stall | None) -> None:
        """Acts on the poller's latest look. It gives the reason, and frees what a job that is done keeps booked."""
        if stall and stall.cause is Cause.DELIVERING and not self.status.snapshot:
            stall = None
        if stall != self._stall:
            self._stall, self._stalled_at = stall, time.monotonic()
        cause, lasted, status = stall and stall.cause, time.monotonic() - self._stalled_at, self.status
        self._lend(cause in (Cause.NO_ROOM_TO_END, Cause.DELIVERING))
        if cause is Cause.NO_ROOM_TO_START and lasted > self._kill_timer.start_patience:
            self.stop_over_limit(protocol.NO_ROOM, 0, grace=0)
        code = status.reason_code
        if stall and cause is Cause.UNKILLABLE:
            reason = self._why_unkillable(record, stall.pid)
            if lasted > _UNKILLABLE_AFTER and reason != status.reason:
                log.warning("job %s (%s): %s", status.key, status.name, reason)
                self.explain(ReasonCode(code) if code in _TOLD_TO_STOP else ReasonCode.UNKILLABLE, reason)
        elif cause and code in (ReasonCode.RUNNING, ReasonCode.GPU_IDLE, ReasonCode.DISK):
            purpose = "to start" if cause is Cause.NO_ROOM_TO_START else "for its result"
            reason = f"waiting for room on the disk {purpose}"
            self.explain(ReasonCode.DISK, "moving its new files to the project" if self._is_delivering() else reason)
        elif code in (ReasonCode.DISK, ReasonCode.UNKILLABLE):
            self.explain(ReasonCode.RUNNING, "running")

    def _is_delivering(self) -> bool:
        return bool(self._stall and self._stall.cause is Cause.DELIVERING)

    def _why_unkillable(self, record: Record, pid: int) -> str:
        if self.status.reason_code in _TOLD_TO_STOP:
            although = "stopping, but "
        elif time.monotonic() > self.deadline(record).term_at:
            although = "past its time limit, but "
        else:
            although = "over a limit, but " if record.stop else ""
        return f"{although}cannot be killed: process {pid} is frozen or waits in the kernel (state D)"

    def _lend(self, lends: bool) -> None:
        """Lends other users the CPUs, the cards and the unused memory of a job that only waits, or takes them back."""
        status = self.status
        may_have_lent = self.running.booked or status.reason_code == ReasonCode.DISK  # perhaps under the last daemon
        if not (lends or may_have_lent):
            return
        request, allocation = status.booking, status.allocation
        if self.cgroup and request.cpus:
            self._context.job_cgroups.set_throttled(self.cgroup, lends)
        if lends:
            in_use = cgroup.memory_in_use(self.cgroup) if self.cgroup else self.peak_mem or request.mem or 0
            request, allocation = Request(cpus=0, mem=request.mem and min(request.mem, in_use)), Allocation()
        booked = (status.booking, status.allocation) if lends else None
        self.running = self.running._replace(request=request, allocation=allocation, booked=booked)

    def _order(self, stop: Stop) -> None:
        """Tells the launcher to stop the job. The launcher times the grace, so KILL comes even with no daemon."""
        self._is_new = False
        try:
            self.record.append(stop=stop)
        except OSError:
            if self.record.read().stop != stop and os.path.exists(self.record.path):
                raise  # otherwise only the user's copy is unwritable, and the kill timer carries out the order
        if self._setting_up and not self._setting_up.expired():
            self._setting_up.reschedule(0)
        record, spawned = self.record.read(), self.record.spawned()
        self._apply_record(record)
        if record.boot != boot_id():
            return
        with contextlib.suppress(ProcessLookupError):
            if not self._wake_launcher(record) and not record.started and spawned and procfs.is_alive(spawned):
                # Ends an interpreter that hangs at its start. A launcher that has not yet written its line will find
                # the order first, so no job's process can be in its group.
                os.killpg(spawned.pid, protocol.ORDER_SIGNAL)

    def _wake_launcher(self, record: Record) -> bool:
        """Has the launcher read the record again. False if there is none, or none yet."""
        launcher = record.launcher
        if not (launcher and procfs.is_alive(launcher) and owner_of(launcher.pid) == self._user.account.uid):
            return False
        os.kill(launcher.pid, protocol.ORDER_SIGNAL)
        return True

    def follow_record(self) -> None:
        """Has the launcher, the kill timer and the scheduler take a new time limit from the record."""
        self._apply_record(record := self.record.read())
        with contextlib.suppress(ProcessLookupError):
            self._wake_launcher(record)

    def follow_status(self) -> None:
        """Brings the scheduler's view in step with an update of the job's time limit, or of its sweep's width."""
        request = self.running.request._replace(time=self.status.booking.time)
        self.running = self.running._replace(job=self.status, request=request)

    def deadline(self, record: Record) -> Deadline:
        """The deadline that the record sets. A second launcher does not restart the clock."""
        self._first_sent = self._first_sent or record.sent
        status = self.status
        limit, changed = record.time_limit or (status.booking.time, 0.0)  # 0.1.0 wrote no such line
        return Deadline(self._first_sent or self._began, limit, status.grace, changed)

    def _apply_record(self, record: Record) -> None:
        """Brings the scheduler's view and the kill timer in step with the record."""
        if record.boot != boot_id():
            return
        kill_at = self.deadline(record).kill_at
        self.running = self.running._replace(ends_by=kill_at)
        if record.sent:
            self._kill_timer.set_deadline(kill_at)
        if record.stop:
            self.is_ending = True
            stops_by = time.monotonic() + record.stop.grace + self._backend.time_to_finish
            self.running = self.running._replace(stops_by=min(stops_by, self.running.stops_by))
            self._kill_timer.expect_stop_by(stops_by)

    async def run(self, committed: asyncio.Event | None) -> Change:
        """Returns the change that ends the attempt, once none of its processes is left.

        ``committed`` is set when a new attempt's start is in the ledger. It is None for an adopted attempt.
        """
        if committed:
            await committed.wait()
        self._backend.on_running(self.status)
        record, failure = await self._until_cleaned_up()
        self._kill_timer.disarm()
        self.seconds = (record.ending and record.ending.seconds) or math.inf
        seen = self._measured()  # its launcher may have another job by the end of the next wait
        if self._has_scratch:
            self._add_notes(await self._context.scratch.remove(self.status, self._user.outbox))
        if self._kill_timer.forced and record.ending:
            record = record._replace(ending=record.ending._replace(stopped=self._kill_timer.forced))
        if failure:
            failed = Change(Event.FAIL, failure.code, str(failure), fields={"ended": timestamp()})
            return unless_requeued(failed, self.status, record.stop)
        if not (record.ending or record.gone):
            record = record._replace(gone=Gone(time.time()))
            with contextlib.suppress(OSError):
                self.record.append(gone=record.gone)
        self._add_notes(notes_for_sweep(self.status, record, self._user.outbox.boxes))
        notes = notes_on_delivery(self.status, record, self._user.outbox.boxes)
        final = conclude(self.status, record, record.boot not in (None, boot_id()), seen, notes)
        if final.code is ReasonCode.NO_RESULT and not self._user.outbox.has_folder(self.status):
            final = final._replace(reason="its folder is gone, so it had nowhere to write its result")
        return unless_requeued(unless_undelivered(final, self.status, record), self.status, record.stop)

    async def _until_cleaned_up(self) -> tuple[Record, Refused | None]:
        fault = OngoingFault(f"supervise job {self.key}")
        if self.leased:
            self._recall_in(leases.RECALLED_AFTER)
        try:
            while True:
                try:
                    record, failure = await self._until_over()
                    self.recall_lease()
                    return await self._clean_up(record), failure
                except OSError as error:
                    fault.report(error)
                    await asyncio.sleep(RETRY_AFTER)
        finally:
            if self._recall_timer:
                self._recall_timer.cancel()

    def _measured(self) -> Usage:
        """What the daemon has seen the job use."""
        if not self.is_measured_here:
            return Usage()
        seen = self.orphan.usage if self.orphan else Usage()
        return self.gpu_use.added_to(seen._replace(peak_mem=max(seen.peak_mem or 0, self.peak_mem) or None))

    async def _until_over(self) -> tuple[Record, Refused | None]:
        """Launches the job unless it has begun, and waits for its launcher. Also returns why it could not start."""
        if self._is_adopted:
            self.cgroup = (record := self.record.read()).cgroup
            self._apply_record(record)
        while True:
            if self._is_new:
                self._is_new = False
            else:
                self.recall_lease()
                while not self._kill_timer.has_given_up and self.record.is_held():
                    await asyncio.sleep(POLL)
                record = self.record.read()
                if (
                    record.boot != boot_id()
                    or record.started
                    or record.ending
                    or record.stop
                    or self._kill_timer.has_given_up
                ):
                    return record, None
                await self._empty(record)
                if self.was_lease_sent:
                    leases.note_trouble(self._store.sweep_tasks(self.key.id))
                if self._committed:
                    await self._committed.wait()
            # The lock is free and the record says that nothing began, so nothing can run twice.
            if self._is_adopted:
                self.explain(
                    ReasonCode.parse(self.status.reason_code, ReasonCode.RUNNING),
                    self.status.reason,
                    started=timestamp(),
                )
            try:
                await self._launch()
            except Exception as error:  # whatever one job provokes must not stop the daemon
                if is_transient(error) and time.monotonic() <= self._began + self._kill_timer.start_patience:
                    raise
                return self.record.read(), Refused.of(error, ReasonCode.CANNOT_START)

    async def _empty(self, record: Record) -> None:
        """Kills what is left of the attempt, and waits until it is gone. Only then may its booking be freed."""
        while record.cgroup and not cgroup.remove(record.cgroup):
            cgroup.kill(record.cgroup)
            await asyncio.sleep(POLL)
        if not record.cgroup:
            await self._kill_timer.kill_leftovers()

    async def _look_up(self) -> Findings | None:
        """Waits for the owner's files, and says so in the status. None if the job is stopped meanwhile."""

        def on_wait(reason: str) -> None:
            if self.status.reason_code not in _TOLD_TO_STOP:
                self.explain(ReasonCode.PATH, reason)

        try:
            async with asyncio.timeout(None) as self._setting_up:
                found = await self._preparation.look_up(self.status, on_wait)
        except TimeoutError:
            if self._setting_up and self._setting_up.expired():
                return None
            raise
        finally:
            self._setting_up = None
        if self.status.reason_code == ReasonCode.PATH:
            start = self._backend.start
            self.explain(start.code or ReasonCode.RUNNING, start.reason or "running")
        self._add_notes(found.notes)
        return found

    def _prepare(self, found: Findings) -> tuple[LauncherKey, Launch]:
        key, launch = self._preparation.launch(status := self.status, found)
        lease = self._preparation.lease(status, found.spec, launch, self.leased) if self.leased else None
        if self.leased and not lease:
            leases.note_trouble(self._store.sweep_tasks(status.id))
            self.recall_lease()
        launch = self._preparation.confined(status, launch, self.record, lease)
        self.cgroup = launch.cgroup
        self.was_lease_sent |= bool(launch.lease)
        return key, launch

    async def _launch(self) -> None:
        """Sends the job to a launcher, and returns once that is done with the attempt, or dead."""
        if not (found := await self._look_up()):
            return
        key, launch = self._prepare(found)
        account, launchers = self._user.account, self._context.launchers
        idle = None if self._tries else launchers.take_idle(account, key)
        launcher = idle or await launchers.new(account, key, self._preparation.joiner_for(self.status, launch))
        if launch.lease and not self.leased:  # it was recalled during that wait
            launch = launch._replace(lease=None)
        must_kill_launcher = self._kill_timer.kills_leftovers and not self.cgroup
        is_free = False
        try:
            self.record.append(spawned=launcher.identity, sent=time.monotonic())
            if self.running.ends_by < math.inf:
                self._apply_record(self.record.read())
            descriptor = self.record.lock()
            try:
                await self._kill_timer.unless_given_up(launcher.send(launch, descriptor))
            finally:
                os.close(descriptor)
            self._tries += 1
            is_free = await self._kill_timer.unless_given_up(launcher.done())
            move_to_cores(launch.cores)  # these cores are idle now, and the kernel may leave us on a busy one
            if is_free and must_kill_launcher:
                await self._empty(self.record.read())
        finally:
            if is_free and not must_kill_launcher:
                launchers.put_back(launcher)
            else:
                launcher.dismiss()
        if is_free and self._tries < _LAUNCHERS_TO_TRY:
            return
        code, words = (0, "") if is_free else await launcher.exit_and_error()
        record = self.record.read()
        was_broken = not launcher.served and code is not None and code >= 0
        if not (record.started or record.stop or self.record.is_held()) and (
            was_broken or self._tries >= _LAUNCHERS_TO_TRY
        ):
            cause = words or f"it exited with code {code}"
            raise Refused(ReasonCode.BAD_INTERPRETER, f"{key.argv[0]} cannot run jobs: {cause}")

    async def _clean_up(self, record: Record) -> Record:
        """Does what a launcher that has finished or died left undone, and returns the final record."""
        if record.boot != boot_id():
            return record
        if record.started and not record.ending:
            status = self.status
            log.warning("the launcher of job %s (%s) died", status.key, status.name)
            if status.reason_code not in _TOLD_TO_STOP:
                self.explain(ReasonCode.LAUNCHER_DIED, "running, but its launcher died")
            early_signal = early_signal_of(self._store.ledger.spec(status.id)) if self.is_measured_here else None
            max_output = self._context.resources.settings.limits_output
            self.orphan = Orphan(status, self.record, self._user.outbox, max_output, self.deadline, early_signal)
            record = await self.orphan.supervise(record.started, record.cgroup)
        await self._empty(record)
        if self.status.allocation.gpus:
            self._context.job_cgroups.take_cards_from_launcher(self._user.account, self.status)
        if record.ending and record.ending.interrupted:
            # The job's TERM may have come from a shutdown of the machine. If so, the daemon is stopped during this
            # wait, and the next one sees that the boot id has changed.
            await asyncio.sleep(min(record.ending.time + _SHUTDOWN_TAKES - time.time(), _SHUTDOWN_TAKES))
        return record
