"""What an owner can do to jobs: kill, hold, release and retry. Each acts on all the jobs named, or on none."""

import logging
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import TypeVar

from spooler.daemon.admission import check_room_in_queue
from spooler.daemon.backlog import DEPENDENCY
from spooler.daemon.dispatch import Dispatcher
from spooler.daemon.site import Site
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.states import State
from spooler.model.status import IN_LINE, Request, Status

log = logging.getLogger(__name__)

_N = TypeVar("_N", int, float)


class Care:
    def __init__(self, site: Site, dispatcher: Dispatcher) -> None:
        self._books = site.books
        self._users = site.users
        self._resources = site.resources
        self._dispatcher = dispatcher

    def cancel(self, job: Status, grace: float | None) -> None:
        if job.state is State.RUNNING:
            self._dispatcher.attempts[job.id].cancel(grace)
        elif not job.state.is_final:
            log.info("job %d (%s) is cancelled", job.id, job.name)
            what = f"attempt {job.attempt}" if job.attempt > 1 else "it"
            self._books.change(job.becomes(State.CANCELLED, "cancelled", f"cancelled before {what} started"))

    def hold(self, jobs: Sequence[Status]) -> None:
        for job in _among(jobs, "held", State.QUEUED, State.HELD):
            self._books.change(job.becomes(State.HELD, "held", "held until spoolctl release"))

    def release(self, jobs: Sequence[Status]) -> None:
        for job in _among(jobs, "released", State.HELD, State.QUEUED):
            self._books.change(job.becomes(State.QUEUED, "queue", IN_LINE, retry_at=None))

    def can_retry(self, job: Status) -> bool:
        return not self._books.ledger.is_cleaned(job.id) and self._users[job.user].outbox.has_folder(job)

    def obstacle(self, job: Status, request: Request, together: Container[int]) -> str | None:
        """Why a job cannot be retried with this request, along with these others."""
        if not job.state.is_final or job.state is State.REJECTED:
            way_out = "submit it anew" if job.state is State.REJECTED else "only a job that has ended can be retried"
            return f"{_label(job)} is {job.state}; {way_out}"
        if not self.can_retry(job):
            return f"the folder of {_label(job)} is gone; submit it anew"
        if reason := self._resources.misfit(request, job.user):
            return f"{_label(job)} {reason}"
        for other in filter(None, map(self._books.get, job.after)):
            if other.id not in together and other.state.is_final and other.state is not State.COMPLETED:
                way_out = "retry that one" if self.can_retry(other) else "submit them anew"
                return f"{_label(job)} follows job {other.id}, which is {other.state}; {way_out}"
        return None

    def retry(self, jobs: Sequence[Status], limits: Options, were_named: bool) -> tuple[list[int], list[Status]]:
        """Returns the ids that are queued again, with the jobs that were cancelled for their sake, and those left out.

        Jobs that were not named are left out if they cannot be retried, and their limits are never lowered.
        """

        def chosen(old: _N | None, new: _N | None) -> _N | None:
            return old if not new or (not were_named and (not old or old > new)) else new

        again: dict[int, tuple[Status, Request]] = {}
        left_out = []
        for job in sorted(jobs, key=lambda job: job.id):  # a job follows only earlier ones
            old = job.request
            request = replace(old, mem=chosen(old.mem, limits.mem), time=chosen(old.time, limits.time))
            if not (reason := self.obstacle(job, request, again)):
                again[job.id] = job, request
            elif were_named:
                raise SpoolError(reason)
            else:
                left_out.append(replace(job, reason=reason))
        ids = list(again)
        for job_id in ids:
            for follower in filter(None, map(self._books.get, self._books.ledger.followers(job_id))):
                self._dispatcher.backlog.reconsider(follower.id)
                was_given_up = (follower.state, follower.reason_code) == (State.CANCELLED, DEPENDENCY)
                if was_given_up and follower.id not in again and self.can_retry(follower):
                    again[follower.id] = follower, follower.request
                    ids.append(follower.id)
        for user, more in Counter(job.user for job, _ in again.values()).items():
            check_room_in_queue(user, more, self._resources, self._books)
        for job, request in again.values():
            log.info("job %d (%s) is queued again", job.id, job.name)
            self._users[job.user].outbox.keep_status(job)
            retries = self._books.ledger.plan(job.id).options.retries or 0
            self._books.change(job.again("queue", IN_LINE, request=request, retries_left=retries))
        return sorted(ids), left_out


def _label(job: Status) -> str:
    return f"job {job.id}" if job.id else f"the drop {job.name}"


def _among(jobs: Sequence[Status], done: str, before: State, after: State) -> list[Status]:
    """The jobs that need the change. Those that have had it already are no error."""
    for job in jobs:
        if job.state not in (before, after):
            raise SpoolError(f"{_label(job)} is {job.state}; only a {before} job can be {done}")
    return [job for job in jobs if job.state is before]
