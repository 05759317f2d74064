"""The commands that follow jobs as they run: logs, wait, top and web.

Each imports its drawing library only when it draws, since importing rich alone takes longer than a whole ``status``.
"""

import sys
from typing import Annotated

import typer

from spooler.cli.app import Job, SomeJobs, client_of, command, duration
from spooler.cli.selection import LIVE, need_jobs, select, with_selectors
from spooler.cli.terminal import warn
from spooler.cli.views import plain
from spooler.cli.views.job_output import OutputWriter
from spooler.client import output
from spooler.client.spool_client import POLL
from spooler.model.errors import SpoolError
from spooler.model.extras import needs
from spooler.model.selector import Selector
from spooler.model.states import State
from spooler.model.units import format_duration, plural


@command(
    "spoolctl logs 7",
    "spoolctl logs -f --tail 20 train   # by name, and until the job ends",
    "spoolctl logs --attempt 1 7   # before it was retried",
)
def logs(
    context: typer.Context,
    job: Job,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Keep printing until the job ends.")] = False,
    tail: Annotated[
        int | None, typer.Option("-n", "--tail", metavar="N", min=0, help="Start at the last N lines of each log.")
    ] = None,
    attempt: Annotated[int | None, typer.Option(metavar="N", min=1, help="That attempt, and not the latest.")] = None,
) -> None:
    """Print a job's output.

    Its stdout goes to stdout, and its stderr to stderr. For a sweep, each task's output is printed in turn.
    """
    client = client_of(context)
    (found,) = client.find([job])
    first = attempt
    if attempt and not found.tasks:
        output.check_attempt(client, found, attempt)
    is_of_earlier = attempt and (found.tasks or attempt < found.attempt)
    if not found.started and (found.state.is_final or not follow) and not is_of_earlier:
        first = attempt or (found.attempt - 1 if found.attempt > 1 and not found.tasks else None)
        which = f"these are the logs of attempt {first}" if first != attempt else "no logs"
        warn(f"{which}: {plain.outcome(found)}")
    is_new = follow and not found.id  # so that all it writes is still to come
    while follow and not found.id and not found.state.is_final:  # it may turn out to be a sweep
        found = client.wait(found, POLL)
    writers = {output.STDOUT: OutputWriter(sys.stdout, found), output.STDERR: OutputWriter(sys.stderr, found)}
    has_attempt = False
    for part in client.tasks(found) if found.tasks else [found]:
        lines = None if is_new or (follow and not part.started and not first) else tail
        part, has_title = client.refresh(part) if follow else part, not found.tasks
        if attempt and attempt > part.attempt:
            continue
        has_attempt = True
        for stream, piece in output.read_logs(client, part, follow, first, only_first=bool(attempt), tail=lines):
            if not has_title:
                print(f"==> {part.key} <==", file=sys.stderr, flush=True)
                has_title = True
            writers[stream].write(piece)
    if attempt and not has_attempt:
        raise SpoolError(f"no task of {plain.label(found)} has an attempt {attempt}")


@command("spoolctl wait 7 && spoolctl result 7", "spoolctl wait --timeout 10m train grid", "spoolctl wait --name 'tr*'")
@with_selectors
def wait(
    context: typer.Context,
    where: Selector,
    jobs: SomeJobs = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give up after this long, and exit 124. The jobs go on.")
    ] = None,
) -> None:
    """Wait for jobs to end. Exit 0 only if all completed.

    A selector takes the jobs that match now. With --name, --state, --since or --until, the ended ones count too.
    """
    from spooler.cli.views.waiting import NOT_ENDED, wait_and_report

    need_jobs(jobs, where, "wait for")
    seconds = None if timeout is None else duration("--timeout", timeout)
    client, is_narrow = client_of(context), where.name or where.since or where.until
    found = select(client, jobs, where, list(State) if is_narrow else LIVE)
    if not found and (jobs or is_narrow):
        raise SpoolError("no job matches")
    found = wait_and_report(client, found, seconds)
    if live := sum(not job.state.is_final for job in found):
        warn(f"gave up after {format_duration(seconds or 0)}; {plural(live, 'job')} {'goes' if live == 1 else 'go'} on")
        raise typer.Exit(NOT_ENDED)
    raise typer.Exit(int(any(job.state is not State.COMPLETED for job in found)))


@command("spoolctl top   # the arrow keys choose a job, and q quits")
def top(context: typer.Context) -> None:
    """Watch the machine, the queue and one job's log.

    It shows how much of the CPUs, the memory and each GPU is used and booked, and what each running job uses.
    k kills the chosen job, h holds or releases it, and r retries it. Piped, it prints the view once.
    """
    from spooler.cli.views.top import top

    top(client_of(context))


@command("spoolctl web", "spoolctl web --port 8642   # the same port each time, for ssh -L")
def web(
    context: typer.Context,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="The port; 0 takes a free one.")] = 0,
) -> None:
    """Serve a web page of the server, the jobs and their use.

    It prints the page's URL, and the ssh line that reaches it from another machine. The page can see and do what you
    can, so keep the URL's token to yourself. It runs until you press Ctrl-C.
    """
    with needs("web"):
        from spooler.web.serving import serve

    serve(client_of(context).layout, port)
