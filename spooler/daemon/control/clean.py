"""Carries out ``spoolctl clean``: finds which finished jobs may go and what that frees, and deletes their folders.

The folders are measured and deleted with their owners' rights.
"""

import asyncio
import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Collection, Iterable

from spooler.daemon.context import Context
from spooler.daemon.control import trash
from spooler.daemon.store.outbox import Outbox
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.layout import disk_name
from spooler.model.status import Status, seconds_of
from spooler.model.text import decode, read_start

log = logging.getLogger(__name__)

_MOST_SCRIPT = 256 << 10
_WORD = re.compile(r"""[^\s"'`=:;,()<>|&]+""")


def is_match(states: Collection[str], older_than: float, job: Status) -> bool:
    is_old = not older_than or bool(job.ended and seconds_of(job.ended) <= time.time() - older_than)
    return is_old and (not states or job.state in states)


class Cleaner:
    """Deletes the folders of finished jobs, and spares those that a live job still needs."""

    def __init__(self, context: Context) -> None:
        self._store = context.store
        self._users = context.users

    def _outbox(self, job: Status) -> Outbox:
        return self._users[job.user].outbox

    async def candidates(self, jobs: list[Status], matches: Callable[[Status], bool]) -> api.Candidates:
        if tasks := [job for job in jobs if job.task is not None]:
            raise SpoolError(f"{tasks[0].key} is a task; only its whole sweep can be cleaned")
        if live := [job for job in jobs if not job.state.is_final]:
            raise SpoolError(f"{live[0].name} {live[0].state.predicate}; only a job that has ended can be cleaned")
        jobs, spared = self._choose(filter(matches, jobs))
        return api.Candidates(jobs=jobs, sizes=await self._sizes(jobs), spared=spared)

    async def clean(self, jobs: list[Status]) -> list[Status]:
        """Deletes these jobs' folders, and returns the jobs whose folders were deleted."""
        try:
            jobs = self._discard(jobs)
        except OSError:  # on a full disk, emptying the trash makes room for the commit
            await self._empty_trash(job.user for job in jobs)
            jobs = self._discard([job for job in jobs if self._store.get(job.key) == job])
        await self._empty_trash(job.user for job in jobs)
        return jobs

    async def _sizes(self, jobs: list[Status]) -> list[int]:
        def measure(outbox: Outbox, job: Status) -> int:
            with outbox.account.acting():
                return trash.size_of(outbox.folder(job).path)

        return await asyncio.to_thread(list, map(measure, [self._outbox(job) for job in jobs], jobs))

    async def _empty_trash(self, users: Iterable[str]) -> None:
        def empty(outbox: Outbox) -> None:
            with outbox.account.acting():
                trash.empty(outbox.boxes)

        for user in set(users):
            await asyncio.to_thread(empty, self._users[user].outbox)

    def _choose(self, jobs: Iterable[Status]) -> tuple[list[Status], list[Status]]:
        """Returns the jobs that can be cleaned, and those that are spared because a live job needs them."""
        ended = (job for job in jobs if job.ended and job.key not in self._store.live)
        matching = [job for job in ended if not self._store.ledger.is_cleaned(job.id)]
        needed = self._needed(matching)
        return [job for job in matching if job.id not in needed], [job for job in matching if job.id in needed]

    def _discard(self, jobs: list[Status]) -> list[Status]:
        """Moves the jobs' folders to the trash, except for those that have become needed."""
        removed = []
        try:
            for job in self._choose(jobs)[0]:
                self._outbox(job).discard(job)
                removed.append(job)
        finally:
            log.info("cleaning away %d finished jobs", len(removed))
            self._store.ledger.mark_cleaned(job.id for job in removed)
        return removed

    def _needed(self, jobs: list[Status]) -> set[int]:
        """The ids of the jobs that a live job depends on, or whose folder or link it names anywhere that we can see."""
        needed: set[int] = set()
        names: dict[str, set[str]] = {job.user: set() for job in jobs}
        for live in self._store.live.values():
            if live.user in names and live.task is None:
                needed.update(other.id for other in live.dependencies)
                names[live.user] |= self._named_by(live)
        for job in jobs:
            outbox, named = self._outbox(job), names[job.user]
            if outbox.folder(job).path.name in named or (disk_name(job.name) in named and outbox.is_linked(job)):
                needed.add(job.id)
        return needed

    def _named_by(self, job: Status) -> set[str]:
        """The entries of the outbox that a job's options, environment or script lead to."""
        spec, folder = self._store.ledger.spec(job.id), self._outbox(job).folder(job).path
        options = spec.options
        command = [options.command] if isinstance(options.command, str) else options.command or ()
        texts = [options.cwd, options.python, options.output, *command, *spec.script[1:]]
        texts += [value for values in options.param.values() for value in values]
        texts += {**(spec.environment.inherited if spec.environment else {}), **options.env}.values()
        with contextlib.suppress(OSError, SpoolError), self._outbox(job).account.acting():
            texts += [decode(read_start(folder / name, _MOST_SCRIPT)) for name in spec.script[:1]]
        cwd, outbox = os.path.join(folder, options.cwd or ""), f"{folder.parent}/"
        names = set()
        for text in filter(None, texts):
            for word in {text, *_WORD.findall(text)}:
                names.update(re.findall(r"(?:outbox|\.\.)/([^/]+)", word))  # even after a variable
                if (path := os.path.normpath(os.path.join(cwd, word))).startswith(outbox):
                    names.add(path.removeprefix(outbox).partition("/")[0])
        return names
