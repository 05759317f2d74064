"""Every command but ``submit``."""

import json
import shutil
import sys
import time
from typing import Annotated

import typer

from spooler import __version__
from spooler.cli import render
from spooler.cli.terminal import warn
from spooler.client import lifecycle, output
from spooler.client.queue import Queue
from spooler.model.errors import SpoolError, quote
from spooler.model.layout import find_spool
from spooler.model.states import State
from spooler.model.text import printable
from spooler.model.units import parse_duration

_KILL_REPORT_AFTER = 2.0

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Job = Annotated[str, typer.Argument(metavar="JOB", help="An id, a name or a ticket.")]
Jobs = Annotated[list[str], typer.Argument(metavar="JOB...", help="Ids, names or tickets.")]


def run(spool: str | None, words: list[str]) -> int:
    queue = Queue(find_spool(spool), warn)
    try:
        return int(app(words or ["--help"], prog_name="spoolctl", standalone_mode=False, obj=queue) or 0)
    except typer.TyperException as error:
        warn(f"{error.format_message()} See spoolctl --help.")
        return error.exit_code
    except typer.Abort:
        raise KeyboardInterrupt from None


def _queue(context: typer.Context) -> Queue:
    queue: Queue = context.obj
    return queue


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"spoolctl {__version__}")
        raise typer.Exit


@app.callback()
def spoolctl(
    spool: Annotated[
        str | None, typer.Option(metavar="DIR", help="The spool, if not $SPOOL_DIR or the default.")
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A batch queue for one Linux server."""


@app.command()
def submit() -> None:
    """Queue a command or a script, and print the job's id."""
    raise SpoolError("write spoolctl submit [OPTIONS] -- COMMAND")  # here for the help's sake: main() runs the real one


@app.command()
def status(
    context: typer.Context,
    jobs: Annotated[list[str] | None, typer.Argument(metavar="[JOB]...", help="Show these in full.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of status objects.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Include all finished jobs, not only the newest.")] = False,
) -> None:
    """Show the queue, or some jobs in full."""
    queue = _queue(context)
    found = queue.find(jobs) if jobs else queue.listing(everything)
    if as_json:
        print(json.dumps([job.to_json() for job in found], indent=2))
    elif jobs:
        print("\n\n".join(render.details(job, queue.folder(job).path if job.id else None) for job in found))
    else:
        print(render.table(found, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))


@app.command()
def logs(
    context: typer.Context,
    job: Job,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Keep printing until the job ends.")] = False,
) -> None:
    """Print a job's stdout to stdout, and its stderr to stderr."""
    queue = _queue(context)
    (found,) = queue.find([job])
    if not found.started and (found.state.is_final or not follow):
        warn(f"no logs: {render.outcome(found)}")
    for stream, piece in output.read_logs(queue, found, follow):
        target = sys.stdout if stream == output.STDOUT else sys.stderr
        target.buffer.write(piece)
        target.buffer.flush()


@app.command()
def result(context: typer.Context, job: Job) -> None:
    """Print a function's value or a command's stdout. Exit 0 only if the job completed."""
    queue = _queue(context)
    (found,) = queue.find([job])
    if not found.state.is_final:
        raise SpoolError(f"no result yet: {render.outcome(found)}")
    if found.kind != "function":
        sys.stdout.buffer.writelines(output.pieces(output.folder_of(queue, found).stdout))
        sys.stdout.flush()
    elif found.state is State.COMPLETED:
        value = output.load_result(output.folder_of(queue, found))
        try:
            print(value if isinstance(value, str) else repr(value))
        except OSError:
            raise
        except Exception as error:
            raise SpoolError(f"the result, a {type(value).__name__}, cannot be shown: {error}") from None
    if found.state is not State.COMPLETED:
        raise SpoolError(render.outcome(found) + (f"; see spoolctl logs {found.id}" if found.started else ""))


@app.command()
def wait(context: typer.Context, jobs: Jobs) -> None:
    """Wait for jobs to end. Exit 0 only if all completed."""
    queue = _queue(context)
    unsuccessful = False
    for job in queue.find(jobs):
        if (ended := queue.wait(job)).state is not State.COMPLETED:
            warn(render.outcome(ended))
            unsuccessful = True
    raise typer.Exit(int(unsuccessful))


@app.command()
def kill(
    context: typer.Context,
    jobs: Jobs,
    grace: Annotated[
        str | None, typer.Option(metavar="TIME", help="Time from TERM to KILL, if not the job's own.")
    ] = None,
) -> None:
    """Cancel jobs: TERM to all their processes, then KILL."""
    queue = _queue(context)
    try:
        seconds = None if grace is None else parse_duration(grace)
    except ValueError as error:
        raise SpoolError(f"--grace {quote(grace)} {error}") from None
    targets = queue.kill(jobs, seconds)
    deadline = time.monotonic() + _KILL_REPORT_AFTER
    for job in targets:
        if job.state.is_final:
            warn(f"{render.label(job)} had already ended: {job.state}")
        else:
            print(render.outcome(queue.wait(queue.refresh(job), deadline - time.monotonic())))


@app.command()
def daemon(context: typer.Context) -> None:
    """Run the daemon in the foreground."""
    lifecycle.become_daemon(_queue(context).layout)


@app.command()
def start(context: typer.Context) -> None:
    """Start the daemon in the background, unless it is running."""
    layout = _queue(context).layout
    running = lifecycle.running_pid(layout)
    try:
        pid = running or lifecycle.start(layout)
    except lifecycle.StartFailed as error:
        sys.stderr.writelines(f"{line}\n" for line in error.earlier_lines)
        raise
    print(printable(f"the daemon of {layout.root} is {'already ' if running else ''}running (pid {pid})"))


@app.command()
def stop(context: typer.Context) -> None:
    """Stop the daemon. Running jobs go on."""
    layout = _queue(context).layout
    was_running = lifecycle.stop(layout)
    print(printable(f"the daemon of {layout.root} {'has stopped' if was_running else 'was not running'}"))
