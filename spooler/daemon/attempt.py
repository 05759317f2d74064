"""One attempt, from its booking to its final status. A new one and an adopted one take the same path."""

import asyncio
import contextlib
import logging
import os
import time
from dataclasses import dataclass, replace

from spooler.daemon.books import Books
from spooler.daemon.confinement import Confinement
from spooler.daemon.launch import CannotStart, prepare
from spooler.daemon.launchers import Launchers
from spooler.daemon.logins import Logins
from spooler.daemon.orphan import Orphan
from spooler.daemon.outbox import Outbox
from spooler.daemon.outcome import STOPPING, conclude
from spooler.daemon.record import POLL, RecordFile
from spooler.daemon.resources import Resources
from spooler.daemon.trouble import RETRY_AFTER, Trouble, may_pass
from spooler.executor import cgroup, protocol, tree
from spooler.executor.protocol import Cgroup, Record, Stop
from spooler.host.account import Account
from spooler.host.login import Login
from spooler.host.machine import boot_id
from spooler.model.errors import explain
from spooler.model.layout import Layout
from spooler.model.states import State
from spooler.model.status import Status, Usage, timestamp
from spooler.model.units import format_duration

log = logging.getLogger(__name__)

_LAUNCHERS_TO_TRY = 4
_SHUTDOWN_TAKES = 5.0


@dataclass(frozen=True)
class Site:
    """What all attempts share."""

    layout: Layout
    account: Account
    books: Books
    outbox: Outbox
    resources: Resources
    confinement: Confinement
    launchers: Launchers
    logins: Logins


class Attempt:
    def __init__(self, site: Site, status: Status) -> None:
        self.job_id = status.id
        self.record = RecordFile(site.layout.record(status.id, status.attempt))
        self.cgroup: Cgroup | None = None
        self.orphan: Orphan | None = None
        self.peak_mem = 0
        """The most that the patrol has seen."""
        self._site = site
        self._books = site.books
        self._tries = 0

    @property
    def status(self) -> Status:
        return self._books.live[self.job_id]

    def cancel(self, grace: float | None) -> None:
        status = self.status
        grace = status.grace if grace is None else grace
        self._order(Stop(grace))
        log.info("job %d (%s) is told to stop", status.id, status.name)
        self._books.change(
            status.becomes(State.RUNNING, STOPPING, f"stopping: TERM, then KILL after {format_duration(grace)}")
        )

    def stop_over_limit(self, why: str, found: int, grace: float) -> None:
        with contextlib.suppress(OSError):  # the patrol comes by again
            earlier = self.record.read().stop
            if not earlier or earlier.grace > grace:
                self._order(Stop(grace, why, found))

    def _order(self, stop: Stop) -> None:
        """The launcher holds the deadline, so the KILL comes even if the daemon is gone by then."""
        with contextlib.suppress(FileNotFoundError):
            self.record.append(stop=stop)
        record = self.record.read()
        if record.boot == boot_id() and record.launcher and tree.is_alive(record.launcher):
            with contextlib.suppress(ProcessLookupError):
                if record.started:
                    os.kill(record.launcher.pid, protocol.ORDER_SIGNAL)
                else:  # an interpreter that hangs at its start dies of the signal, and so does its wrapper
                    os.killpg(os.getpgid(record.launcher.pid), protocol.ORDER_SIGNAL)

    async def run(self, booked: asyncio.Event | None) -> Status:
        """Returns the final status, for the caller to book, once no process of the attempt is left."""
        if booked:
            await booked.wait()
        trouble = Trouble(f"see to job {self.job_id}")
        while True:
            try:
                failure = await self._until_over(adopted=not booked)
                record = await self._wind_up(self.record.read())
                break
            except OSError as error:
                trouble.report(error)
                await asyncio.sleep(RETRY_AFTER)
        if failure:
            return self.status.becomes(State.FAILED, failure.code, str(failure))
        seen = self.orphan.usage if self.orphan else Usage()
        seen = replace(seen, peak_mem=max(seen.peak_mem or 0, self.peak_mem) or None)
        return conclude(self.status, record, rebooted=record.boot not in (None, boot_id()), seen=seen)

    async def _until_over(self, adopted: bool) -> CannotStart | None:
        if adopted:
            self.cgroup = self.record.read().cgroup
        while True:
            while self.record.is_held():
                await asyncio.sleep(POLL)
            record = self.record.read()
            if record.boot != boot_id() or record.started or record.ending or record.stop:
                return None
            # The lock is free and the record says that nothing began, so nothing can run twice.
            if adopted:
                self._books.change(replace(self.status, started=timestamp()))
            try:
                await self._launch()
            except Exception as error:  # whatever one job's plan provokes must not stop the daemon
                if may_pass(error):
                    raise
                return error if isinstance(error, CannotStart) else CannotStart("cannot_start", explain(error))

    async def _launch(self) -> None:
        """Returns once the launcher is done with the attempt, or dead."""
        site, settings = self._site, self._site.resources.settings
        plan = self._books.ledger.plan(self.job_id)
        login = await site.logins.get() if plan.environment is None else Login(plan.environment, plan.umask or 0)
        interpreter, launch = prepare(self.status, plan, login, site.account, site.layout, settings.limits_output)
        site.outbox.put_away_last_attempt(self.status)
        self.cgroup = site.confinement.enclose(self.status, self.record, settings.limits_processes)
        launcher = site.launchers.take(interpreter, fresh=self._tries > 0)
        is_free = False
        try:
            self.record.append(launcher=launcher.identity)
            with self.record.locked() as descriptor:
                await launcher.send(launch, descriptor)
            log.debug("job %d is handed to launcher %s", self.job_id, launcher.identity and launcher.identity.pid)
            self._tries += 1
            is_free = await launcher.done()
        finally:
            site.launchers.put_back(launcher) if is_free else launcher.dismiss()
        if is_free and self._tries < _LAUNCHERS_TO_TRY:
            return
        code, words = (0, "") if is_free else await launcher.last_words()
        record = self.record.read()
        was_broken = not launcher.has_served and code is not None and code >= 0
        if not (record.started or record.stop or self.record.is_held()) and (
            was_broken or self._tries >= _LAUNCHERS_TO_TRY
        ):
            cause = words or f"it exited with code {code}"
            raise CannotStart("bad_interpreter", f"{interpreter.argv[0]} cannot run jobs: {cause}")

    async def _wind_up(self, record: Record) -> Record:
        """The launcher is done or dead. What it left undone falls to the daemon."""
        if record.boot != boot_id():
            return record
        if record.started and not record.ending:
            status = self.status
            log.warning("the launcher of job %d (%s) died", status.id, status.name)
            if status.reason_code != STOPPING:
                self._books.change(status.becomes(State.RUNNING, "launcher_died", "running, but its launcher died"))
            site = self._site
            self.orphan = Orphan(
                status, self.record, site.outbox.folder(status), site.account.uid, site.resources.settings.limits_output
            )
            record = await self.orphan.see_out()
        while record.cgroup and not cgroup.remove(record.cgroup):
            cgroup.kill(record.cgroup)
            await asyncio.sleep(POLL)
        if record.ending and record.ending.interrupted:
            # If that TERM was a shutdown's, ours is on its way, and the next daemon will know by the boot id.
            await asyncio.sleep(min(record.ending.time + _SHUTDOWN_TAKES - time.time(), _SHUTDOWN_TAKES))
        return record
