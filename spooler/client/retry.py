"""Retries jobs, and says when the code that they will run is older than the user's files."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from spooler.client.connection import NoAnswerYet
from spooler.client.drops.saved_code import SavedSources
from spooler.client.spool_client import SpoolClient
from spooler.model import api, durable
from spooler.model.errors import SpoolError
from spooler.model.states import FAILURES, ReasonCode, State
from spooler.model.status import Status

_MOST_NAMED = 3


class Retrier:
    """One ``spoolctl retry``. It touches only the caller's own folders, with the caller's rights."""

    def __init__(self, client: SpoolClient) -> None:
        self._client = client
        self._read: dict[int, SavedSources] = {}
        """By inode, since the jobs of one submitter mostly share their file."""

    def retry(self, request: api.Retry, current_sources: bool) -> api.Retried:
        """With ``current_sources``, each job's saved code is replaced first, and put back if it is not retried."""
        swapped: dict[int, Status] = {}
        try:
            for job in self._likely_jobs(request) if current_sources else ():
                if self._swap(job):
                    swapped[job.id] = job
            reply = self._client.send(request)
        except NoAnswerYet:  # the daemon may yet carry it out
            raise
        except BaseException:
            self._put_back(swapped.values())
            raise
        retried = {job.id: job for job in reply.jobs}
        self._put_back(job for job in swapped.values() if job.id not in retried)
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

    def _saved_code(self, job: Status) -> SavedSources | None:
        """None if the job saved no code that the caller can read. If the file is damaged, the job will say so."""
        if job.kind == "function" and not self._client.is_anothers(job):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                file = self._files(job)[0]
                if (inode := file.stat().st_ino) not in self._read:
                    self._read[inode] = SavedSources(file)
                return self._read[inode]
        return None

    def _files(self, job: Status) -> tuple[Path, Path]:
        """The file with the job's saved code, and where that is kept once it has been replaced."""
        folder = self._client.folder(job._replace(task=None))
        return folder.sources, folder.attempt(job.attempt).sources

    def _swap(self, job: Status) -> bool:
        """Replaces the job's saved code, and returns whether any of it had changed."""
        if not (saved := self._saved_code(job)):
            return False
        if saved.frozen and not saved.replaceable:
            raise SpoolError(f"nothing was retried: {_frozen(f'job {job.id}', saved)}")
        if saved.replaceable:
            current, (file, earlier) = saved.current, self._files(job)
            earlier.parent.mkdir(parents=True, exist_ok=True)
            earlier.unlink(missing_ok=True)
            os.link(file, earlier)
            durable.replace(file, current, mode=file.stat().st_mode & 0o777)
            durable.sync(file.parent)
        return bool(saved.replaceable)

    def _put_back(self, jobs: Iterable[Status]) -> None:
        for file, earlier in map(self._files, jobs):
            durable.rename(earlier, file)

    def _warn_of_old_code(self, jobs: Iterable[Status]) -> None:
        ids_by_code: dict[SavedSources, list[str]] = {}
        for job in jobs:
            if saved := self._saved_code(job):
                ids_by_code.setdefault(saved, []).append(str(job.id))
        for saved, ids in ids_by_code.items():
            subject = f"job {ids[0]}" if len(ids) == 1 else f"jobs {_listed(ids)}"
            if saved.replaceable:
                self._client.warn(
                    f"{_listed(saved.replaceable)} changed after the submit, and {subject} will run the old code; "
                    "retry --current-sources takes the new"
                )
            if saved.frozen:
                self._client.warn(_frozen(subject, saved))


def _has_failed(job: Status) -> bool:
    return bool(FAILURES.intersection(job.tasks or [job.state]))


def _frozen(subject: str, saved: SavedSources) -> str:
    return (
        f"{_listed(saved.frozen)} changed after the submit, but the functions of {subject} were copied out of it; "
        "only a new submit runs the new ones"
    )


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
