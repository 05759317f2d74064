"""The daemon's main loop: it asks the scheduler, starts what that chose, and commits every change."""

import asyncio
import contextlib
import heapq
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from spooler.daemon import turns
from spooler.daemon.backends import Backends
from spooler.daemon.context import Context
from spooler.daemon.faults import RETRY_AFTER, OngoingFault
from spooler.daemon.launch.path_gate import PathGate
from spooler.daemon.resources.gpu_inventory import FRESH_FOR
from spooler.daemon.running import leases
from spooler.daemon.running.attempt import Attempt
from spooler.daemon.running.gpu_use import GpuUse
from spooler.daemon.running.next_attempt import next_attempt
from spooler.daemon.running.run_times import learn_from
from spooler.daemon.running.time_limit import commit_missed_limit
from spooler.daemon.scheduling.bookings import Running
from spooler.daemon.scheduling.dependencies import Dependencies
from spooler.daemon.scheduling.fair_share import FairShare
from spooler.daemon.scheduling.maintenance import Maintenance
from spooler.daemon.scheduling.outlook import outlook_of
from spooler.daemon.scheduling.pending import PendingJobs
from spooler.daemon.scheduling.predictor import Predictor
from spooler.daemon.scheduling.scheduler import Decisions, schedule
from spooler.daemon.scheduling.simulation import Situation
from spooler.daemon.scheduling.turn import UserState
from spooler.daemon.scheduling.waits import GroupLimit, Wait, Window
from spooler.daemon.store.spool_state import MAINTENANCE, PAUSED_CARDS
from spooler.daemon.turns import give_way
from spooler.daemon.wakeup import Wakeup
from spooler.host.machine import boot_id
from spooler.model.events import Change, Event, transition
from spooler.model.layout import PAUSE
from spooler.model.states import ReasonCode, State
from spooler.model.status import Allocation, Status, timestamp
from spooler.model.target import Key

log = logging.getLogger(__name__)

_CHARGE_STEP = 0.001
_UNBLOCKED_AT_ONCE = 50
_OUTSIDE_LANES = ReasonCode.DEPENDENCY, ReasonCode.BEGIN, ReasonCode.BACKOFF, ReasonCode.PATH


class Dispatcher:
    """Carries out the scheduler's decisions, and supervises each running attempt until it has ended."""

    def __init__(self, context: Context, backends: Backends, tasks: asyncio.TaskGroup) -> None:
        store = context.store
        self.attempts: dict[Key, Attempt] = {}
        self.dependencies = Dependencies(store)
        self.pending = PendingJobs(store)
        self.predictor = Predictor()
        self.pause: str | None = store.ledger.spool_state(PAUSE)
        """The reason given for the pause, which may be empty. None while jobs may start."""
        self.fault = OngoingFault("start jobs")
        self.has_attempts = asyncio.Event()
        self.has_started = asyncio.Event()
        """An event that is set at each start, and cleared by the poller when no attempt needs to be measured."""
        self.needs_cards = False
        """Whether a job waits for cards, or shares one, so that the cards must be looked at often."""
        self.wants_card_check = Wakeup()
        self._context = context
        self._store = store
        self._resources = context.resources
        self._resources.paused_cards = dict(store.ledger.spool_state(PAUSED_CARDS) or ())
        self._maintenance = Maintenance(*saved) if (saved := store.ledger.spool_state(MAINTENANCE)) else None
        self._tasks = tasks
        self._backends = backends
        self._gate = PathGate(store, context.users, context.paths, on_change=self.wake)
        self._group_limits: dict[str, dict[int | str, GroupLimit]] = {}
        self._was_woken = True
        self._plan_holds_until = math.inf
        self._claimed: dict[Key, Allocation] = {}
        self._has_unsaved_use = False
        self._saved_use = store.ledger.spool_state("use") or {"use": {}, "at": time.time(), "boot": None}
        since_saved = max(0, time.time() - self._saved_use["at"])
        self.shares = FairShare(self._saved_use["use"], time.monotonic() - since_saved)

    async def run(self) -> None:
        """Runs the main loop. It schedules before each commit, so that a job's end and the next start share one."""
        due = math.inf
        while True:
            if self._was_woken or self._store.has_changed_jobs or time.monotonic() >= due:
                due = self._try_pass()
            self._store.changed.clear()
            commit_again = math.inf if self._store.commit() else RETRY_AFTER
            if self.dependencies.unblocked:
                await give_way()
                self.wake()
            await self._store.changed.wait(min(due - time.monotonic(), commit_again))

    def wake(self) -> None:
        """Asks for a scheduling pass, after a change to something other than a job."""
        self._was_woken = True
        self._store.changed.set()

    @contextlib.contextmanager
    def withholding(self, task: Status) -> Iterator[None]:
        """Keeps a task that is about to be queued from starting, and so its sweep from ending, until the exit."""
        self.pending.withheld.add(task.key)
        try:
            yield
        finally:
            self.pending.withheld.discard(task.key)
            self.dependencies.reconsider(task)
            self.wake()

    def set_pause(self, reason: str | None) -> None:
        self._store.ledger.set_spool_state(PAUSE, reason)
        self.pause = reason
        for attempt in list(self.attempts.values()):
            with contextlib.suppress(OSError):  # the lease is about to run out in any case
                attempt.recall_lease()
        log.info("%s", "resumed" if reason is None else f"paused: {reason or 'no reason given'}")
        self.wake()

    def recall_leases(self, job: Key) -> None:
        """Ends the leases of a job's sweep, so that its statuses are up to date and no task starts until the next pass.

        Call it before reading a job in order to change it. It raises an OSError if a lease goes on.
        """
        if (sweep := self._store.live.get(Key(job.id))) and sweep.tasks:
            for lease in self._store.sweep_tasks(job.id).rest.leases:
                if not job.is_task or job.task in lease:
                    self.attempts[Key(job.id, lease[0])].recall_lease()

    @property
    def maintenance(self) -> Maintenance | None:
        """The maintenance window, unless it is over."""
        return None if not self._maintenance or self._maintenance.is_over else self._maintenance

    def set_maintenance(self, maintenance: Maintenance | None) -> None:
        self._store.ledger.set_spool_state(MAINTENANCE, maintenance)
        self._maintenance = maintenance
        self.wake()

    def window(self, now: float) -> Window | None:
        """The maintenance window as the scheduler takes it. ``now`` is the present on the monotonic clock."""
        return maintenance.window(now) if (maintenance := self.maintenance) else None

    def set_card_pause(self, index: int, reason: str | None) -> None:
        """Gives a card to no more jobs, or with None gives it out again. The jobs that have it go on."""
        paused = {
            card: why for card, why in (self._resources.paused_cards | {index: reason}).items() if why is not None
        }
        self._store.ledger.set_spool_state(PAUSED_CARDS, list(paused.items()))
        self._resources.paused_cards = paused
        self.wake()

    def blocker(self) -> Wait | None:
        """What keeps every job from starting, if anything does."""
        if self.pause is not None:
            return Wait(ReasonCode.PAUSED, "the spool is paused" + (self.pause and f": {self.pause}"))
        return self._resources.lack_of_disk()

    def charge(self) -> None:
        """Brings the users' fair-share use up to now."""
        if (now := time.monotonic()) < self.shares.at + _CHARGE_STEP:
            return
        self.shares.advance(now, self._running(), self._resources.capacity(), self._resources.settings.shares_half_life)

    def save_use(self) -> None:
        """Saves the users' use, and the attempts' use of cards.

        An idle spool writes nothing, since the decay follows from the last saving.
        """
        if self.attempts or self._has_unsaved_use:
            self.charge()
            cards = {
                _name_of(attempt): attempt.gpu_use.totals()
                for attempt in self.attempts.values()
                if attempt.status.allocation.gpus
            }
            saved = {"use": self.shares.use, "cards": cards, "at": time.time(), "boot": boot_id()}
            self._store.ledger.set_spool_state("use", saved)
            self._has_unsaved_use = False

    def adopt_running(self) -> None:
        """Takes over the attempts that the last daemon left running, and removes every other record."""
        if self._saved_use["boot"] != boot_id():
            self.charge()  # before the attempts are adopted, since they did not run while the machine was down
        for status in list(self._store.live.values()):
            if status.state is State.RUNNING and not status.tasks:
                log.info("job %s (%s) was running when the last daemon ended; adopting it", status.key, status.name)
                attempt = self.attempts[status.key] = Attempt(
                    self._context, self._backends.of(status), status, self._follow_move
                )
                attempt.gpu_use = GpuUse(*self._saved_use.get("cards", {}).get(_name_of(attempt), ()))
                attempt.adopt()
                commit_missed_limit(self._store, attempt)
                self._track(attempt, committed=None)
        records = [attempt.record for attempt in self.attempts.values()]
        in_use = {path for record in records for path in (*record.former_paths, *record.paths)}
        for path in set(map(str, self._context.layout.records.iterdir())) - in_use:
            os.unlink(path)

    def update_queue(self, now: float) -> None:
        """Brings the lanes up to date with the changed jobs, and cancels those whose dependency did not complete."""
        backed_off, room = self.pending.take_backed_off(now) + self._gate.take_changed(), _UNBLOCKED_AT_ONCE
        while True:
            changed = self._store.take_changed()
            keys, backed_off = [*changed, *self.dependencies.follow_changes(changed), *backed_off], []
            while self.dependencies.unblocked and room:
                keys.append(heapq.heappop(self.dependencies.unblocked))
                room -= 1
            if not keys:
                return
            for key in sorted(keys):
                job = self._queued(key)
                obstacle = job and (
                    self.dependencies.obstacle(job) or self.pending.begins.obstacle(job) or self._gate.obstacle(job)
                )
                if obstacle and obstacle.event is Event.DEPENDENCY_FAILS:
                    with contextlib.suppress(OSError):  # the lease is about to run out in any case
                        self.recall_leases(key)
                    self._store.apply(key, obstacle)  # it comes by again, as a changed job
                else:
                    self._sort_into_queue(key, job, obstacle, now)

    def _queued(self, key: Key) -> Status | None:
        """The job if it is queued, or is a sweep with untouched tasks that are."""
        job = self._store.live.get(key)
        is_queued = job and (self._store.sweep_tasks(job.id).has_queued if job.tasks else job.state is State.QUEUED)
        return job if is_queued else None

    def _sort_into_queue(self, key: Key, job: Status | None, awaited: Change | None, now: float) -> None:
        """Puts a job into its lane, or takes it out if it is no longer queued or has an obstacle."""
        if not job:
            self.dependencies.forget(key)
            self.pending.begins.forget(key)
            self._gate.forget(key)
            self.pending.remove(key)
        elif awaited:
            self.pending.remove(key, is_still_queued=True)
            self._explain(job, awaited)
        elif self.pending.add(job, now) and job.reason_code in _OUTSIDE_LANES:
            self._explain(job, Change(Event.EXPLAIN))

    def _explain(self, job: Status, change: Change) -> None:
        """Gives a queued job its reason, unless it has it already."""
        if job.state is State.QUEUED and (job.reason_code, job.reason) != (change.code, change.reason):
            self._store.apply(job.key, change)

    def _try_pass(self) -> float:
        """Makes a scheduling pass, and returns when to make the next one if nothing happens before then."""
        try:
            due = self._pass()
            self.fault.clear()
        except OSError as error:
            self.fault.report(error)
            due = time.monotonic() + RETRY_AFTER
        self._was_woken = False
        self._ask_for_card_check()
        return due

    def _pass(self) -> float:
        now = time.monotonic()
        self.charge()
        self.update_queue(now)
        self.pending.note_loaded()
        self._plan_holds_until = math.inf
        self._group_limits = self._backends.group_limits(self.pending.firsts())
        if not self.pending.has_lanes():
            return self.pending.next_backoff_end
        blocker, maintenance = self.blocker(), self.maintenance
        due = maintenance.next_look(now) if maintenance else math.inf
        for job, wait in self.pending.set_waits(blocker or self._start_what_fits(now), maintenance, now):
            self._explain(job, Change(Event.EXPLAIN, *wait))
        is_short_of_disk = blocker and self.pause is None  # nothing announces that there is room again
        due = min(due, self._plan_holds_until, now + RETRY_AFTER if is_short_of_disk else math.inf)
        return min(self.pending.next_backoff_end, self.pending.next_explanation, due)

    def _start_what_fits(self, now: float) -> dict[Key, Wait]:
        """Starts the jobs that the scheduler chooses, and returns why the first job left in each lane waits."""
        waits: dict[Key, Wait] = {}
        passed_over: set[str] = set()
        while True:
            decisions = self._schedule(self.pending.lanes(passed_over), self._running(), now)
            waits |= decisions.waits
            self._plan_holds_until = decisions.valid_until
            due = {job.key: allocation for job, allocation in decisions.starts if job.key in self._claimed}
            self._claimed = due | decisions.claimed  # a start may be put off below
            # Someone may have taken a card since the last look. Its job keeps its place while the poller looks again.
            are_cards_known, hung = self._resources.cards.age <= FRESH_FOR, set()
            untouched: list[Key] = []
            for job, allocation in decisions.starts:
                if (are_cards_known or not allocation.gpus) and self._gate.is_open(job):
                    untouched += [job.key] * (job.key not in self._store.live)
                    self._start(job, allocation)
                    self._claimed.pop(job.key, None)
                elif self._gate.is_hung(job):
                    hung.add(job.user)
            for key in untouched:  # only now, since a lease takes the tasks that are next in line
                self._lease_to(self.attempts[key])
            for job, allocation, victims in (claim for claim in decisions.claims if claim.victims):
                if (are_cards_known or not allocation.gpus) and self._gate.is_open(job):
                    for victim in victims:
                        self.attempts[victim].preempt(job.key)
                elif self._gate.is_hung(job):
                    hung.add(job.user)
            self.update_queue(now)
            if not hung:
                return waits
            # Thousands more of their jobs may follow, so the other users get what these would have booked.
            passed_over |= hung
            asyncio.get_running_loop().call_later(turns.PAUSE, self.wake)

    def try_schedule(self, now: float) -> Callable[[Sequence[Running]], Decisions]:
        """Returns a function that tells what would start if the given jobs were the only running ones."""
        self.update_queue(now)
        self.wake()  # the pass that those changes called for
        return lambda running: self._schedule(self.pending.lanes(), running, now)

    def _schedule(self, lanes: Iterable[Iterable[Status]], running: Sequence[Running], now: float) -> Decisions:
        capacity = self._resources.capacity()
        outlook = outlook_of(self._resources.settings, capacity, self.predictor.run_time, self.pending.queued_at)
        return schedule(lanes, running, capacity, now, self._state_of, self.window(now), outlook, self._claimed)

    def situation(self) -> Situation:
        """The present, for a simulation to start from. The lanes are brought up to date for it."""
        self.charge()
        now = time.monotonic()
        if self._store.has_changed_jobs:
            self.update_queue(now)
            self.wake()  # the pass that those changes called for
        return Situation(
            *(self._resources.capacity(), now, self._running(), self._resources.settings, self.shares),
            users=cache(self._state_of),
            window=self.window(now),
            run_time=self.predictor.run_time,
            queued_at=self.pending.queued_at,
            claimed=self._claimed,
        )

    def _state_of(self, user: str) -> UserState:
        return UserState(
            use=self.shares.use.get(user, 0.0),
            served_at=self.shares.served_at.get(user, -math.inf),
            caps=self._resources.settings.limits_of(user),
            barred=self._context.users[user].barred,
            most_without_cpus=self._context.kind.most_jobs_without_cpus,
            group_limits=self._group_limits.get(user, {}),
        )

    def _running(self) -> list[Running]:
        return [attempt.running for attempt in self.attempts.values()]

    def _ask_for_card_check(self) -> None:
        needed_before = self.needs_cards
        self.needs_cards = self.pause is None and (
            any(job.request.gpu_mem for job in self._running())
            or any(job.booking.gpus for job in self.pending.firsts())
        )
        if self.needs_cards and (not needed_before or self._resources.cards.age > FRESH_FOR):
            self.wants_card_check.set()

    def _start(self, job: Status, allocation: Allocation) -> None:
        backend = self._backends.of(job)
        start = backend.start._replace(fields={"started": timestamp(), "allocation": allocation})
        started = job._replace(**start.fields)
        attempt = Attempt(self._context, backend, started, self._follow_move)
        attempt.create_record(started)  # first, so that a committed start always has a record
        self._track(attempt, committed=self._store.apply(job.key, start))
        if allocation.gpus:
            self.wants_card_check.set()  # the poller may be in the middle of a long rest

    def _lease_to(self, attempt: Attempt) -> None:
        slots = (self._store.live[Key(attempt.key.id)].tasks or {})[State.RUNNING]
        with contextlib.suppress(OSError):  # the task then runs by itself
            if tasks := leases.tasks_to_lease(self._context, attempt.status, slots):
                attempt.lease(tasks)

    def _follow_move(self, old: Key) -> None:
        attempt = self.attempts.pop(old)
        self.attempts[attempt.key] = attempt

    def _track(self, attempt: Attempt, committed: asyncio.Event | None) -> None:
        self.attempts[attempt.key] = attempt
        attempt.running = attempt.running._replace(run_time=self.predictor.run_time(attempt.running.job))
        self.has_attempts.set()
        self.has_started.set()
        self._tasks.create_task(self._supervise(attempt, committed))

    async def _supervise(self, attempt: Attempt, committed: asyncio.Event | None) -> None:
        ending = await attempt.run(committed)
        status = attempt.status
        self.charge()
        self._has_unsaved_use = True
        del self.attempts[status.key]
        self.shares.note_end(status, time.monotonic())
        learn_from(self.predictor, ended := transition(status, ending)[0])
        if status.task is not None:
            tasks = self._store.sweep_tasks(status.id)
            leases.note_end(tasks, ended, attempt.seconds, attempt.was_lease_sent, attempt.has_moved)
        if not self.attempts:
            self.has_attempts.clear()
        await self._store.apply(status.key, ending, *next_attempt(self._context, status, ended)).wait()
        attempt.record.remove()


def _name_of(attempt: Attempt) -> str:
    return f"{attempt.key}-{attempt.status.attempt}"
