"""``clean``: which finished jobs may go, and handing their folders to the client, which deletes them as the user."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Collection, Iterable

from spooler.daemon.books import Books
from spooler.daemon.outbox import Outbox
from spooler.model.errors import SpoolError
from spooler.model.layout import disk_name, id_in
from spooler.model.status import Status, seconds_of
from spooler.model.text import decode, read_start

log = logging.getLogger(__name__)

_MOST_SCRIPT = 256 << 10
_WORD = re.compile(r"""[^\s"'`=:;,()<>|&]+""")


class Cleaning:
    def __init__(self, books: Books, outbox: Outbox) -> None:
        self._books = books
        self._outbox = outbox

    def choose(
        self, jobs: Iterable[Status], states: Collection[str], older_than: float
    ) -> tuple[list[Status], list[Status]]:
        """The jobs that match and can go, and those that match but are needed."""
        newest = time.time() - older_than
        matching = [
            job
            for job in jobs
            if job.ended and job.id not in self._books.live and not self._books.ledger.is_cleaned(job.id)
            if (not states or job.state in states) and (not older_than or seconds_of(job.ended) <= newest)
        ]
        needed = self._needed(matching)
        return [job for job in matching if job.id not in needed], [job for job in matching if job.id in needed]

    def remove(self, shown: Collection[tuple[int, str]]) -> list[Status]:
        """Takes each id with the end that the user was shown, since a job may have been retried while they thought."""
        jobs = [job for job_id, ended in shown if (job := self._books.get(job_id)) and job.ended == ended]
        removed = []
        try:
            for job in self.choose(jobs, (), 0)[0]:
                self._outbox.discard(job)
                removed.append(job)
        finally:
            log.info("cleaning away %d finished jobs", len(removed))
            self._books.ledger.mark_cleaned(job.id for job in removed)
        return removed

    def _needed(self, jobs: list[Status]) -> set[int]:
        """Those that a live job follows, and those whose folder or link it names anywhere that we can see."""
        needed: set[int] = set()
        names: set[str] = set()
        for live in self._books.live.values() if jobs else ():
            needed.update(live.after, live.after_any)
            names |= self._named_by(live)
        needed.update(filter(None, map(id_in, names)))
        return needed | {job.id for job in jobs if disk_name(job.name) in names and self._outbox.is_linked(job)}

    def _named_by(self, job: Status) -> set[str]:
        """The entries of the outbox that a job's options, environment or script lead to."""
        plan, folder = self._books.ledger.plan(job.id), self._outbox.folder(job).path
        options = plan.options
        command = [options.command] if isinstance(options.command, str) else options.command or ()
        texts = [options.cwd, options.python, options.output, *command, *plan.script[1:]]
        texts += {**(plan.environment or {}), **options.env}.values()
        with contextlib.suppress(OSError, SpoolError):
            texts += [decode(read_start(folder / name, _MOST_SCRIPT)) for name in plan.script[:1]]
        cwd, outbox = os.path.join(folder, options.cwd or ""), f"{folder.parent}/"
        names = set()
        for text in filter(None, texts):
            for word in {text, *_WORD.findall(text)}:
                names.update(re.findall(r"(?:outbox|\.\.)/([^/]+)", word))  # whatever variable stands before it
                if (path := os.path.normpath(os.path.join(cwd, word))).startswith(outbox):
                    names.add(path.removeprefix(outbox).partition("/")[0])
        return names
