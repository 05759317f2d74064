"""Retries jobs, and says when the code that they will run is older than the user's files."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from spooler.client.connection import NoAnswerYet
from spooler.client.drops.saved_code import SavedProject, SavedScript, SavedSources
from spooler.client.spool_client import SpoolClient
from spooler.model import api, durable
from spooler.model.errors import SpoolError
from spooler.model.layout import JobFolder
from spooler.model.states import FAILURES, ReasonCode, State
from spooler.model.status import Status

_MOST_NAMED = 3

SavedCode = SavedSources | SavedScript | SavedProject


class _Swap(NamedTuple):
    """A job's file of saved code that has been replaced, and where the earlier one is kept."""

    file: Path
    earlier: Path


class Retrier:
    """One ``spoolctl retry``. It touches only the caller's own folders, with the caller's rights."""

    def __init__(self, client: SpoolClient) -> None:
        self._client = client
        self._read: dict[int, SavedSources] = {}
        """By inode, since the jobs of one submitter mostly share their file."""

    def retry(self, request: api.Retry, current_sources: bool) -> api.Retried:
        """With ``current_sources``, each job's saved code is replaced first, and put back if it is not retried."""
        swapped: dict[int, _Swap] = {}
        try:
            for job in self._likely_jobs(request) if current_sources else ():
                if swap := self._swap(job):
                    swapped[job.id] = swap
            reply = self._client.send(request)
        except NoAnswerYet:  # the daemon may yet carry it out
            raise
        except BaseException:
            _put_back(swapped.values())
            raise
        retried = {job.id: job for job in reply.jobs}
        _put_back(swap for job, swap in swapped.items() if job not in retried)
        self._warn_of_old_code(retried.values())
        return reply

    def _likely_jobs(self, request: api.Retry) -> list[Status]:
        """The jobs and sweeps that the request can queue again, with the dependents that were cancelled for them."""
        named = self._client.find(request.jobs) if request.jobs else []
        if others := [job for job in named if self._client.is_anothers(job)]:
            raise SpoolError(f"job {others[0].id} belongs to {others[0].user}, and only they can change its sources")
        ids = {job.id for job in named if job.state.is_final or (request.failed and _has_failed(job))}
        found = []
        for job in self._client.listing(everything=True):  # in order of id, so dependencies come first
            was_given_up = (job.state, job.reason_code) == (State.CANCELLED, ReasonCode.DEPENDENCY)
            is_along = was_given_up and any(other.id in ids for other in job.dependencies)
            if job.id in ids or is_along or (not named and job.state.is_final and _has_failed(job)):
                ids.add(job.id)
                found.append(job)
        return found

    def _saved_code(self, job: Status) -> SavedCode | None:
        """None if the job saved no code that the caller can read. If the file is damaged, the job will say so."""
        if (job.snapshot or job.kind in ("function", "script")) and not self._client.is_anothers(job):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, SpoolError):
                folder = self._folder(job)
                if job.snapshot:
                    return SavedProject(folder)
                if job.kind == "script":
                    return SavedScript(folder)
                if (inode := folder.sources.stat().st_ino) not in self._read:
                    self._read[inode] = SavedSources(folder.sources)
                return self._read[inode]
        return None

    def _folder(self, job: Status) -> JobFolder:
        return self._client.folder(job._replace(task=None))

    def _swap(self, job: Status) -> _Swap | None:
        """Replaces the job's saved code, if any of it has changed."""
        if not (saved := self._saved_code(job)):
            return None
        if saved.frozen and not saved.replaceable:
            raise SpoolError(f"nothing was retried: {_frozen(f'job {job.id}', saved)}")
        if not saved.replaceable:
            return None
        current, folder = saved.current, self._folder(job)
        file, earlier = folder.path / saved.name, folder.attempt(job.attempt).path / saved.name
        earlier.parent.mkdir(parents=True, exist_ok=True)
        earlier.unlink(missing_ok=True)
        os.link(file, earlier)
        durable.replace(file, current, mode=file.stat().st_mode & 0o777)
        durable.sync(file.parent)
        return _Swap(file, earlier)

    def _warn_of_old_code(self, jobs: Iterable[Status]) -> None:
        by_changes: dict[object, tuple[SavedCode, list[str]]] = {}
        for job in jobs:
            if saved := self._saved_code(job):
                changes = job.kind, tuple(saved.replaceable), tuple(saved.frozen)
                by_changes.setdefault(changes, (saved, []))[1].append(str(job.id))
        for saved, ids in by_changes.values():
            subject = f"job {ids[0]}" if len(ids) == 1 else f"jobs {_listed(ids)}"
            if saved.replaceable:
                self._client.warn(
                    f"{_listed(saved.replaceable)} changed after the submit, and {subject} will run the old code; "
                    "retry --current-sources takes the new"
                )
            if saved.frozen:
                self._client.warn(_frozen(subject, saved))


def _put_back(swaps: Iterable[_Swap]) -> None:
    for swap in swaps:
        durable.rename(swap.earlier, swap.file)


def _has_failed(job: Status) -> bool:
    return bool(FAILURES.intersection(job.tasks or [job.state]))


def _frozen(subject: str, saved: SavedCode) -> str:
    return f"{_listed(saved.frozen)} changed after the submit, but {saved.why_frozen.format(subject)}"


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
