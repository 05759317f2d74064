"""The live jobs, and the way each change of state takes: memory, then the ledger, then status.json.

Changes made in one turn of the loop share a commit. Nobody is told of a change, and nothing is done on the strength of
it, until it is in the ledger.
"""

import asyncio
import contextlib
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Container

from spooler.daemon.faults import RETRY_AFTER, OngoingFault, is_transient
from spooler.daemon.store.ledger import Ledger
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.store.sweep_tasks import SweepTasks
from spooler.daemon.wakeup import Wakeup
from spooler.model.errors import SpoolError, explain
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.target import Key

log = logging.getLogger(__name__)

_WAITING = (State.QUEUED, State.HELD)
_COMMIT_PATIENCE = 0.05
_COPY_AFTER = 0.1
_SYNC_COPIES_EVERY = 30.0  # by then the kernel has written most of them anyway


def _is_passing(status: Status) -> bool:
    """Such a status.json is written a moment later. By then a short job has ended, and a sweep has counted on."""
    return status.state is State.RUNNING or (status.state is State.QUEUED and bool(status.tasks and status.started))


class JobStore:
    def __init__(self, ledger: Ledger, outbox_of: Callable[[str], Outbox]) -> None:
        self.ledger = ledger
        self.live: dict[Key, Status] = {}
        """Holds what has been decided, which may be a moment ahead of the ledger. Untouched tasks are not here."""
        self.waiting: Counter[str] = Counter()
        """How many of each user's jobs are queued or held. A sweep counts as one."""
        self.listeners: list[Callable[[Status], None]] = []
        """Told of each change once it is in the ledger."""
        self.on_decision: Callable[[Key], None] = lambda _: None
        self.before_commit: Callable[[], None] = lambda: None
        """So that one job's end and the next one's start share a commit."""
        self.trouble = OngoingFault("record changes")
        self._outbox_of = outbox_of
        self._last_id = ledger.last_id()
        self._sweeps: dict[int, SweepTasks] = {}
        self._uncommitted: dict[Key, Status] = {}
        self._committed = asyncio.Event()
        self._wake = Wakeup()
        self._unwritten: dict[Key, tuple[Status, bool]] = {}
        self._revived: set[Key] = set()
        """Retried since the last commit. Their status.json must not go on saying that they have ended."""
        self._passing: dict[Key, Status] = {}
        self._copying: asyncio.TimerHandle | None = None
        self._unsynced: dict[Key, Status] = {}

    def recover(self, except_for: Container[int]) -> None:
        """Load the live jobs, and write again each status.json that a crash may have left behind the ledger."""
        for status in itertools.chain(self.ledger.live(), self.ledger.live_tasks()):
            if status.id not in except_for:
                self._decide(status)
        for status in self.ledger.uncopied():
            if status.id not in except_for:
                self._copy(status, link=status.task is None)

    def enter(self, status: Status) -> None:
        """Take on a job that is in the ledger and has its folder."""
        self._decide(status)
        self._copy(status, link=True)
        self._announce(status)

    def get(self, key: Key) -> Status | None:
        found = self.live.get(key) or self._uncommitted.get(key)
        if not found and (sweep_tasks := self._sweeps.get(key.id)) and sweep_tasks.is_untouched(key.task):
            return sweep_tasks.untouched(self._sweep(key.id), key.task)
        return found or self.ledger.get(key)

    def _sweep(self, job_id: int) -> Status:
        sweep = self.get(Key(job_id))
        assert sweep
        return sweep

    def sweep_tasks(self, job_id: int) -> SweepTasks:
        """Of a sweep that is live, or about to be."""
        if job_id not in self._sweeps:
            sweep_tasks = self.ledger.sweep_tasks(job_id)
            assert sweep_tasks
            self._sweeps[job_id] = sweep_tasks
        return self._sweeps[job_id]

    def change(self, status: Status) -> asyncio.Event:
        """The event is set once the change is in the ledger. A task's change brings its sweep's along."""
        if status.task is not None:
            sweep = self.sweep_tasks(status.id).count(self._sweep(status.id), self.get(status.key), status)
            self._enlist(status)
            status = sweep
        self._enlist(status)
        self._wake.set()
        return self._committed

    def change_untouched(self, job_id: int, state: State, code: str, reason: str, is_kill: bool = False) -> None:
        """All the tasks of a sweep to which nothing has happened yet, in one step."""
        self.change(self.sweep_tasks(job_id).move_rest(self._sweep(job_id), state, code, reason, is_kill))

    def has_ended_untouched(self, changed: Status) -> bool:
        """Untouched tasks are cancelled without a word of their own, so their sweep's changes must stand for it."""
        return bool(changed.tasks) and (
            changed.state.is_final or self.sweep_tasks(changed.id).rest.state == State.CANCELLED
        )

    def _enlist(self, status: Status) -> None:
        if status.state is State.QUEUED and status.key not in self.live:
            self._revived.add(status.key)
        self._uncommitted.pop(status.key, None)  # so that a sweep's status.json is written after its tasks'
        self._uncommitted[status.key] = status
        self._decide(status)

    def _decide(self, status: Status) -> None:
        before = self.live.pop(key := status.key, None)
        if not status.state.is_final:
            self.live[key] = status
        if status.task is None:
            self.waiting[status.user] += (status.state in _WAITING) - bool(before and before.state in _WAITING)
        else:
            live = self.sweep_tasks(status.id).live
            if status.state.is_final:
                live.discard(status.task)
            else:
                live.add(status.task)
        self.on_decision(key)

    def live_tasks(self, job_id: int) -> list[Status]:
        """Those that are not untouched."""
        return [self.live[Key(job_id, task)] for task in sorted(self.sweep_tasks(job_id).live)]

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def skip_ids_up_to(self, job_id: int) -> None:
        self._last_id = max(self._last_id, job_id)

    async def all_committed(self) -> None:
        """A full disk must not hold a request, since its user's other requests wait behind it."""
        committed = self._committed
        while self._uncommitted and not committed.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_COMMIT_PATIENCE):
                    await committed.wait()
            if self.trouble.cause and not committed.is_set():
                raise SpoolError(f"what has been changed holds, but is not on the disk yet: {self.trouble.cause}")

    def commit(self) -> None:
        if not self._uncommitted:
            return
        try:
            self.ledger.update(self._uncommitted.values(), self._sweeps)
        except OSError as error:
            self.trouble.report(error)
            return
        self.trouble.clear()
        changes, self._uncommitted, revived, self._revived = self._uncommitted, {}, self._revived, set()
        self._committed.set()
        self._committed = asyncio.Event()
        for status in changes.values():
            if status.tasks and status.state.is_final:
                self._sweeps.pop(status.id, None)
            if _is_passing(status) and status.key not in revived:
                self._passing[status.key] = status
                self._copying = self._copying or asyncio.get_running_loop().call_later(_COPY_AFTER, self.copy_passing)
            else:
                self._copy(status, link=False)
        for status in changes.values():
            self._announce(status)

    def copy_passing(self) -> None:
        self._copying = None
        for status in sorted(self._passing.values(), key=lambda status: status.task is None):
            self._copy(status, link=False)

    async def keep_committing(self) -> None:
        while True:
            await self._wake.wait(RETRY_AFTER if self._uncommitted or self._unwritten else math.inf)
            self.before_commit()
            self._wake.clear()
            self.commit()
            stuck = set()  # one user's full quota must not keep another's files back
            for status, link in list(self._unwritten.values()):
                if status.user not in stuck and not self._copy(self._passing.get(status.key, status), link):
                    stuck.add(status.user)

    async def keep_syncing_copies(self) -> None:
        """Until this has passed over a job, recovery writes its status.json again."""
        while True:
            await asyncio.sleep(_SYNC_COPIES_EVERY)
            if batch := list(self._unsynced.values()):
                with contextlib.suppress(OSError):  # they stay marked, for the next round
                    await asyncio.to_thread(self._sync, [(self._outbox_of(status.user), status) for status in batch])
                    done = [s.key for s in batch if self._unsynced.get(s.key) is s]
                    done = [key for key in done if key not in self._unwritten and key not in self._passing]
                    self.ledger.mark_copied(done)
                    for key in done:
                        del self._unsynced[key]

    @staticmethod
    def _sync(batch: list[tuple[Outbox, Status]]) -> None:
        for outbox, status in batch:
            try:
                outbox.sync_status(status)
            except OSError as error:
                if is_transient(error):
                    raise

    def _copy(self, status: Status, link: bool) -> bool:
        self._passing.pop(status.key, None)
        _, link_is_owed = self._unwritten.get(status.key, (None, False))
        try:
            self._outbox_of(status.user).write_status(status)
            if link or link_is_owed:
                self._outbox_of(status.user).link(status)
        except OSError as error:
            if status.key not in self._unwritten:
                log.warning("job %s: cannot write its status.json: %s", status.key, explain(error))
                self._wake.set()
            if is_transient(error):
                self._unwritten[status.key] = status, link or link_is_owed
                return False
        self._unwritten.pop(status.key, None)
        self._unsynced[status.key] = status
        return True

    def _announce(self, status: Status) -> None:
        for listener in list(self.listeners):
            listener(status)
