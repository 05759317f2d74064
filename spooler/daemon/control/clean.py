"""Carries out ``spoolctl clean``: finds which finished jobs may go and what that frees, and deletes their folders.

The folders are measured and deleted in threads, with their owners' rights.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence

from spooler.daemon.context import Context
from spooler.daemon.control import snapshot_files
from spooler.daemon.control.folders_in_use import FoldersInUse
from spooler.daemon.store import trash
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.turns import give_way, in_turns
from spooler.model import api
from spooler.model.errors import SpoolError, explain
from spooler.model.status import Status, seconds_of

log = logging.getLogger(__name__)

_JOBS_TO_A_COMMIT = 50


def has_ended_before(job: Status, time: float) -> bool:
    return bool(job.ended and seconds_of(job.ended) <= time)


class Cleaner:
    """Deletes the folders of finished jobs, and spares those that a live job still needs."""

    def __init__(self, context: Context) -> None:
        self._store = context.store
        self._users = context.users
        self._mounts = context.paths.mounts
        self.in_use = FoldersInUse(context)

    def _outbox(self, job: Status) -> Outbox:
        return self._users[job.user].outbox

    async def candidates(
        self, jobs: list[Status], matches: Callable[[Status], bool], are_named: bool
    ) -> api.Candidates:
        """A job whose results are not all in its project goes only if it is named."""
        if tasks := [job for job in jobs if job.task is not None]:
            raise SpoolError(f"{tasks[0].key} is a task; only its whole sweep can be cleaned")
        if live := [job for job in jobs if not job.state.is_final]:
            raise SpoolError(f"{live[0].name} {live[0].state.predicate}; only a job that has ended can be cleaned")
        jobs = [job async for job in in_turns(jobs) if matches(job) and self._can_go(job)]
        await self.in_use.look({job.user for job in jobs})
        chosen, spared = list[Status](), list[Status]()
        undelivered = []
        async for job in in_turns(jobs):
            if self.in_use.is_needed(job):
                spared.append(job)
                continue
            if folders := self.undelivered(job):
                undelivered.append((job.id, folders[0]))
            if are_named or not folders:
                chosen.append(job)
        return api.Candidates(jobs=chosen, sizes=await self.sizes(chosen), spared=spared, undelivered=undelivered)

    def undelivered(self, job: Status) -> list[str]:
        """The folders with files that a job wrote in its copy of the project, and that are not in the real one."""
        if not job.snapshot:
            return []
        with (outbox := self._outbox(job)).account.acting():
            return snapshot_files.undelivered(job, outbox.boxes)

    async def sizes(self, jobs: Sequence[Status]) -> list[int]:
        """The bytes that deleting each job's folder would free."""

        def measure(outbox: Outbox, job: Status) -> int:
            folder = outbox.folder(job).where
            with outbox.account.acting():
                return 0 if self._mounts.beneath(folder) else trash.size_of(folder)  # that mount may hang

        outboxes = [self._outbox(job) async for job in in_turns(jobs)]
        return await asyncio.to_thread(list, map(measure, outboxes, jobs))

    async def clean(self, jobs: list[Status]) -> api.Cleaned:
        users, removed, passed_over = {job.user for job in jobs}, list[Status](), list[str]()
        notifying = [job.id async for job in in_turns(jobs) if self._is_notifying(job)]
        for start in range(0, len(jobs), _JOBS_TO_A_COMMIT):
            await self.in_use.look(users)
            batch = jobs[start : start + _JOBS_TO_A_COMMIT]
            try:
                removed += self._discard(batch, passed_over)
            except OSError:  # on a full disk, emptying the trash makes room for the commit
                await self._empty_trash(users)
                removed += self._discard(batch, passed_over)
            await give_way()
        log.info("cleaning away %d finished jobs", len(removed))
        left = await self._empty_trash(users)
        for sweep in (job for job in removed if job.tasks):
            while self._store.ledger.delete_some_tasks(sweep.id):
                await give_way()
        in_use = self._store.ledger.environments_in_use()
        self._store.ledger.environments.remove_all_but(in_use)
        passed_over += [f"cannot delete all of {path}: {cause}" for path, cause in left.items()]
        stuck = {trash.id_in(path) for path in left}
        gone = [job for job in removed if job.id not in stuck]
        return api.Cleaned(jobs=gone, passed_over=passed_over, notifying=notifying)

    async def _empty_trash(self, users: set[str]) -> dict[str, str]:
        """Returns the folders that are left, each with the cause."""

        def empty(outbox: Outbox) -> dict[str, str]:
            with outbox.account.acting():
                left = trash.empty(outbox.boxes)
                snapshot_files.free_store(outbox.boxes)
                return left

        left: dict[str, str] = {}
        for user in users:
            left |= await asyncio.to_thread(empty, self._users[user].outbox)
        return left

    def _can_go(self, job: Status) -> bool:
        """Whether the job is still as it was read, and has not been cleaned."""
        is_unchanged = (now := self._store.get(job.key)) and now.ended and now.ended == job.ended
        return bool(is_unchanged) and not self._store.ledger.is_cleaned(job.id)

    def _is_notifying(self, job: Status) -> bool:
        """Whether a message or ``on_end`` still needs the job's folder and its spec."""
        return bool(job.notify_on or job.on_end) and self._store.ledger.owes_notifications(job.id)

    def _discard(self, jobs: list[Status], passed_over: list[str]) -> list[Status]:
        """Moves the jobs' folders to the trash, except for those that have become needed, and commits that."""
        removed = []
        for job in jobs:
            if self._can_go(job) and not self.in_use.is_needed(job) and not self._is_notifying(job):
                if point := self._mounts.beneath(self._outbox(job).folder(job).where):
                    passed_over.append(f"cannot delete the folder of job {job.id}: unmount {point} first")
                    continue
                try:
                    (outbox := self._outbox(job)).discard(job)
                    with outbox.account.acting():
                        snapshot_files.discard_copies(job, outbox.boxes)
                    removed.append(job)
                except OSError as error:
                    passed_over.append(f"cannot delete the folder of job {job.id}: {explain(error)}")
        self._store.ledger.mark_cleaned(job.id for job in removed)
        return removed
