"""The live jobs, and the one way to change them: ``JobStore.apply``.

A change goes to memory, then to the ledger, and then to status.json. Changes made in one turn of the loop share a
commit. Nobody is told of a change, and nothing is done on the strength of it, until it is in the ledger.
"""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from spooler.daemon.faults import OngoingFault
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.ledger import Ledger
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.store.owed import NewNotification, owed_for, without_failure_notes
from spooler.daemon.store.status_writer import StatusWriter
from spooler.daemon.store.sweep_history import SweepAction, sweep_entries
from spooler.daemon.store.sweep_tasks import LeasedRun, SweepTasks
from spooler.daemon.turns import give_way
from spooler.daemon.wakeup import Broadcast, Wakeup
from spooler.model.errors import SpoolError
from spooler.model.events import Change, Event, transition
from spooler.model.history import HistoryEntry
from spooler.model.notify import Occasion
from spooler.model.states import FAILURES, WAITING, ReasonCode, State
from spooler.model.status import Status, Usage, timestamp
from spooler.model.target import Key
from spooler.model.update import with_sweeps_updates

log = logging.getLogger(__name__)

_COMMIT_PATIENCE = 0.05
_PAGE = 1000
_MOST_NOTES = 60
_REMARKS = Event.EXPLAIN, Event.NOTIFICATION_FAILS
"""The events that mean nothing to the scheduler, and change a sweep without its tasks."""


class JobStore:
    """Holds the live jobs in memory, in front of the ledger. The dispatcher's loop calls ``commit``."""

    def __init__(self, ledger: Ledger, outbox_of: Callable[[str], Outbox]) -> None:
        self.ledger = ledger
        self._outbox_of = outbox_of
        self.status_files = StatusWriter(ledger, outbox_of)
        self.live: dict[Key, Status] = {}
        """The jobs that have not ended, which may be a moment ahead of the ledger. Untouched tasks are not here."""
        self.waiting: Counter[str] = Counter()
        """How many of each user's jobs are queued or held. A sweep counts as one."""
        self.newly_live: defaultdict[str, set[int]] = defaultdict(set)
        """The ids of each user's live jobs, from when they became live until ``clean`` has read their specs."""
        self.changed = Wakeup()
        """An event that is set when there is something to commit, or something for ``take_changed``."""
        self.commits = Broadcast[Status]()
        """Publishes each new status, once it is in the ledger."""
        self.has_owed = Wakeup()
        """An event that is set when a commit may have added to the ledger's notifications."""
        self.fault = OngoingFault("record changes")
        self.unrecorded_attempts: list[Sequence[Status]] = []
        """The attempts that have ended since the last commit: each by itself, or those of a lease in their order."""
        self._last_id = ledger.last_id()
        self._sweeps: dict[int, SweepTasks] = {}
        self._changed_keys: dict[Key, None] = {}
        """An ordered set. A restart loads a long queue in order, and sorting it again then costs next to nothing."""
        self._uncommitted: dict[Key, Status] = {}
        self._uncommitted_history: list[tuple[Key, HistoryEntry]] = []
        self._sweep_actions: list[SweepAction] = []
        self._uncommitted_owed: list[NewNotification] = []
        self._ended_earlier: set[Key] = set()
        """The uncommitted jobs whose end is in the ledger already, and which have only got a note."""
        self._committed = asyncio.Event()
        self._requeued: set[Key] = set()
        """The ended jobs that were queued again since the last commit."""
        self._written: dict[Key, Status] = {}
        """The uncommitted statuses that are in their status.json already."""

    def load(self, except_for: Container[int]) -> None:
        """Loads the live jobs, and writes again each status.json that a crash may have left behind the ledger."""
        for status in itertools.chain(self.ledger.live(), self.ledger.live_tasks()):
            if status.id not in except_for:
                self._remember(status)
        for status in self.ledger.unsynced():
            if status.id not in except_for:
                self.status_files.write(status, link=status.task is None)

    def get(self, key: Key) -> Status | None:
        """Any job or task, as it is after the changes that have been applied."""
        found = self.live.get(key) or self._uncommitted.get(key)
        if not found and (tasks := self._sweeps.get(key.id)) and tasks.is_untouched(key.task):
            return tasks.untouched(self._known(Key(key.id)), key.task)
        return found or self.ledger.get(key)

    def unrecorded_endings(self) -> Iterator[Status]:
        """The jobs and tasks that have ended since the last commit. The ledger still has them as live."""
        return (status for status in self._uncommitted.values() if status.state.is_final)

    def with_unrecorded_ending(self, recorded: Status) -> Status:
        """A status from the ledger, with a reason that tells of an ending which cannot be committed.

        The state stays, since clients act on it and a crash could still change how the job ends.
        """
        latest = self._uncommitted.get(recorded.key) if self.fault.cause else None
        if not latest or not latest.state.is_final or recorded.state.is_final:
            return recorded
        reason = f"it {latest.state.predicate}, and the spool's disk cannot record that yet"
        return recorded._replace(reason_code=ReasonCode.DISK, reason=reason)

    def _known(self, key: Key) -> Status:
        status = self.get(key)
        assert status
        return status

    def _added_task(self, key: Key) -> Status:
        """Adds a task that the scheduler has chosen from beyond a growing sweep's end, with those before it."""
        tasks = self.sweep_tasks(key.id)
        assert tasks.rest.length is not None and key.task >= tasks.rest.length
        self._stage(tasks.grown_to(self._known(Key(key.id)), key.task + 1), is_for_scheduler=True)
        return self._known(key)

    def sweep_tasks(self, job_id: int) -> SweepTasks:
        """The tasks of a sweep that is live, or about to be."""
        if job_id not in self._sweeps:
            tasks = self.ledger.sweep_tasks(job_id)
            assert tasks
            self._sweeps[job_id] = tasks
        return self._sweeps[job_id]

    def live_tasks(self, job_id: int) -> list[Status]:
        """A sweep's tasks that have a status of their own and have not ended."""
        return [self.live[Key(job_id, task)] for task in sorted(self.sweep_tasks(job_id).live)]

    def has_ended_untouched(self, changed: Status) -> bool:
        """Whether this is a sweep whose untouched tasks have ended. No status is published for each of those."""
        if not changed.tasks:
            return False
        return changed.state.is_final or self.sweep_tasks(changed.id).rest.state == State.CANCELLED

    async def finished(self, matters: Callable[[Status], object]) -> list[Status]:
        """The ended jobs that are not cleaned, and for which ``matters`` is true."""
        found, after = list[Status](), 0
        while page := self.ledger.page(after, _PAGE, live=False, finished=True):
            found += [job for job in page if job.key not in self.live and matters(job)]
            after = page[-1].id
            await give_way()
        return found

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def skip_ids_up_to(self, job_id: int) -> None:
        self._last_id = max(self._last_id, job_id)

    def add(self, drops: Iterable[tuple[Status, Change, JobSpec]]) -> list[Status]:
        """Commits new jobs at once, each with the change that takes it out of the inbox.

        They are not live until ``enter``, which the intake calls when their folders are in place.
        """
        added: list[Status] = []

        def rows() -> Iterator[tuple[Status, HistoryEntry, JobSpec, Iterable[NewNotification]]]:
            for drop, change, spec in drops:
                status, entry = transition(drop, change)
                assert entry
                if status.tasks:
                    status = status._replace(tasks={status.state.value: sum(status.tasks.values())})
                added.append(status)
                yield status, entry, spec, owed_for(drop, status)

        self.ledger.add(rows())
        return added

    def enter(self, status: Status) -> None:
        """Starts to track a new job that is in the ledger and has its folder, and publishes its status."""
        self._remember(status)
        self.status_files.write(status, link=True)
        self.commits.publish(status)
        self.changed.set()
        if status.state.is_final:
            self.has_owed.set()

    def apply(self, key: Key, *changes: Change) -> asyncio.Event:
        """Changes a job, and adds to its history. The returned event is set once both are in the ledger.

        Several changes count as one step, so nobody sees the states between them. A change to a task updates its sweep
        too. A change to a sweep moves only its untouched tasks.
        """
        before = status = self.get(key) or self._added_task(key)
        used = Usage()
        for change in changes:
            if status.tasks and change.event not in _REMARKS:
                status = self._apply_to_sweep(status, change)
                continue
            earlier, (status, entry) = status, transition(status, change)
            if key.is_task and earlier.state.is_final and not status.state.is_final:
                status = with_sweeps_updates(status, earlier, self._known(Key(key.id)))
            if entry:
                self._uncommitted_history.append((key, entry))
                if entry.is_attempt:
                    used = status.usage
                    self.unrecorded_attempts.append((status,))
                if entry.is_attempt and key.is_task and self._known(Key(key.id)).growing:
                    self._note_attempt_of_growing(status)
        is_for_scheduler = any(change.event not in _REMARKS for change in changes)
        self._stage(status, is_for_scheduler)
        if key.is_task:
            sweep = self.sweep_tasks(key.id).count(self._known(Key(key.id)), before, status, used)
            self._stage(sweep, is_for_scheduler)
            if (needless := self.sweep_tasks(key.id).to_skip(status)) is not None:
                self.apply(Key(key.id, needless), Change(Event.SKIP))
        self.changed.set()
        return self._committed

    def _note_attempt_of_growing(self, ended: Status) -> None:
        if ended.state is State.COMPLETED:
            self.sweep_tasks(ended.id).note_attempt(has_made_a_call=True)
        elif ended.state in FAILURES:
            self.sweep_tasks(ended.id).note_attempt(self._outbox_of(ended.user).has_made_a_call(ended))

    def set_lease(self, first: Key, leased: Sequence[int]) -> asyncio.Event:
        """Notes which untouched tasks may follow a running one. With none, its lease is over."""
        self.sweep_tasks(first.id).set_lease(first.task, leased)
        self._stage(self.live[Key(first.id)], is_for_scheduler=True)
        self.changed.set()
        return self._committed

    def apply_runs(self, job_id: int, runs: Sequence[LeasedRun]) -> None:
        """Does what ``apply`` would for each of a lease's tasks, but works out their sweep only once."""
        sweep, sweep_tasks, tasks = self.live[Key(job_id)], self.sweep_tasks(job_id), []
        for run, task in zip(runs, sweep_tasks.as_leased(sweep, [run.task for run in runs]), strict=True):
            key = Key(job_id, run.task)
            for change in (run.start, run.end) if run.end else (run.start,):
                task, entry = transition(task, change)
                assert entry
                self._uncommitted_history.append((key, entry))
            self._stage(task, is_for_scheduler=True)
            if run.is_written:
                self._written[key] = task
            tasks.append(task)
        if ended := [task for task in tasks if task.state.is_final]:
            self.unrecorded_attempts.append(ended)
        self._stage(sweep_tasks.count_leased(sweep, tasks), is_for_scheduler=True)
        self.changed.set()

    def owe(self, occasion: Occasion, job: Status, mark: str | None) -> None:
        """Adds a message about a running job or task to the next commit, if its owner wants one on this occasion."""
        if occasion in (job.notify_on or ()):
            self._uncommitted_owed.append(NewNotification(occasion, job, mark))
            self.changed.set()

    def note_failed_notification(self, job_id: int, problem: str) -> asyncio.Event:
        """Adds a problem to a job's notes and its history, in whatever state it is, and changes nothing else."""
        job = self._known(key := Key(job_id))
        if job.state.is_final and key not in self._uncommitted:
            self._ended_earlier.add(key)
        notes = job.notes if problem in job.notes or len(job.notes) >= _MOST_NOTES else (*job.notes, problem)
        return self.apply(key, Change(Event.NOTIFICATION_FAILS, reason=problem, fields={"notes": notes}))

    def _apply_to_sweep(self, sweep: Status, change: Change) -> Status:
        tasks = self.sweep_tasks(sweep.id)
        state_before = tasks.rest.state
        changed = tasks.apply(sweep, change)
        is_news = tasks.rest.state != state_before or change.event is Event.UPDATE
        rest = tasks.rest if tasks.left and is_news else None
        self._sweep_actions.append(SweepAction(change, timestamp(), sweep, rest))
        return changed

    def _stage(self, status: Status, is_for_scheduler: bool) -> None:
        if status.notify_on or status.on_end:
            if before := self.live.get(status.key):
                self._uncommitted_owed += owed_for(before, status)
            elif not status.state.is_final:
                status = without_failure_notes(status)
        if status.state is State.QUEUED and status.key not in self.live:
            self._requeued.add(status.key)
        self._uncommitted.pop(status.key, None)  # so that a sweep's status.json is written after its tasks'
        self._uncommitted[status.key] = status
        self._remember(status, is_for_scheduler)

    def _remember(self, status: Status, is_for_scheduler: bool = True) -> None:
        before = self.live.pop(key := status.key, None)
        if not status.state.is_final:
            self.live[key] = status
        if status.task is None:
            self.waiting[status.user] += (status.state in WAITING) - bool(before and before.state in WAITING)
            if status.state.is_final:
                self.newly_live[status.user].discard(status.id)
            elif not before:
                self.newly_live[status.user].add(status.id)
        elif status.state.is_final:
            self.sweep_tasks(status.id).live.discard(status.task)
        else:
            self.sweep_tasks(status.id).live.add(status.task)
        if is_for_scheduler:
            self._changed_keys[key] = None

    @property
    def has_changed_jobs(self) -> bool:
        return bool(self._changed_keys)

    def take_changed(self) -> list[Key]:
        """Returns the jobs that were added, or changed in more than their reason, since the last call."""
        keys, self._changed_keys = self._changed_keys, {}
        return list(keys)

    def commit(self) -> bool:
        """Writes the applied changes to the ledger, and then publishes them. False if that must be tried again."""
        if not self._uncommitted and not self._uncommitted_owed:
            return True
        ended_earlier = self._ended_earlier
        of_sweeps = sweep_entries(self._sweep_actions, self._uncommitted, ended_earlier)
        history = itertools.chain(self._uncommitted_history, of_sweeps)
        try:
            self.ledger.update(
                self._uncommitted.values(), history, self._sweeps, self._uncommitted_owed, self.unrecorded_attempts
            )
        except OSError as error:
            self.fault.report(error)
            return False
        self.fault.clear()
        statuses, requeued, written = self._uncommitted.values(), self._requeued, self._written
        self._uncommitted, self._uncommitted_history, self._sweep_actions, self._requeued = {}, [], [], set()
        if self._uncommitted_owed:
            self.has_owed.set()
        self._uncommitted_owed, self._ended_earlier, self._written, self.unrecorded_attempts = [], set(), {}, []
        self._committed.set()
        self._committed = asyncio.Event()
        for status in statuses:
            if written and written.get(status.key) is status:
                self.status_files.note_written(status)
                continue
            if status.tasks and status.state.is_final:
                self._sweeps.pop(status.id, None)
                if status.key not in ended_earlier:
                    log_end(status)
            # a requeued job's file still says that it has ended
            if _will_change_soon(status) and status.key not in requeued:
                self.status_files.write_soon(status)
            else:
                self.status_files.write(status)
        for status in statuses:
            self.commits.publish(status)
        return True

    async def all_committed(self) -> None:
        """Waits until the changes so far are committed.

        On a full disk it raises a SpoolError instead, since the user's other requests wait behind this one.
        """
        committed = self._committed
        while self._uncommitted and not committed.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_COMMIT_PATIENCE):
                    await committed.wait()
            if self.fault.cause and not committed.is_set():
                raise SpoolError(f"what has been changed holds, but is not on the disk yet: {self.fault.cause}")


def _will_change_soon(status: Status) -> bool:
    """True of a running job, which may be a short one, and of a sweep between two of its tasks."""
    return status.state is State.RUNNING or (status.state is State.QUEUED and bool(status.tasks and status.started))


def log_end(job: Status) -> None:
    level = logging.WARNING if job.state is State.LOST else logging.INFO
    interruptions: dict[str, str] = {ReasonCode.PREEMPTED: "has given way", ReasonCode.REQUEUED: "was requeued"}
    what = interruptions.get(job.reason_code, job.state.predicate)
    log.log(level, "job %s (%s) %s: %s", job.key, job.name, what, job.reason)
