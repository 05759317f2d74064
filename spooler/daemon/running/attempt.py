"""One attempt, from its booking to its final status. A new one and an adopted one take the same path."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Coroutine
from typing import Any

from spooler.daemon.context import Context
from spooler.daemon.faults import RETRY_AFTER, OngoingFault, is_transient
from spooler.daemon.launch.launcher_pool import Launcher, LauncherKey
from spooler.daemon.launch.prepare import LaunchContext, prepare
from spooler.daemon.running.kill_timer import KillTimer
from spooler.daemon.running.orphan import Orphan
from spooler.daemon.running.outcome import conclude
from spooler.daemon.scheduling.scheduler import ends_by
from spooler.daemon.store.attempt_record import POLL, AttemptRecord
from spooler.executor import protocol
from spooler.executor.protocol import Cgroup, Launch, Record, Stop
from spooler.executor.system import cgroup, disk, kernel_files, procfs
from spooler.host.gpus import Card
from spooler.host.machine import boot_id, step_onto
from spooler.host.processes import owner_of
from spooler.model.errors import Refused, SpoolError
from spooler.model.events import Change, Event
from spooler.model.states import ReasonCode
from spooler.model.status import Status, Usage, timestamp
from spooler.model.target import Key
from spooler.model.text import decode, read_start
from spooler.model.units import format_duration

log = logging.getLogger(__name__)

_LAUNCHERS_TO_TRY = 4
_SHUTDOWN_TAKES = 5.0
_START_PATIENCE = 60.0


class Attempt:
    def __init__(self, context: Context, status: Status) -> None:
        self.key = status.key
        is_shared = context.resources.settings.shared
        self.record = AttemptRecord(context.layout.record(status.key, status.attempt), is_shared)
        self.cgroup: Cgroup | None = None
        self.orphan: Orphan | None = None
        self.peak_mem = 0
        """The most that the patrol has seen."""
        self._context = context
        self._store = context.store
        self._user = context.users[status.user]
        self._tries = 0
        self._first: protocol.Process | None = None
        self._is_new = False
        """Nothing has been added to its record since it was made."""
        self._began = time.monotonic()
        self._kill_timer = (
            KillTimer(self.record, self._user.account.uid, self._user.outbox.folder(status)) if is_shared else None
        )

    @property
    def status(self) -> Status:
        return self._store.live[self.key]

    def create_record(self, started: Status) -> None:
        self.record.create(started)
        self._is_new = True

    def kill(self, grace: float | None, by: str) -> None:
        status = self.status
        grace = status.grace if grace is None else grace
        self._order(Stop(grace))
        log.info("job %s (%s) is told to stop by %s", status.key, status.name, by)
        reason = f"stopping: TERM, then KILL after {format_duration(grace)}"
        self._store.apply(self.key, Change(Event.KILL, reason=reason, by=by))

    def _explain(self, code: ReasonCode, reason: str, **fields: Any) -> None:
        self._store.apply(self.key, Change(Event.EXPLAIN, code, reason, fields=fields))

    def stop_over_limit(self, why: str, found: int, grace: float) -> None:
        with contextlib.suppress(OSError):  # the patrol comes by again
            earlier = self.record.read().stop
            if not earlier or earlier.grace > grace:
                self._order(Stop(grace, why, found))

    def report_disk_wait(self) -> None:
        """A function that has returned stays running for as long as its result does not fit."""
        status = self.status
        with contextlib.suppress(OSError):
            self._first = self._first or self.record.read().started
        waits = bool(self._first and kernel_files.read(f"/proc/{self._first.pid}", "comm") == disk.WAITS_FOR_ROOM)
        if waits and status.reason_code == ReasonCode.RUNNING:
            self._explain(ReasonCode.DISK, "waiting for room on the disk for its result")
        elif not waits and status.reason_code == ReasonCode.DISK:
            self._explain(ReasonCode.RUNNING, "running")

    def _order(self, stop: Stop) -> None:
        """The launcher holds the deadline, so the KILL comes even if the daemon is gone by then."""
        self._is_new = False
        try:
            self.record.append(stop=stop)
        except OSError:
            if self.record.read().stop != stop and os.path.exists(self.record.path):
                raise  # if only the user's copy is spoilt, the backstop carries the order out
        record, spawned = self.record.read(), self.record.spawned()
        self._arm(record)
        if record.boot != boot_id():
            return
        with contextlib.suppress(ProcessLookupError):
            claimed = record.launcher
            if claimed and procfs.is_alive(claimed) and owner_of(claimed.pid) == self._user.account.uid:
                os.kill(claimed.pid, protocol.ORDER_SIGNAL)
            elif not record.started and spawned and procfs.is_alive(spawned):
                # Ends an interpreter that hangs at its start. A launcher that has yet to claim the attempt will find
                # the order, so no job's process can be in its group.
                os.killpg(spawned.pid, protocol.ORDER_SIGNAL)

    def _arm(self, record: Record) -> None:
        if self._kill_timer and record.boot == boot_id():
            if record.sent:
                self._kill_timer.arm(ends_by(self.status, record.sent))
            if record.stop:
                self._kill_timer.arm(time.monotonic() + record.stop.grace + protocol.TO_FETCH * bool(self.status.dask))

    async def _unless_given_up(self, waiting: Coroutine[Any, Any, bool]) -> bool:
        if not self._kill_timer:
            return await waiting
        tasks = asyncio.create_task(waiting), asyncio.create_task(self._kill_timer.given_up.wait())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return tasks[0].done() and tasks[0].result()
        finally:
            for task in tasks:
                task.cancel()

    async def run(self, committed: asyncio.Event | None) -> Change:
        """Returns the final status, for the caller to book, once no process of the attempt is left."""
        if committed:
            await committed.wait()
        trouble = OngoingFault(f"see to job {self.key}")
        notes = asyncio.create_task(self._pass_on_notes()) if self.status.dask else None
        while True:
            try:
                record, failure = await self._until_over(adopted=not committed)
                record = await self._clean_up(record)
                break
            except OSError as error:
                trouble.report(error)
                await asyncio.sleep(RETRY_AFTER)
        if notes:
            notes.cancel()
        if self._kill_timer:
            self._kill_timer.disarm()
            if self._kill_timer.forced and record.ending:
                record = record._replace(ending=record.ending._replace(stopped=self._kill_timer.forced))
        if failure:
            return Change(Event.FAIL, failure.code, str(failure), fields={"ended": timestamp()})
        seen = self.orphan.usage if self.orphan else Usage()
        seen = seen._replace(peak_mem=max(seen.peak_mem or 0, self.peak_mem) or None)
        final = conclude(self.status, record, rebooted=record.boot not in (None, boot_id()), seen=seen)
        if final.code is ReasonCode.NO_RESULT and not self._user.outbox.has_folder(self.status):
            return final._replace(reason="its folder is gone, so it had nowhere to write its result")
        return final

    async def _pass_on_notes(self) -> None:
        """A relay says whether its job has found a worker yet."""
        while self.status.reason_code == ReasonCode.DASK:
            await asyncio.sleep(POLL)
            with contextlib.suppress(OSError, SpoolError), self._user.account.acting():
                note = decode(read_start(self._user.outbox.folder(self.status).note, 300))
                if (status := self.status).reason_code == ReasonCode.DASK and note.startswith("running"):
                    self._explain(ReasonCode.RUNNING, note, started=timestamp())
                elif status.reason_code == ReasonCode.DASK and note != status.reason:
                    self._explain(ReasonCode.DASK, note)

    async def _until_over(self, adopted: bool) -> tuple[Record, Refused | None]:
        if adopted:
            self.cgroup = (record := self.record.read()).cgroup
            self._arm(record)
        while True:
            if self._is_new:
                self._is_new = False
            else:
                while not self._has_given_up() and self.record.is_held():
                    await asyncio.sleep(POLL)
                record = self.record.read()
                if record.boot != boot_id() or record.started or record.ending or record.stop or self._has_given_up():
                    return record, None
                await self._empty(record)
            # The lock is free and the record says that nothing began, so nothing can run twice.
            if adopted:
                self._explain(
                    ReasonCode.parse(self.status.reason_code, ReasonCode.RUNNING),
                    self.status.reason,
                    started=timestamp(),
                )
            try:
                await self._launch()
            except Exception as error:  # whatever one job's plan provokes must not stop the daemon
                # Others are waiting for what this job has booked, so its owner's full quota cannot hold that for ever.
                if is_transient(error) and not (self._kill_timer and time.monotonic() > self._began + _START_PATIENCE):
                    raise
                failure = Refused.of(error, ReasonCode.CANNOT_START)
                return self.record.read(), failure

    def _has_given_up(self) -> bool:
        return bool(self._kill_timer and self._kill_timer.given_up.is_set())

    async def _empty(self, record: Record) -> None:
        """Only the kernel's word that no process is left frees what the attempt booked."""
        while record.cgroup and not cgroup.remove(record.cgroup):
            cgroup.kill(record.cgroup)
            await asyncio.sleep(POLL)
        if self._kill_timer and not record.cgroup:
            await self._kill_timer.sweep()

    async def _prepare(self) -> tuple[LauncherKey, Launch]:
        context, user = self._context, self._user
        if context.job_cgroups.renew_scope():
            context.launchers.dismiss_idle()
        spec = self._store.ledger.spec(self.key.id)
        login = await context.logins.for_job(user.account, spec)
        status, known = self.status, {card.index: card for card in reversed(context.resources.capacity().cards)}
        cards = [known.get(index, Card(index)) for index in status.allocation.gpus]
        seen, max_output = context.job_cgroups.cards_as_seen(cards), context.resources.settings.limits_output
        shape = None if status.task is None else self._store.sweep_tasks(status.id).shape
        setting = LaunchContext(context.layout.root, max_output, seen, self._followed(), shape)
        with user.account.acting():
            interpreter, launch = prepare(status, spec, login, user.outbox, setting)
        if status.attempt > 1:
            user.outbox.put_away_last_attempt(status)
        self.cgroup = context.job_cgroups.create_for(status, user.account, self.record, cards)
        is_lone = status.task is None and not status.dask and not self._store.waiting[status.user]
        return interpreter, launch._replace(cgroup=self.cgroup, is_lone=is_lone)

    def _followed(self) -> dict[str, str]:
        """The folders of the jobs whose results a function may be given, by id and by ticket."""
        whole = self._store.live[Key(self.key.id)]
        if not whole.after:
            return {}
        sweep_tasks = self._store.sweep_tasks(whole.id) if whole.tasks else None
        if sweep_tasks and sweep_tasks.dependency_folders is not None:
            return sweep_tasks.dependency_folders
        jobs = filter(None, (self._store.get(Key.of(job)) for job in whole.after if whole.kind == "function"))
        followed = {
            name: str(self._user.outbox.folder(job).path)
            for job in jobs
            for name in (str(job.key), *[job.drop] * (job.task is None))
        }
        if sweep_tasks:
            sweep_tasks.dependency_folders = followed
        return followed

    async def _launch(self) -> None:
        """Returns once the launcher is done with the attempt, or dead."""
        interpreter, launch = await self._prepare()
        account, launchers = self._user.account, self._context.launchers
        idle = None if self._tries else launchers.take_idle(account, interpreter)
        launcher = idle or Launcher(account, interpreter, self._context.job_cgroups.placer(account))
        is_swept = self._kill_timer and not self.cgroup
        is_free = False
        try:
            self.record.append(spawned=launcher.identity, sent=time.monotonic())
            if self._kill_timer:
                self._arm(self.record.read())
            descriptor = self.record.lock()
            try:
                await self._unless_given_up(launcher.send(launch, descriptor))
            finally:
                os.close(descriptor)
            self._tries += 1
            is_free = await self._unless_given_up(launcher.done())
            step_onto(launch.cores)  # they idle until the next start, yet the kernel may leave us beside another job
            if is_free and is_swept:
                await self._empty(self.record.read())
        finally:
            is_reusable = is_free and not is_swept
            if is_reusable:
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
            raise Refused(ReasonCode.BAD_INTERPRETER, f"{interpreter.argv[0]} cannot run jobs: {cause}")

    async def _clean_up(self, record: Record) -> Record:
        """The launcher is done or dead. What it left undone falls to the daemon."""
        if record.boot != boot_id():
            return record
        if record.started and not record.ending:
            status = self.status
            log.warning("the launcher of job %s (%s) died", status.key, status.name)
            if status.reason_code != ReasonCode.STOPPING:
                self._explain(ReasonCode.LAUNCHER_DIED, "running, but its launcher died")
            self.orphan = Orphan(status, self.record, self._user.outbox, self._context.resources.settings.limits_output)
            record = await self.orphan.supervise(record.started, record.cgroup)
        await self._empty(record)
        if record.ending and record.ending.interrupted:
            # If that TERM was a shutdown's, ours is on its way, and the next daemon will know by the boot id.
            await asyncio.sleep(min(record.ending.time + _SHUTDOWN_TAKES - time.time(), _SHUTDOWN_TAKES))
        return record
