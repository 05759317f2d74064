"""The commands that change jobs: kill, hold, release, retry and clean."""

import contextlib
import sys
import time
from typing import Annotated

import typer

from spooler.cli.app import Jobs, SomeJobs, client_of, command, duration, states_in
from spooler.cli.terminal import warn
from spooler.cli.views import plain
from spooler.client.boxes import own_boxes
from spooler.client.drops import dedup
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.layout import STORE
from spooler.model.options import parse_options
from spooler.model.states import State
from spooler.model.text import printable
from spooler.model.units import format_size, plural

_KILL_REPORT_AFTER = 2.0
_CLEAN_AT_ONCE = 2000  # so that the daemon attends to others in between
_CLEANABLE = [state for state in State if state.is_final]


@command("spoolctl kill 7", "spoolctl kill --grace 0 grid   # no time to save anything")
def kill(
    context: typer.Context,
    jobs: Jobs,
    grace: Annotated[
        str | None, typer.Option(metavar="TIME", help="Time from TERM to KILL, if not the job's own.")
    ] = None,
) -> None:
    """Cancel jobs, whether they are waiting or running.

    Every process of a running job gets TERM, and then KILL if it is still there after the grace period.
    """
    client = client_of(context)
    targets = client.send(api.Kill(jobs=jobs, grace=None if grace is None else duration("--grace", grace))).jobs
    deadline = time.monotonic() + _KILL_REPORT_AFTER
    for job in targets:
        if job.state.is_final:
            warn(f"{plain.label(job)} had already ended: it {job.state.predicate}")
        else:
            print(plain.outcome(client.wait(client.refresh(job), deadline - time.monotonic())))


@command("spoolctl hold 7", "spoolctl hold grid   # every task that has not started")
def hold(context: typer.Context, jobs: Jobs) -> None:
    """Keep queued jobs from starting."""
    for job in client_of(context).send(api.Hold(jobs=jobs)).jobs:
        print(f"{plain.label(job)} is held")


@command("spoolctl release 7")
def release(context: typer.Context, jobs: Jobs) -> None:
    """Let held jobs start, in their old place in the queue."""
    for job in client_of(context).send(api.Release(jobs=jobs)).jobs:
        print(f"{plain.label(job)} was released")


@command("spoolctl retry 7 --time 4h", "spoolctl retry --failed   # every job and task that failed")
def retry(
    context: typer.Context,
    jobs: SomeJobs = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Only jobs and tasks that failed; with no JOB, all.")
    ] = False,
    mem: Annotated[str | None, typer.Option(metavar="SIZE", help="A new memory limit.")] = None,
    time: Annotated[str | None, typer.Option(metavar="TIME", help="A new time limit.")] = None,
    current_sources: Annotated[
        bool, typer.Option("--current-sources", help="Run your code as it is now, not as it was submitted.")
    ] = False,
) -> None:
    """Run ended jobs again.

    Dependent jobs that were cancelled because of them are queued again too. The earlier attempts' logs are kept.
    """
    from spooler.client.retry import Retrier  # it loads what reads snapshots, which no other command needs

    if not jobs and not failed:
        raise SpoolError("name the jobs to retry, or give --failed for all that failed")
    limits = parse_options({key: value for key, value in (("mem", mem), ("time", time)) if value is not None})
    request = api.Retry(jobs=jobs or [], failed=failed, limits=limits.spelled())
    answer = Retrier(client_of(context)).retry(request, current_sources)
    for job in answer.jobs:
        how = plain.progress(job) if job.tasks else f"as attempt {job.attempt}"
        queued = f"{plain.label(job)} is queued again, {how}, with {job.request}"
        print(plain.outcome(job) if job.state.is_final else queued)
    for job in answer.left_out:
        warn(f"not retried: {job.reason}")
    if not answer.jobs and not answer.left_out:
        warn("there is no failed job to retry")


@command("spoolctl clean --older-than 30d", "spoolctl clean --state completed --yes")
def clean(
    context: typer.Context,
    jobs: SomeJobs = None,
    older_than: Annotated[str | None, typer.Option(metavar="TIME", help="Only jobs that ended this long ago.")] = None,
    state: Annotated[list[str] | None, typer.Option(metavar="STATE", help="Only this state; may be repeated.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Delete the folders of finished jobs, after showing them and asking."""
    client = client_of(context)
    states = states_in(state, _CLEANABLE)
    age = 0 if older_than is None else duration("--older-than", older_than, needs_unit=True)
    found = client.send(api.Cleanable(jobs=jobs or [], states=states, older_than=age), patience=None)
    for job in found.spared:
        warn(f"{plain.label(job)} stays, since a live job needs it")
    sizes = {job.id: size for job, size in zip(found.jobs, found.sizes, strict=True)}
    if not sizes:
        print("nothing to clean")
        return
    for job in found.jobs:
        owner = f"{job.user}: " if client.is_anothers(job) else ""
        print(f"{format_size(sizes[job.id]):>7}  {job.state:<13}  {printable(owner + client.folder(job).path.name)}")
    question = f"Delete {plural(len(sizes), 'job folder')} and free {format_size(sum(sizes.values()))}?"
    if not yes and not _confirm(question):
        raise SpoolError("nothing was deleted; --yes deletes without asking")
    shown, removed = [(job.id, job.ended) for job in found.jobs], []
    for start in range(0, len(shown), _CLEAN_AT_ONCE):
        removed += client.send(api.Clean(jobs=shown[start : start + _CLEAN_AT_ONCE]), patience=None).jobs
    with contextlib.suppress(OSError):  # the environments of jobs from Python, which may hold secrets
        dedup.tidy(own_boxes(client.layout).inbox / STORE)
    freed = sum(sizes[job.id] for job in removed)
    print(f"deleted {plural(len(removed), 'job folder')} and freed {format_size(freed)}")


def _confirm(question: str) -> bool:
    print(f"{question} [y/N] ", end="", flush=True)
    answer = sys.stdin.readline()
    if not sys.stdin.isatty():
        print()
    return answer.strip().lower() in ("y", "yes")
