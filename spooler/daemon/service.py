"""The daemon's life: put the stages together, recover, serve, and stop without touching the jobs."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable

from spooler.daemon.attempt import Site
from spooler.daemon.books import Books
from spooler.daemon.claim import Claim
from spooler.daemon.control import Control
from spooler.daemon.desk import Desk
from spooler.daemon.dispatch import Dispatcher
from spooler.daemon.intake import Intake
from spooler.daemon.launchers import Launchers
from spooler.daemon.ledger import Ledger
from spooler.daemon.logins import Logins
from spooler.daemon.logs import Logs
from spooler.daemon.outbox import Outbox
from spooler.daemon.pickup import SCAN_EVERY, Pickup
from spooler.daemon.scheduler import Capacity
from spooler.host import machine
from spooler.host.account import Account
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Layout
from spooler.model.settings import read_settings
from spooler.model.units import plural

log = logging.getLogger(__name__)


class _Stopping(Exception):
    """Raised inside the task group, to end the other tasks."""


class Service:
    def __init__(self, layout: Layout, logs: Logs) -> None:
        self._layout = layout
        self._logs = logs
        self._account = Account.own()
        self._settings = read_settings(layout.settings)
        self._claim = Claim(layout, self._account)
        self._stop = asyncio.Event()
        logs.open(self._settings)

    async def run(self, on_ready: Callable[[], None]) -> None:
        with contextlib.closing(Ledger(self._layout.ledger)) as ledger:
            try:
                async with asyncio.TaskGroup() as tasks:
                    await self._serve(ledger, tasks, on_ready)
            except ExceptionGroup as errors:
                if faults := [error for error in errors.exceptions if not isinstance(error, _Stopping)]:
                    raise faults[0] from None
        log.info("stopped; running jobs go on")

    async def _serve(self, ledger: Ledger, tasks: asyncio.TaskGroup, on_ready: Callable[[], None]) -> None:
        account, outbox = self._account, Outbox(self._layout.boxes)
        books = Books(ledger, outbox)
        site = Site(self._layout, account, books, Launchers(account), Logins(account))
        dispatcher = Dispatcher(site, tasks, self._capacity)
        intake = Intake(account, books, outbox, dispatcher.admit)
        pickup = Pickup(account, outbox, intake, lambda: self._settings)
        control = Control(
            self._layout.socket, account.uid, Desk(account.name, books, pickup, dispatcher), self._stop.set
        )

        books.recover(except_for=intake.unfinished)
        intake.resume()
        dispatcher.adopt_running()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload, site, dispatcher)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop.set)
        for stage in (books.keep_committing, books.keep_syncing_copies, dispatcher.run, pickup.run, self._keep_claim):
            tasks.create_task(stage())
        await control.open()
        try:
            log.info("ready, with %s and %s", plural(self._capacity().cpus, "CPU"), plural(len(books.live), "live job"))
            on_ready()
            await self._stop.wait()
        finally:
            control.close()
            books.commit()
        raise _Stopping

    def _capacity(self) -> Capacity:
        return Capacity(cpus=self._settings.capacity_cpus or len(machine.usable_cores()))

    async def _keep_claim(self) -> None:
        while True:
            await asyncio.sleep(SCAN_EVERY)
            with contextlib.suppress(OSError):  # the stages that need a folder say that it is missing
                self._claim.check()
                self._claim.make_folders()

    def _reload(self, site: Site, dispatcher: Dispatcher) -> None:
        faults = []
        try:
            self._settings = read_settings(self._layout.settings)
        except SpoolError as error:
            faults.append(f"{error} (the old settings stay)")
        try:
            self._logs.open(self._settings)
        except OSError as error:
            faults.append(f"cannot open the logs again: {explain(error)}")
        for fault in faults:
            log.error("%s", fault)
        if not faults:
            log.info("reloaded the settings and reopened the logs")
        site.logins.refresh()
        site.launchers.dismiss_idle()
        dispatcher.wake()
