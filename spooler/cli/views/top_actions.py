"""What the keys of ``top`` and the buttons of the web page do to a job: kill it, hold or release it, and retry it."""

import copy
from collections.abc import Callable, Mapping

from spooler.cli.views import plain
from spooler.client.retry import Retrier
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.states import State
from spooler.model.status import Status

Action = Callable[[SpoolClient, str, Status], str]
"""Takes the JOB argument for a job and its status as the user saw it, and says what it did."""


def carry_out(action: Action, client: SpoolClient, seen: Status) -> str:
    """Acts on the very job that the user saw, and returns what to tell them, with any warnings."""
    if not seen.id and client.is_anothers(seen):
        raise SpoolError(f"{plain.label(seen)} is {seen.user}'s, and only its owner can change a drop")
    job = seen if seen.id else client.refresh(seen)  # the name of a drop that has gone would mean an older job
    client, warnings = copy.copy(client), list[str]()
    client.warn = warnings.append
    return "; ".join([action(client, str(job.key) if job.id else f"{job.drop}@", seen), *warnings])


def kill(client: SpoolClient, name: str, seen: Status) -> str:
    (before,) = client.send(api.Kill(jobs=[name], grace=None)).jobs
    if before.state.is_final:
        return f"{plain.label(before)} had already ended: it {before.state.predicate}"
    return plain.outcome(client.refresh(before))


def hold_or_release(client: SpoolClient, name: str, seen: Status) -> str:
    return (release if seen.has_held else hold)(client, name, seen)


def release(client: SpoolClient, name: str, seen: Status) -> str:
    (job,) = client.send(api.Release(jobs=[name])).jobs
    if job.has_held:
        raise SpoolError(f"only an admin can release what an admin has held of {plain.label(job)}")
    return f"{plain.label(job)} was released"


def hold(client: SpoolClient, name: str, seen: Status) -> str:
    (job,) = client.send(api.Hold(jobs=[name])).jobs
    return f"{plain.label(job)} is held" if job.tasks or job.has_held else plain.outcome(job)


def retry(client: SpoolClient, name: str, seen: Status, limits: Mapping[str, object] = {}) -> str:
    """Of a sweep that is still live, it retries the tasks that failed. ``limits`` are as for ``api.Retry``."""
    request = api.Retry(jobs=[name], failed=bool(seen.tasks) and not seen.state.is_final, limits=dict(limits))
    if not (jobs := Retrier(client).retry(request, False).jobs):
        return f"{plain.label(seen)} has no failed task to retry"
    return f"{plain.label(seen)} is queued again" + (f", with {len(jobs) - 1} that came after it" if jobs[1:] else "")


def question_before(action: Action, job: Status, with_user: bool) -> str | None:
    """Returns what the user must say yes to first, if the action could cost them work."""
    label = plain.label(job) + (f" of {job.user}" if with_user else "")
    if action is kill and not job.state.is_final:
        return f"Kill {label}{', with all its tasks' if job.tasks else ''}?"
    if action is kill:
        raise SpoolError(f"{plain.label(job)} has already ended")
    if action is retry and job.state is State.COMPLETED:
        return f"Run {label} again, although it completed?"
    return None
