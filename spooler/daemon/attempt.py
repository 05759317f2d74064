"""One attempt, from its booking to its final status. A new one and an adopted one take the same path."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import time
from dataclasses import dataclass

from spooler.daemon.books import Books
from spooler.daemon.launch import CannotStart, grace_of, prepare
from spooler.daemon.launchers import Launchers
from spooler.daemon.logins import Logins
from spooler.daemon.outcome import STOPPING, conclude
from spooler.daemon.record import RecordFile
from spooler.daemon.trouble import RETRY_AFTER, Trouble, may_pass
from spooler.executor import protocol, tree
from spooler.executor.protocol import Process, Record, Stop
from spooler.host.account import Account
from spooler.host.login import Login
from spooler.host.machine import boot_id
from spooler.host.processes import Strays
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Layout
from spooler.model.states import State
from spooler.model.status import Status, timestamp
from spooler.model.text import read_start
from spooler.model.units import format_duration

log = logging.getLogger(__name__)

_POLL = 0.25
_STRAY_SEARCH_EVERY = 5.0
_LAUNCHERS_TO_TRY = 4


@dataclass(frozen=True)
class Site:
    """What all attempts share."""

    layout: Layout
    account: Account
    books: Books
    launchers: Launchers
    logins: Logins


class Attempt:
    def __init__(self, site: Site, status: Status) -> None:
        self.job_id = status.id
        self.record = RecordFile(site.layout.record(status.id, status.attempt))
        self._site = site
        self._books = site.books
        self._folder = site.layout.boxes.folder(status.name, status.id)
        self._tries = 0

    @property
    def _status(self) -> Status:
        return self._books.live[self.job_id]

    def stop(self, grace: float | None) -> None:
        """The launcher holds the deadline, so the KILL comes even if the daemon is gone by then."""
        status = self._status
        grace = grace_of(self._books.ledger.plan(self.job_id)) if grace is None else grace
        with contextlib.suppress(FileNotFoundError):
            self.record.append(stop=Stop(grace))
        self._alert_launcher()
        log.info("job %d (%s) is told to stop", status.id, status.name)
        self._books.change(
            status.becomes(State.RUNNING, STOPPING, f"stopping: TERM, then KILL after {format_duration(grace)}")
        )

    async def see_through(self, booked: asyncio.Event | None) -> None:
        if booked:
            await booked.wait()
        trouble = Trouble(f"see to job {self.job_id}")
        while True:
            try:
                final = await self._run(adopted=not booked)
                break
            except OSError as error:
                trouble.report(error)
                await asyncio.sleep(RETRY_AFTER)
        level = logging.WARNING if final.state is State.LOST else logging.INFO
        log.log(level, "job %d (%s) ended %s: %s", final.id, final.name, final.state, final.reason)
        await self._books.change(final).wait()
        self.record.remove()

    async def _run(self, adopted: bool) -> Status:
        if adopted and self.record.read().stop:
            self._alert_launcher()  # the last daemon may have died between the order and the signal
        while True:
            while self.record.is_held():
                await asyncio.sleep(_POLL)
            record = self.record.read()
            if record.boot != boot_id() or record.started or record.ending or record.stop:
                break
            # The lock is free and the record says that nothing began, so nothing can run twice.
            if adopted:
                status = self._status
                self._books.change(
                    status.becomes(State.RUNNING, status.reason_code, status.reason, started=timestamp())
                )
            try:
                await self._launch()
            except Exception as error:  # whatever one job's plan provokes must not stop the daemon
                if may_pass(error):
                    raise
                code = error.code if isinstance(error, CannotStart) else "cannot_start"
                return self._status.becomes(State.FAILED, code, explain(error))
        rebooted = record.boot not in (None, boot_id())
        if record.started and not record.ending and not rebooted:
            record = await self._outlive_launcher(record.started)
        return conclude(self._status, record, rebooted)

    async def _launch(self) -> None:
        """Returns once the launcher is done with the attempt, or dead."""
        site = self._site
        plan = self._books.ledger.plan(self.job_id)
        login = await site.logins.get() if plan.environment is None else Login(plan.environment, plan.umask or 0)
        interpreter, launch = prepare(self._status, plan, login, site.account, site.layout)
        launcher = site.launchers.take(interpreter, fresh=self._tries > 0)
        is_free = False
        try:
            self.record.append(**{"launcher": launcher.identity} if launcher.identity else {})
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

    def _alert_launcher(self) -> None:
        """A launcher that is not listening yet dies of the signal, which stops the attempt just as well."""
        record = self.record.read()
        if record.boot == boot_id() and record.launcher and tree.is_alive(record.launcher):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(record.launcher.pid, protocol.ORDER_SIGNAL)

    async def _outlive_launcher(self, first: Process) -> Record:
        """The job stays booked until its processes are gone, and the daemon does the launcher's signalling."""
        status = self._status
        log.warning("the launcher of job %d (%s) died", status.id, status.name)
        if status.reason_code != STOPPING:
            self._books.change(status.becomes(State.RUNNING, "launcher_died", "running, but its launcher died"))
        strays = Strays(first, self._site.account.uid, self._folder.path)
        grace = grace_of(self._books.ledger.plan(self.job_id))
        search_at, termed_at = 0.0, math.inf
        while True:
            stop = self.record.read().stop
            must_end = stop or not tree.is_alive(first)
            if must_end or time.monotonic() >= search_at:
                if not (pids := await asyncio.to_thread(strays.find)):
                    break
                search_at = time.monotonic() + _STRAY_SEARCH_EVERY
                if must_end and termed_at == math.inf:
                    tree.send(pids, signal.SIGTERM, signal.SIGCONT)
                    termed_at = time.monotonic()
                elif time.monotonic() >= termed_at + (stop.grace if stop else grace):
                    tree.send(pids, signal.SIGKILL)
            await asyncio.sleep(_POLL)
        record = self.record.read()
        with contextlib.suppress(OSError, SpoolError):
            if status.kind == "function" and not record.verdict:
                record = record._replace(verdict=protocol.parse(read_start(self._folder.verdict, 1 << 14)).verdict)
                self._folder.verdict.unlink()
        return record
