"""The daemon's life cycle: it puts the stages together, recovers, serves, and stops without touching the jobs."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from spooler.daemon import doctor
from spooler.daemon.backends import Backends
from spooler.daemon.collector import Collector
from spooler.daemon.context import Context
from spooler.daemon.control.clean import Cleaner
from spooler.daemon.control.retention import Retention
from spooler.daemon.control.server import ControlServer
from spooler.daemon.control.services import Services
from spooler.daemon.inbox.admission import Admission
from spooler.daemon.inbox.inboxes import Inboxes
from spooler.daemon.inbox.inotify import Observer
from spooler.daemon.inbox.pickup import SCAN_EVERY
from spooler.daemon.launch.launcher_pool import LauncherPool
from spooler.daemon.launch.login_cache import LoginCache
from spooler.daemon.launch.scratch import ScratchFolders
from spooler.daemon.launch.user_paths import UserPaths
from spooler.daemon.lock import DaemonLock
from spooler.daemon.logs import Logs
from spooler.daemon.notifying.dispatch import Notifications
from spooler.daemon.notifying.limit_warnings import LimitWarnings
from spooler.daemon.recovery.rebuild import Rebuild
from spooler.daemon.resources.capacity import Resources
from spooler.daemon.resources.gpu_inventory import GpuInventory
from spooler.daemon.resources.job_cgroups import JobCgroups
from spooler.daemon.running.card_poller import CardPoller
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.running.limit_poller import LimitPoller
from spooler.daemon.running.live_use import LiveUse
from spooler.daemon.running.run_times import learn_from_ledger
from spooler.daemon.spool_kinds import kind_of, reread_settings
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.store.ledger import Ledger
from spooler.daemon.store.spool_state import CARDS
from spooler.host import rights
from spooler.host.account import Account
from spooler.host.mount_probe import MountProbes
from spooler.host.mounts import Mounts
from spooler.host.notify import Notifier
from spooler.model import following
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Layout
from spooler.model.settings import Settings, read_settings
from spooler.model.units import plural

log = logging.getLogger(__name__)

_SHORT_QUEUE = 1000
_HOUSEKEEPING_EVERY = 60.0
_THREADS = 64
_MOST_REBUILDS = 5  # in an hour; each keeps a whole ledger on the disk
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


class _Stopping(Exception):
    """Ends the other tasks of the task group in which it is raised."""


class Service:
    """One daemon process. It holds the spool's lock, and runs all the stages until it is told to stop."""

    def __init__(self, layout: Layout, logs: Logs) -> None:
        self._layout = layout
        self._logs = logs
        self._notifier = Notifier()
        self._first_settings = read_settings(layout.settings)
        self._kind = kind_of(self._first_settings)
        self._lock = DaemonLock(layout, Account.own(), self._kind)
        self._collector = Collector()
        self._mounts = Mounts(layout)
        self._probes = MountProbes(self._mounts)
        self._latest_settings = self._first_settings
        self._settings_fault: str | None = None
        self._is_told_to_stop = False
        self._reported_at = 0.0
        logs.open(self._first_settings)

    async def run(self, on_ready: Callable[[], None]) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, initializer=rights.reset_thread))
        with contextlib.closing(self._lock), contextlib.closing(self._mounts), contextlib.closing(self._probes):
            following.watcher.set(self._probes)
            # This may move the daemon to another cgroup, so it must come before any child is started.
            self._job_cgroups = JobCgroups(self._layout, self._first_settings, self._notifier.is_service)
            found_at = deque[float](maxlen=_MOST_REBUILDS)
            while await self._serve_one_ledger(on_ready) and not self._is_told_to_stop:
                found_at.append(time.monotonic())
                if len(found_at) == _MOST_REBUILDS and found_at[-1] - found_at[0] < 3600:
                    raise SpoolError(f"{self._layout.ledger} is damaged again and again; check the disk that it is on")
        log.info("stopped; running jobs go on")

    async def _serve_one_ledger(self, on_ready: Callable[[], None]) -> bool:
        """Opens the ledger and serves from it. Returns True if the ledger was found damaged.

        Damage ends all stages, as a stop does. The next call then rebuilds the ledger.
        """
        self._stop, self._observer = asyncio.Event(), Observer()
        on_progress = partial(self._report_progress, "upgrading the ledger")
        with contextlib.closing(Ledger(self._layout, self._stop.set, on_progress)) as ledger:
            self._assemble(ledger)
            self._observer.start()
            try:
                async with self._tasks:
                    self._probes.is_serving = False
                    await self._recover()
                    self._probes.is_serving = True
                    self._dispatcher.update_queue(time.monotonic())
                    with self._collector.watching():
                        await self._serve(on_ready)
            except ExceptionGroup as errors:
                faults = [error for error in errors.exceptions if not isinstance(error, _Stopping)]
                if faults and not ledger.file.is_damaged:
                    raise faults[0] from None
            finally:
                self._observer.stop()
                self._observer.join()
            await self._shut_down()
            self._check_state()
            for number in _STOP_SIGNALS if ledger.file.is_damaged else ():
                # a rebuild is long, and a signal may safely end it
                asyncio.get_running_loop().remove_signal_handler(number)
            return ledger.file.is_damaged

    def _settings(self) -> Settings:
        return self._latest_settings

    def _assemble(self, ledger: Ledger) -> None:
        layout, settings, job_cgroups = self._layout, self._latest_settings, self._job_cgroups
        self._tasks = asyncio.TaskGroup()
        users = self._kind.users(layout, self._settings)
        store = JobStore(ledger, lambda name: users[name].outbox)
        cards = GpuInventory(ledger.spool_state(CARDS) or (), partial(ledger.set_spool_state, CARDS))
        resources, paths = Resources(layout, settings, cards), UserPaths(self._mounts, job_cgroups)
        ledger.usage.shares.cards = lambda: resources.capacity().cards
        if saved := ledger.spool_state("use"):
            ledger.usage.last_seen = saved["at"]
        self._context = context = Context(
            layout,
            self._kind,
            store,
            users,
            resources,
            job_cgroups,
            LauncherPool(),
            LoginCache(job_cgroups, paths, store.ledger.last_id),
            paths,
            ScratchFolders(self._mounts, self._tasks),
        )
        backends = Backends(context, self._tasks, on_change=lambda: self._dispatcher.wake())
        self._admission = Admission(context, backends)
        self._inboxes = Inboxes(context, self._admission, self._observer)
        self._dispatcher = Dispatcher(context, backends, self._tasks)
        self._poller = LimitPoller(self._dispatcher, resources)
        self._card_poller = CardPoller(context, self._dispatcher)
        self._cleaner = Cleaner(context)
        self._retention = Retention(context, self._cleaner)

    async def _recover(self) -> None:
        """Takes up where the last daemon left off, however it ended."""
        store = self._context.store
        self._inboxes.open()
        if not store.ledger.is_filled():
            await self._rebuild()
        gc.disable()  # what is loaded now is long-lived, so collections during the load would free nothing
        store.skip_ids_up_to(store.ledger.last_id())
        store.load(except_for=set(self._inboxes.half_accepted()))
        self._context.scratch.remove_leftovers(self._context.users, store.live.values())
        self._dispatcher.adopt_running()
        store.ledger.usage.adopted_at = time.time()
        store.ledger.file.mark_serving()
        await self._card_poller.check()  # before any drop is checked against the capacity
        self._inboxes.finish_accepting()
        self._log_in_early()

    async def _rebuild(self) -> None:
        gc.unfreeze()  # so that the stages which served the damaged ledger can be collected
        gc.enable()
        rebuild = Rebuild(self._context, self._admission, partial(self._report_progress, "rebuilding the ledger"))
        if not rebuild.scan.is_empty:
            await self._card_poller.check()
        rebuild.run()

    def _report_progress(self, work: str) -> None:
        """Keeps systemd from ending long work, which would then begin again at each start."""
        if time.monotonic() > self._reported_at + 1:
            self._reported_at = time.monotonic()
            self._notifier.send("WATCHDOG=1", "EXTEND_TIMEOUT_USEC=600000000", f"STATUS={work}")

    def _tell_to_stop(self) -> None:
        self._is_told_to_stop = True
        self._stop.set()

    def _log_in_early(self) -> None:
        for user in self._context.users if self._kind.logs_in_early else ():
            self._context.logins.log_in_early(user.account)

    async def _learn_run_times(self) -> None:
        await learn_from_ledger(self._dispatcher.predictor, self._context.store)
        self._dispatcher.wake()

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        context, loop = self._context, asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, lambda: self._stop.is_set() or self._tasks.create_task(self._reload()))
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, self._tell_to_stop)
        for stage in (
            self._inboxes.run(self._tasks),
            self._dispatcher.run(),
            self._learn_run_times(),
            context.store.status_files.keep_retrying(),
            context.store.status_files.keep_syncing(),
            context.store.ledger.usage.keep_filing(),
            self._card_poller.run(),
            self._poller.keep_measuring_jobs(),
            self._poller.keep_finding_stalls(),
            self._keep_checking_state(),
            self._keep_housekeeping(),
            self._retention.run(),
            Notifications(context, self._tasks).run(),
            LimitWarnings(context.store, self._dispatcher).run(),
        ):
            self._tasks.create_task(stage)
        control = ControlServer(
            self._layout.socket,
            Services(
                *(context, self._admission, self._inboxes, self._dispatcher, self._card_poller),
                *(LiveUse(self._dispatcher, self._tasks), self._cleaner, self._tasks),
                stop=self._tell_to_stop,
                reload=self._reload,
                settings_fault=lambda: self._settings_fault,
            ),
        )
        await control.open()
        try:
            capacity, means = doctor.describe_capacity(context.resources), doctor.describe_means(context.job_cgroups)
            live = plural(len(context.store.live), "live job")
            log.info("ready, with %s; limits by %s; %s", capacity, means, live)
            if warning := context.resources.visible_devices_warning():
                log.warning("%s", warning)
            on_ready()
            self._notifier.send("READY=1", f"STATUS={capacity}")
            await self._stop.wait()
        finally:
            self._stop.set()
            if self._is_told_to_stop:
                self._notifier.send("STOPPING=1")
            control.close()
            context.store.commit()
            context.store.status_files.flush()
        raise _Stopping

    async def _keep_checking_state(self) -> None:
        while True:
            await asyncio.sleep(min(SCAN_EVERY, (self._notifier.watchdog or SCAN_EVERY * 4) / 4))
            if self._notifier.watchdog:
                self._notifier.send("WATCHDOG=1")
            self._check_state()

    def _check_state(self) -> None:
        with contextlib.suppress(OSError):  # a missing folder is reported by the stages that need it
            self._lock.check()  # first, since a ledger that has replaced ours might be another daemon's
            self._lock.make_folders()
            self._context.store.ledger.file.check_files()

    async def _keep_housekeeping(self) -> None:
        while True:
            self._tidy()
            with contextlib.suppress(OSError):
                await self._context.store.ledger.delete_unused_lists()
            if len(self._context.store.live) < _SHORT_QUEUE:
                self._collector.thaw()
            await asyncio.sleep(_HOUSEKEEPING_EVERY)
            await self._context.users.refresh()
            self._dispatcher.wake()

    def _tidy(self) -> None:
        with contextlib.suppress(OSError):
            self._dispatcher.save_use()
        busy = {self._context.users[attempt.status.user].account.uid for attempt in self._dispatcher.attempts.values()}
        self._context.job_cgroups.tidy(busy)

    async def _shut_down(self) -> None:
        await asyncio.gather(self._context.launchers.close(), self._context.paths.close())
        self._tidy()

    async def _reload(self) -> list[str]:
        context, faults = self._context, []
        self._notifier.send("RELOADING=1")
        try:
            context.resources.settings = self._latest_settings = reread_settings(self._layout, self._kind)
            self._settings_fault = None
        except SpoolError as error:
            self._settings_fault = f"{error} (the old settings stay)"
            faults.append(self._settings_fault)
        try:
            self._logs.open(self._settings())
        except OSError as error:
            faults.append(f"cannot open the logs again: {explain(error)}")
        context.job_cgroups.choose(self._settings())
        await context.users.refresh()
        context.logins.clear()
        context.launchers.dismiss_idle()
        self._log_in_early()
        self._dispatcher.wake()
        self._retention.wake.set()
        for fault in faults:
            log.error("%s", fault)
        if not faults:
            log.info("reloaded the settings and reopened the logs")
        self._notifier.send("READY=1")
        return faults
