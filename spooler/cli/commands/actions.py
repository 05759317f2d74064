"""The commands that change jobs: kill, hold, release, update, retry and clean."""

import itertools
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from spooler.cli.app import Command, SomeJobs, app, client_of, command, duration
from spooler.cli.selection import ENDED, LIVE, name_of, need_jobs, select, with_selectors
from spooler.cli.terminal import warn
from spooler.cli.views import plain
from spooler.client.cleaning import clean_jobs
from spooler.client.spool_client import SpoolClient, in_batches
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.flags import flag_of
from spooler.model.options import OPTIONS, parse_options
from spooler.model.selector import Selector, check_states
from spooler.model.states import FAILURES, State
from spooler.model.status import Status
from spooler.model.text import normal_key, printable
from spooler.model.units import format_duration, format_size, plural
from spooler.model.update import Update, parse_update, updatable

_KILL_REPORT_AFTER = 2.0
_MOST_SHOWN = 20

Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


@command(
    "spoolctl kill 7",
    "spoolctl kill --grace 0 grid   # no time to save anything",
    "spoolctl kill --user ada --state queued",
)
@with_selectors
def kill(
    context: typer.Context,
    where: Selector,
    jobs: SomeJobs = None,
    grace: Annotated[
        str | None, typer.Option(metavar="TIME", help="Time from TERM to KILL, if not the job's own.")
    ] = None,
    yes: Yes = False,
) -> None:
    """Cancel jobs, whether they are waiting or running.

    Every process of a running job gets TERM, and then KILL if it is still there after the grace period. With a
    selector, it shows the jobs and asks first.
    """
    need_jobs(jobs, where, "kill")
    client, seconds = client_of(context), None if grace is None else duration("--grace", grace)
    if where:
        check_states(where.states, LIVE)
        _kill_selected(client, select(client, jobs, where, LIVE), seconds, yes)
        return
    targets = client.send(api.Kill(jobs=jobs or [], grace=seconds)).jobs
    deadline = time.monotonic() + _KILL_REPORT_AFTER
    for job in targets:
        if job.state.is_final:
            warn(f"{plain.label(job)} had already ended: it {job.state.predicate}")
        else:
            print(plain.outcome(client.wait(client.refresh(job), deadline - time.monotonic())))


app.command("cancel", cls=Command, help="Another name for kill.", epilog="spoolctl cancel 7")(kill)


def _kill_selected(client: SpoolClient, found: list[Status], grace: float | None, yes: bool) -> None:
    if not (found := [job for job in found if not job.state.is_final]):
        warn("no live job matches")
        return
    found.sort(key=lambda job: job.state is not State.RUNNING)
    print(plain.table(found[:_MOST_SHOWN], client.is_shared))
    if len(found) > _MOST_SHOWN:
        print(f"and {len(found) - _MOST_SHOWN} more")
    states = ", ".join(f"{count} {state}" for state, count in Counter(job.state for job in found).items())
    owners = f" of {printable(', '.join(sorted({job.user for job in found})))}" if client.is_shared else ""
    if not yes and not _confirm(f"Kill {plural(len(found), 'job')}{owners} ({states})?"):
        raise SpoolError("nothing was killed; --yes kills without asking")
    killed = 0
    for batch in in_batches([name_of(job) for job in reversed(found)]):  # the running last, or others would start
        before = client.send(api.Kill(jobs=batch, grace=grace), patience=None).jobs
        killed += sum(not job.state.is_final for job in before)
    print(f"killed {plural(killed, 'job')}")


@command("spoolctl hold 7", "spoolctl hold grid   # every task that has not started", "spoolctl hold --mine")
@with_selectors
def hold(context: typer.Context, where: Selector, jobs: SomeJobs = None) -> None:
    """Keep queued jobs from starting."""
    need_jobs(jobs, where, "hold")
    client = client_of(context)
    if where:
        after = _change_selected(client, jobs, where, api.Hold)
        print(f"{plural(count := sum(job.has_held for job in after), 'job')} {'is' if count == 1 else 'are'} held")
        return
    for job in client.send(api.Hold(jobs=jobs or [])).jobs:
        print(f"{plain.label(job)} is held" if job.tasks or job.has_held else plain.outcome(job))


@command("spoolctl release 7", "spoolctl release --name 'lr-*'")
@with_selectors
def release(context: typer.Context, where: Selector, jobs: SomeJobs = None) -> None:
    """Let held jobs start, in their old place in the queue."""
    need_jobs(jobs, where, "release")
    client = client_of(context)
    if where:
        after = _change_selected(client, jobs, where, api.Release)
        print(f"released {plural(sum(not job.has_held for job in after), 'job')}")
    else:
        after = client.send(api.Release(jobs=jobs or [])).jobs
        sys.stdout.writelines(f"{plain.label(job)} was released\n" for job in after)
    if locked := [job for job in after if job.has_held]:
        which = plain.label(locked[0]) + (f" and {len(locked) - 1} more" if locked[1:] else "")
        raise SpoolError(f"only an admin can release what an admin has held of {which}")


def _change_selected(
    client: SpoolClient, jobs: list[str] | None, where: Selector, request: type[api.Hold | api.Release]
) -> list[Status]:
    """Holds or releases those of the selected jobs that it applies to, and returns them as they are afterwards."""
    check_states(where.states, LIVE)
    states = {State.HELD} if request is api.Release else {State.QUEUED, State.HELD}
    found = [job for job in select(client, jobs, where, LIVE) if states.intersection(job.tasks or [job.state])]
    batches = in_batches([name_of(job) for job in found])
    return [job for batch in batches for job in client.send(request(jobs=batch, are_selected=True), None).jobs]


class _UpdateCommand(Command):
    """The update command. It takes any spelling of an option that submit does, and says why it lacks some of those."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        name: Any = next(each for each in self.params if each.name == "name")
        name.help = "With a JOB, its new name. Without, only jobs with such a name, as in 'lr-*'."

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        for index, word in enumerate(itertools.takewhile(lambda word: word != "--", args)):
            flag, equals, value = word.partition("=")
            if flag.startswith("--") and normal_key(flag[2:]) in OPTIONS:
                args[index] = f"{flag_of(updatable(flag[2:]))}{equals}{value}"
        return super().parse_args(ctx, args)


def _new_value(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@command(
    "spoolctl update 7 --time +2h   # also while it runs",
    "spoolctl update 7 --cpus 2 --mem 1G --name fit",
    "spoolctl update grid --array %8   # 8 tasks at once",
    "spoolctl update --name 'lr-*' --priority 5",
    cls=_UpdateCommand,
)
@with_selectors
def update(
    context: typer.Context,
    where: Selector,
    jobs: SomeJobs = None,
    cpus: Annotated[str | None, _new_value("N", "Cores of its own.")] = None,
    mem: Annotated[str | None, _new_value("SIZE", "Memory for all its processes.")] = None,
    gpus: Annotated[str | None, _new_value("N", "GPUs of its own.")] = None,
    gpu_mem: Annotated[str | None, _new_value("SIZE", "Share GPUs, using this much of each.")] = None,
    time: Annotated[str | None, _new_value("TIME", "Its whole limit; +2h adds to it, and -30m takes off.")] = None,
    priority: Annotated[str | None, _new_value("N", "Higher goes first.")] = None,
    array: Annotated[str | None, _new_value("%N", "How many of a sweep's tasks may run at once.")] = None,
    begin: Annotated[str | None, _new_value("TIME", "Start no sooner than 22:00, +2h or now.")] = None,
    yes: Yes = False,
) -> None:
    """Change waiting jobs, or a running job's time limit.

    A job keeps its id and its place in the queue. The value none takes an option away. At a terminal it asks before
    it sets a limit that a job has already passed.
    """
    need_jobs(jobs, where, "update")
    resources = {"cpus": cpus, "mem": mem, "gpus": gpus, "gpu_mem": gpu_mem, "time": time}
    flags = resources | {"priority": priority, "array": array, "begin": begin}
    given = {key: value for key, value in flags.items() if value is not None}
    if jobs and where.name:
        if set(where.name) & set("*?["):
            raise SpoolError("with a JOB, --name is its new name, and not a pattern; leave out the JOB to select by it")
        given["name"], where = where.name, where.but(name=None)
    elif where.name and not given:
        raise SpoolError("without a JOB, --name selects jobs; to rename one, write spoolctl update JOB --name NAME")
    client, change = client_of(context), parse_update(given)
    batches = [jobs or []]
    if where:
        check_states(where.states, LIVE)
        found = select(client, jobs, where, LIVE)
        found = [job for job in found if jobs or where.states or _is_for(change, job)]
        batches = list(in_batches([name_of(job) for job in found]))
    if "time" in change.values and not yes and sys.stdin.isatty():
        _confirm_stops([job for batch in batches for job in client.find(batch)], change)
    requests = (api.Update(jobs=batch, options=change.spelled(), are_selected=bool(where)) for batch in batches)
    answers = [client.send(request, patience=None) for request in requests]
    for answer in answers:
        for job, changed in zip(answer.jobs, answer.changes, strict=True):
            print(f"{plain.label(job)}: {printable(changed)}")
        for line in (*answer.notes, *(f"not updated: {reason}" for reason in answer.left_out)):
            warn(line)
    if not answers:
        warn("no job matches that can be changed in this way")
    raise typer.Exit(int(any(answer.left_out for answer in answers)))


def _is_for(change: Update, job: Status) -> bool:
    """Whether a selector with no --state takes this job, which it does only if the job's kind can get the change."""
    if job.tasks or not job.id:
        return bool(job.tasks)
    return "array" not in change.values and (job.state is not State.RUNNING or change.values.keys() == {"time"})


def _confirm_stops(jobs: Sequence[Status], change: Update) -> None:
    """Asks before it gives running jobs less time than they have had, as happens when the + is forgotten."""
    stopped = []
    for job in jobs:
        limit = change.values["time"]
        limit = job.request.time and job.request.time + limit if change.adds_time else limit
        if job.state is State.RUNNING and limit and 0 < limit <= plain.seconds_run(job):
            stopped.append(job)
            effect = "may stop its running tasks" if job.tasks else "stops it"
            print(f"{plain.label(job)} has run for {format_duration(plain.seconds_run(job))}, so that limit {effect}")
    if stopped and not _confirm("Set it all the same?"):
        raise SpoolError("nothing was changed; to give a job more time, write --time +2h")


@command(
    "spoolctl retry 7 --time 4h",
    "spoolctl retry --failed   # every job and task that failed",
    "spoolctl retry --state lost --since 1d",
)
@with_selectors
def retry(
    context: typer.Context,
    where: Selector,
    jobs: SomeJobs = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Only jobs and tasks that failed; with no JOB, all.")
    ] = False,
    mem: Annotated[str | None, typer.Option(metavar="SIZE", help="A new memory limit.")] = None,
    gpu_mem: Annotated[
        str | None, typer.Option(metavar="SIZE", help="A new share of each GPU, for jobs that share them.")
    ] = None,
    time: Annotated[str | None, typer.Option(metavar="TIME", help="A new time limit.")] = None,
    current_sources: Annotated[
        bool, typer.Option("--current-sources", help="Run your code as it is now, not as it was submitted.")
    ] = False,
) -> None:
    """Run ended jobs again.

    Dependent jobs that were cancelled because of them are queued again too. The earlier attempts' logs are kept.
    Selectors take only jobs that failed, unless --state says otherwise.
    """
    from spooler.client.retry import Retrier  # it loads what reads saved code, which no other command needs

    if not jobs and not failed and not where:
        raise SpoolError("name the jobs to retry, or give --failed for all that failed")
    flags = {"mem": mem, "gpu_mem": gpu_mem, "time": time}
    limits = parse_options({key: value for key, value in flags.items() if value is not None})
    client, batches, has_found = client_of(context), [jobs or []], False
    if where:
        check_states(where.states, ENDED)
        batches = list(in_batches([name_of(job) for job in select(client, jobs, where, FAILURES)]))
    for batch in batches:
        request = api.Retry(jobs=batch, failed=failed, limits=limits.spelled(), are_selected=bool(where))
        answer = Retrier(client).retry(request, current_sources)
        _report_retried(answer.jobs)
        for job in answer.left_out:
            warn(f"not retried: {job.reason}")
        has_found |= bool(answer.jobs or answer.left_out)
    if not has_found:
        warn("no job matches" if where.states else "there is no failed job to retry")


def _report_retried(jobs: Sequence[Status]) -> None:
    for job in jobs:
        how = plain.progress(job) if job.tasks else f"as attempt {job.attempt}"
        queued = f"{plain.label(job)} is queued again, {how}, with {job.request}"
        print(plain.outcome(job) if job.state.is_final else queued)


@command("spoolctl clean --older-than 30d", "spoolctl clean --state completed --yes")
@with_selectors
def clean(
    context: typer.Context,
    where: Selector,
    jobs: SomeJobs = None,
    older_than: Annotated[str | None, typer.Option(metavar="TIME", help="Only jobs that ended this long ago.")] = None,
    yes: Yes = False,
) -> None:
    """Delete the folders of finished jobs, after showing them and asking."""
    client = client_of(context)
    check_states(where.states, ENDED)
    age = 0 if older_than is None else duration("--older-than", older_than, needs_unit=True)
    found = client.send(api.Cleanable(jobs=jobs or [], states=where.states, older_than=age, where=where), patience=None)
    chosen = client.matching(found.jobs, where)
    for job in client.matching(found.spared, where):
        warn(f"{plain.label(job)} stays, since a live job needs it")
    sizes = {job.id: size for job, size in zip(found.jobs, found.sizes, strict=True)}
    for number, folder in found.undelivered:
        what = "they go too" if number in sizes else f"save them, then run `spoolctl clean {number}`"
        warn(printable(f"job {number} wrote files that are not in its project, but in {folder}; {what}"))
    if not chosen:
        print("nothing to clean")
        return
    for job in chosen:
        owner = f"{job.user}: " if client.is_anothers(job) else ""
        print(f"{format_size(sizes[job.id]):>7}  {job.state:<13}  {printable(owner + client.folder(job).path.name)}")
    size = format_size(sum(sizes[job.id] for job in chosen))
    if not yes and not _confirm(f"Delete {plural(len(chosen), 'job folder')} and free {size}?"):
        raise SpoolError("nothing was deleted; --yes deletes without asking")
    removed, passed_over = clean_jobs(client, chosen)
    freed = sum(sizes[job.id] for job in removed)
    print(f"deleted {plural(len(removed), 'job folder')} and freed {format_size(freed)}")
    for line in passed_over:
        warn(line)
    raise typer.Exit(int(bool(passed_over)))


def _confirm(question: str) -> bool:
    print(f"{question} [y/N] ", end="", flush=True)
    answer = sys.stdin.readline()
    if not sys.stdin.isatty():
        print()
    return answer.strip().lower() in ("y", "yes")
