"""Carrying out the scheduler's decisions, and booking what becomes of each attempt."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable

from spooler.daemon.context import Context
from spooler.daemon.faults import RETRY_AFTER, OngoingFault
from spooler.daemon.resources.gpu_inventory import FRESH_FOR
from spooler.daemon.running.attempt import Attempt
from spooler.daemon.running.dask_probe import Clusters
from spooler.daemon.running.outcome import RELAYING, STOPPING
from spooler.daemon.scheduling.fair_share import FairShare
from spooler.daemon.scheduling.pending import MAX_BACKOFF, PendingJobs
from spooler.daemon.scheduling.scheduler import Running, UserState, Wait, ends_by, schedule
from spooler.daemon.wakeup import Wakeup
from spooler.host.machine import boot_id
from spooler.model.states import RETRIED, State
from spooler.model.status import ON_HOLD, Allocation, Request, Status, seconds_of, timestamp
from spooler.model.target import Key
from spooler.model.units import format_duration

log = logging.getLogger(__name__)

_WITHOUT_CPUS_EACH = 16
_CHARGE_STEP = 0.001


class Dispatcher:
    def __init__(self, context: Context, tasks: asyncio.TaskGroup) -> None:
        self.attempts: dict[Key, Attempt] = {}
        self.pending = PendingJobs(context.store)
        self.listeners: list[Callable[[], None]] = []
        self.pause: str | None = context.store.ledger.fact("pause")
        """The reason given for it, which may be empty. None while jobs may start."""
        self._context = context
        self._store = context.store
        self._resources = context.resources
        self._tasks = tasks
        self._running: dict[Key, Running] = {}
        self._clusters = Clusters(context, tasks, self.wake)
        self._has_unsaved_use = False
        self._wake = Wakeup()
        self._is_behind, self._due = True, math.inf
        self.trouble = OngoingFault("start jobs")
        self._store.on_decision = self._note
        self._store.listeners.append(_log_end_of_sweep)
        self._saved_use = self._store.ledger.fact("use") or {"use": {}, "at": time.time(), "boot": None}
        self.shares = FairShare(self._saved_use["use"], time.monotonic() - max(0, time.time() - self._saved_use["at"]))

    def charge(self) -> None:
        """Bring the users' use up to now."""
        if (now := time.monotonic()) < self.shares.at + _CHARGE_STEP:
            return
        running: dict[str, list[Request]] = {}
        for job in self._running.values():
            running.setdefault(job.user, []).append(job.request)
        self.shares.advance(now, running, self._resources.capacity(), self._resources.settings.shares_half_life)

    def save_use(self) -> None:
        """What has not changed since can be worked out from the last saving, so an idle spool writes nothing."""
        if self._running or self._has_unsaved_use:
            self.charge()
            self._store.ledger.set_fact("use", {"use": self.shares.use, "at": time.time(), "boot": boot_id()})
            self._has_unsaved_use = False

    def _standing(self, user: str) -> UserState:
        settings = self._resources.settings
        most = _WITHOUT_CPUS_EACH if settings.shared else None
        barred, clusters = self._context.users[user].barred, self._clusters.of(user)
        return UserState(self.shares.use.get(user, 0.0), settings.limits_of(user), barred, most, clusters)

    def _note(self, key: Key) -> None:
        self.pending.note(key)
        self.wake()

    def wake(self) -> None:
        self._is_behind = True
        self._wake.set()

    def set_pause(self, reason: str | None) -> None:
        self._store.ledger.set_fact("pause", reason)
        self.pause = reason
        log.info("%s", "resumed" if reason is None else f"paused: {reason or 'no reason given'}")
        self.wake()

    def blocker(self) -> Wait | None:
        """What keeps every job from starting."""
        if self.pause is not None:
            return Wait("paused", "the spool is paused" + (self.pause and f": {self.pause}"))
        return self._resources.lack_of_disk()

    def needs_cards(self) -> bool:
        in_use = any(job.request.gpu_mem for job in self._running.values())
        return self.pause is None and (in_use or self.pending.wants_cards())

    def adopt_running(self) -> None:
        if self._saved_use["boot"] != boot_id():
            self.charge()  # before they are known, since they did not run while the machine was down
        for status in self._store.live.values():
            if status.state is State.RUNNING and not status.tasks:
                log.info("job %s (%s) was running when the last daemon ended; adopting it", status.key, status.name)
                age = max(0.0, time.time() - seconds_of(status.started or timestamp()))
                self._follow(Attempt(self._context, status), status, time.monotonic() - age, committed=None)
        in_use = {path for attempt in self.attempts.values() for path in attempt.record.paths}
        for path in set(map(str, self._context.layout.records.iterdir())) - in_use:
            os.unlink(path)

    async def run(self) -> None:
        self._store.before_commit = self._catch_up
        try:
            while True:
                self._is_behind |= time.monotonic() >= self._due
                self._catch_up()
                self._wake.clear()
                await self._wake.wait(self._due - time.monotonic())
        finally:
            self._store.before_commit = lambda: None

    def _catch_up(self) -> None:
        if self._is_behind:
            try:
                self._due = self._dispatch()
                self.trouble.clear()
            except OSError as error:
                self.trouble.report(error)
                self._due = time.monotonic() + RETRY_AFTER
            self._is_behind = False
            for listener in self.listeners:
                listener()

    def _dispatch(self) -> float:
        """Returns when to look again if nothing else happens."""
        now = time.monotonic()
        self.charge()
        due = self.pending.sort(now)
        self._clusters.look_for(job for job in self.pending.firsts() if job.dask)
        if not self.pending.has_lanes():
            return due
        if blocker := self.blocker():
            self.pending.explain(blocker)
            return due if self.pause is not None else min(due, now + RETRY_AFTER)
        decisions = schedule(
            self.pending.lanes(), list(self._running.values()), self._resources.capacity(), now, self._standing
        )
        # Someone may have taken a card since the last look. Its job keeps its place while the patrol looks again.
        are_cards_known = self._resources.cards.age <= FRESH_FOR
        for job, allocation in decisions.starts:
            if are_cards_known or not allocation.gpus:
                self._start(job, allocation, now)
        self.pending.sort(now)
        self.pending.explain(decisions.waits)
        return due

    def _start(self, job: Status, allocation: Allocation, now: float) -> None:
        code, reason = (RELAYING, "on its way to Dask") if job.dask else ("running", "running")
        started = job.becomes(State.RUNNING, code, reason, started=timestamp(), allocation=allocation, retry_at=None)
        attempt = Attempt(self._context, started)
        attempt.create_record(started)
        self._follow(attempt, started, now, committed=self._store.change(started))

    def _follow(self, attempt: Attempt, status: Status, since: float, committed: asyncio.Event | None) -> None:
        self.attempts[status.key] = attempt
        self._running[status.key] = Running(
            status.booking, status.allocation, ends_by(status, since), status.user, status.groups
        )
        self._tasks.create_task(self._supervise(attempt, committed))

    async def _supervise(self, attempt: Attempt, committed: asyncio.Event | None) -> None:
        final = await attempt.run(committed)
        was_killed = attempt.status.reason_code == STOPPING
        self.charge()
        self._has_unsaved_use = True
        del self.attempts[final.key], self._running[final.key]
        _log_end(final)
        is_retried = final.state in RETRIED and final.retries_left and not was_killed
        await self._store.change(self._backed_off(final) if is_retried else final).wait()
        attempt.record.remove()

    def _backed_off(self, ended: Status) -> Status:
        self._context.users[ended.user].outbox.keep_status(ended)
        failures = (self._store.ledger.spec(ended.id).options.retries or 0) - ended.retries_left
        pause = min(self._resources.settings.retry_backoff * 2 ** min(failures, 20), MAX_BACKOFF)
        reason = (
            f"attempt {ended.attempt} ended {ended.state} ({ended.reason}); backing off for {format_duration(pause)}"
        )
        again = ended.again(
            "backoff", reason, retries_left=ended.retries_left - 1, retry_at=timestamp(time.time() + pause)
        )
        is_held = ended.task is not None and self._store.sweep_tasks(ended.id).rest.state == State.HELD
        return again.becomes(State.HELD, "held", ON_HOLD) if is_held else again


def _log_end(job: Status) -> None:
    if job.task is None or job.state is not State.COMPLETED:  # or one sweep would push all else out of the log
        level = logging.WARNING if job.state is State.LOST else logging.INFO
        log.log(level, "job %s (%s) ended %s: %s", job.key, job.name, job.state, job.reason)


def _log_end_of_sweep(job: Status) -> None:
    if job.tasks and job.state.is_final:
        _log_end(job)
