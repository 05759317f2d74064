"""The commands that only look: status, logs, result and wait."""

import json
import os
import shutil
import sys
from typing import Annotated

import typer

from spooler.cli import render
from spooler.cli.app import Job, Jobs, app, queue_of
from spooler.cli.terminal import warn
from spooler.client import output
from spooler.model.errors import SpoolError
from spooler.model.states import State
from spooler.model.text import printable


@app.command()
def status(
    context: typer.Context,
    jobs: Annotated[list[str] | None, typer.Argument(metavar="[JOB]...", help="Show these in full.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of status objects.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Include all finished jobs, not only the newest.")] = False,
    users: Annotated[bool, typer.Option("--users", help="Show each user's use and share instead.")] = False,
) -> None:
    """Show the queue, or some jobs in full."""
    queue = queue_of(context)
    if users:
        if jobs or as_json or everything:
            raise SpoolError("--users takes no JOB, --json or --all")
        print(render.users(queue.command("users")["users"]))
        return
    found = queue.find(jobs) if jobs else queue.listing(everything)
    if as_json:
        print(json.dumps([job.to_json() for job in found], indent=2))
    elif jobs:
        folders = (path if os.path.isdir(path := queue.folder(job).path) else None for job in found)
        print("\n\n".join(map(render.details, found, folders)))
    else:
        print(render.table(found, shutil.get_terminal_size().columns if sys.stdout.isatty() else None, queue.is_shared))
        for line in queue.notices():
            print(printable(line))


@app.command()
def logs(
    context: typer.Context,
    job: Job,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Keep printing until the job ends.")] = False,
) -> None:
    """Print a job's stdout to stdout, and its stderr to stderr."""
    queue = queue_of(context)
    (found,) = queue.find([job])
    if not found.started and (found.state.is_final or not follow):
        earlier = f"; the last attempt's are in {queue.folder(found).attempt(found.attempt - 1).path}"
        warn(f"no logs: {render.outcome(found)}{earlier if found.attempt > 1 else ''}")
    for stream, piece in output.read_logs(queue, found, follow):
        target = sys.stdout if stream == output.STDOUT else sys.stderr
        target.buffer.write(piece)
        target.buffer.flush()


@app.command()
def result(
    context: typer.Context,
    job: Job,
    raw: Annotated[bool, typer.Option("--raw", help="Write a function's result file, without unpickling it.")] = False,
) -> None:
    """Print a function's value or a command's stdout. Exit 0 only if the job completed."""
    queue = queue_of(context)
    (found,) = queue.find([job])
    if not found.state.is_final:
        raise SpoolError(f"no result yet: {render.outcome(found)}")
    if found.kind != "function" or raw:
        folder = queue.folder(found)
        file = folder.result if found.kind == "function" else folder.stdout
        sys.stdout.buffer.writelines(piece for _, piece in output.pieces(queue, found, file.name, found.attempt))
        sys.stdout.flush()
    elif found.state is State.COMPLETED:
        if queue.is_anothers(found):
            raise SpoolError(f"job {found.id} belongs to another user, and unpickling could run their code; see --raw")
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
    queue = queue_of(context)
    unsuccessful = False
    for job in queue.find(jobs):
        if (ended := queue.wait(job)).state is not State.COMPLETED:
            warn(render.outcome(ended))
            unsuccessful = True
    raise typer.Exit(int(unsuccessful))
