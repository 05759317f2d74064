"""The daemon's life: put the stages together, recover, serve, and stop without touching the jobs."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from functools import partial

from spooler.daemon import doctor
from spooler.daemon.admission import admit
from spooler.daemon.attempt import Site
from spooler.daemon.books import Books
from spooler.daemon.cards import Cards
from spooler.daemon.claim import Claim
from spooler.daemon.confinement import Confinement
from spooler.daemon.control import Control
from spooler.daemon.desk import Desk
from spooler.daemon.dispatch import Dispatcher
from spooler.daemon.intake import Intake
from spooler.daemon.launchers import Launchers
from spooler.daemon.ledger import Ledger
from spooler.daemon.logins import Logins
from spooler.daemon.logs import Logs
from spooler.daemon.outbox import Outbox
from spooler.daemon.patrol import Patrol
from spooler.daemon.pickup import SCAN_EVERY, Pickup
from spooler.daemon.requests import Requests
from spooler.daemon.resources import Resources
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
        self._first_settings = read_settings(layout.settings)
        self._claim = Claim(layout, self._account)
        self._stop = asyncio.Event()
        logs.open(self._first_settings)

    async def run(self, on_ready: Callable[[], None]) -> None:
        with contextlib.closing(self._claim), contextlib.closing(Ledger(self._layout.ledger)) as ledger:
            try:
                async with asyncio.TaskGroup() as tasks:
                    await self._serve(ledger, tasks, on_ready)
            except ExceptionGroup as errors:
                if faults := [error for error in errors.exceptions if not isinstance(error, _Stopping)]:
                    raise faults[0] from None
        log.info("stopped; running jobs go on")

    async def _serve(self, ledger: Ledger, tasks: asyncio.TaskGroup, on_ready: Callable[[], None]) -> None:
        layout, account, outbox = self._layout, self._account, Outbox(self._layout.boxes)
        confinement = Confinement(layout, self._first_settings)  # first: it may move us, and our children must follow
        books = Books(ledger, outbox)
        cards = Cards(ledger.fact("cards") or (), partial(ledger.set_fact, "cards"))
        resources = Resources(layout, self._first_settings, cards)
        site = Site(layout, account, books, outbox, resources, confinement, Launchers(account), Logins(account))
        dispatcher = Dispatcher(site, tasks)
        patrol = Patrol(dispatcher, resources)
        intake = Intake(account, books, outbox, partial(admit, resources=resources, books=books))
        pickup = Pickup(account, outbox, intake, lambda: resources.settings)
        desk = Desk(account.name, books, pickup, dispatcher.backlog)
        control = Control(
            layout.socket, account.uid, Requests(site, desk, pickup, dispatcher, patrol, tasks, self._stop.set)
        )

        books.recover(except_for=intake.unfinished)
        dispatcher.adopt_running()
        await patrol.check_cards()  # before any drop is judged by the capacity
        intake.resume()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload, site, dispatcher)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop.set)
        stages = [books.keep_committing, books.keep_syncing_copies, dispatcher.run, pickup.run, self._keep_claim]
        for stage in (*stages, patrol.keep_checking_cards, patrol.keep_watching_jobs):
            tasks.create_task(stage())
        await control.open()
        try:
            facts = dict(doctor.report(resources, confinement, None))
            log.info(
                "ready, with %s; limits by %s; %s",
                facts["capacity"],
                facts["means"],
                plural(len(books.live), "live job"),
            )
            on_ready()
            await self._stop.wait()
        finally:
            control.close()
            books.commit()
        raise _Stopping

    async def _keep_claim(self) -> None:
        while True:
            await asyncio.sleep(SCAN_EVERY)
            with contextlib.suppress(OSError):  # the stages that need a folder say that it is missing
                self._claim.check()
                self._claim.make_folders()

    def _reload(self, site: Site, dispatcher: Dispatcher) -> None:
        faults = []
        try:
            site.resources.settings = read_settings(self._layout.settings)
        except SpoolError as error:
            faults.append(f"{error} (the old settings stay)")
        try:
            self._logs.open(site.resources.settings)
        except OSError as error:
            faults.append(f"cannot open the logs again: {explain(error)}")
        for fault in faults:
            log.error("%s", fault)
        if not faults:
            log.info("reloaded the settings and reopened the logs")
        site.confinement.choose(site.resources.settings)
        site.logins.refresh()
        site.launchers.dismiss_idle()
        dispatcher.wake()
