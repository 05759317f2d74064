"""``clean``: which finished jobs may go, and handing their folders to the client, which deletes them as the user."""

import logging
import re
import time
from collections.abc import Collection, Iterable

from spooler.daemon.books import Books
from spooler.daemon.outbox import Outbox
from spooler.model.layout import disk_name
from spooler.model.status import Status, seconds_of

log = logging.getLogger(__name__)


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
        """Those that a live job follows, and those whose folder it names, as its directory or in its command."""
        needed: set[int] = set()
        texts = []
        for live in self._books.live.values() if jobs else ():
            needed.update(live.after, live.after_any)
            plan = self._books.ledger.plan(live.id)
            options = plan.options
            words = [options.command] if isinstance(options.command, str) else options.command or ()
            paths = (options.cwd, options.python, options.output, *words, *plan.script, *options.env.values())
            texts += [text for text in paths if text and "/" in text]
        text = "\0".join(set(texts))
        needed.update(int(job_id) for job_id in re.findall(r"@([0-9]{1,18})", text))
        linked = {name for name in {job.name for job in jobs} if _names_link(text, disk_name(name))}
        return needed | {job.id for job in jobs if job.name in linked and self._outbox.is_linked(job)}


def _names_link(text: str, name: str) -> bool:
    return name in text and bool(re.search(rf"(outbox|\.\.)/{re.escape(name)}(?![\w.@-])", text))
