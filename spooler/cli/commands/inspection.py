"""The commands that show jobs and what they gave: status, result and plot.

Each imports its drawing library only when it draws, since importing rich alone takes longer than a whole ``status``.
"""

import sys
from typing import Annotated

import typer

from spooler.cli.app import Job, Jobs, SomeJobs, client_of, command
from spooler.cli.selection import with_selectors
from spooler.cli.status import SWITCHES, show
from spooler.cli.views import plain
from spooler.cli.views.advice import retry_advice
from spooler.cli.views.job_output import OutputWriter
from spooler.client import output
from spooler.model.errors import SpoolError
from spooler.model.selector import Selector
from spooler.model.states import State


@command(
    "spoolctl status                  # the queue",
    "spoolctl status 7                # one job in full",
    "spoolctl status --state failed   # every job that failed",
    "spoolctl status --mine --since 1d",
    "spoolctl status --since tue --until tue",
)
@with_selectors
def status(
    context: typer.Context,
    where: Selector,
    jobs: SomeJobs = None,
    as_json: Annotated[
        bool, typer.Option(SWITCHES["as_json"], help="Print a list of status objects, or of users.")
    ] = False,
    everything: Annotated[bool, typer.Option(SWITCHES["everything"], help="List every job, however old.")] = False,
    users: Annotated[bool, typer.Option(SWITCHES["users"], help="Show each user's use and share instead.")] = False,
    disk: Annotated[
        bool, typer.Option(SWITCHES["disk"], help="Show how much the finished jobs' folders take.")
    ] = False,
) -> None:
    """Show the queue, or some jobs in full.

    With a selector it lists every job that matches, however old.
    """
    show(client_of(context), jobs or (), where, as_json=as_json, everything=everything, users=users, disk=disk)


@command(
    "spoolctl result 7",
    "spoolctl result grid --sort loss.min",
    "spoolctl result grid --mean seed --metric accuracy",
    "spoolctl result grid --csv > results.csv",
)
def result(
    context: typer.Context,
    job: Job,
    as_csv: Annotated[bool, typer.Option("--csv", help="A row for each task or call, with its inputs.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="The same rows, as a list of objects.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Write a function's result file, without unpickling it.")] = False,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this metric, as loss or loss.min; may be repeated.")
    ] = None,
    sort: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Best first, or as COLUMN:asc or COLUMN:desc says; may be repeated."),
    ] = None,
    mean: Annotated[
        list[str] | None, typer.Option(metavar="INPUT", help="Average over this input, such as seed; may be repeated.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every row and column of the table of metrics.")] = False,
) -> None:
    """Print a function's value, a command's stdout or a sweep's table.

    At a terminal the table has each task's inputs, its result, and its final and best metrics. Piped, it is CSV, which
    has the metrics only with --all, --metric, --sort or --mean. The exit code is 0 only if the job completed.
    """
    from spooler.cli.views import export
    from spooler.client.result_rows import rows_of

    if as_csv + as_json + raw > 1:
        raise SpoolError("give only one of --csv, --json and --raw")
    wants_metrics = bool(metric or sort or mean or everything)
    if raw and wants_metrics:
        raise SpoolError("--raw takes none of --metric, --sort, --mean and --all")
    client, is_drawn = client_of(context), sys.stdout.isatty() and not (as_csv or as_json)
    (found,) = client.find([job])
    rows = []
    if not found.state.is_final and not found.tasks and not (wants_metrics and found.started):
        raise SpoolError(f"no result yet: {plain.outcome(found)}")
    if found.tasks and raw:
        raise SpoolError(f"{plain.label(found)} is a sweep; --raw takes one task, such as {found.id}.0")
    if wants_metrics or (found.tasks and is_drawn):
        from spooler.client.comparison import compare

        rows = list(rows_of(client, found, "brief"))
        table = compare(client, rows, metric or (), sort or (), mean or ())
        if is_drawn:
            from spooler.cli.views.sweep_table import print_sweep_table

            print_sweep_table(table, everything)
        else:
            (export.print_table_json if as_json else export.print_table_csv)(table)
    elif as_csv or as_json or found.tasks:
        rows = list(rows_of(client, found))
        (export.print_json if as_json else export.print_csv)(rows)
    elif found.kind != "function" or raw:
        folder = client.folder(found)
        file = folder.result if found.kind == "function" else folder.stdout
        pieces = output.pieces(client, found, file.name, found.attempt) if found.started else ()
        writer = OutputWriter(sys.stdout, found)
        for _, piece in pieces:
            writer.write(piece)
    elif found.state is State.COMPLETED:
        rows = list(rows_of(client, found, "text"))
        sys.stdout.writelines(f"{row.result}\n" for row in rows if not row.error)
    sys.stdout.flush()
    if found.state is not State.COMPLETED:
        see = f"; see spoolctl {'status' if found.tasks else 'logs'} {found.key}"
        raise SpoolError(plain.outcome(found) + (retry_advice(client, found) or (see if found.started else "")))
    if unread := next((row for row in rows if row.error), None):
        raise SpoolError(f"{plain.label(unread.job)}: {unread.error}")


@command("spoolctl plot train", "spoolctl plot train --metric accuracy --log")
def plot(
    context: typer.Context,
    jobs: Jobs,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="What to draw, if not loss; may be repeated.")
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="Use a logarithmic scale.")] = False,
) -> None:
    """Draw the metrics that jobs have logged.

    A sweep gets a curve for each task. A job logs metrics with spooler.current.log_metrics, or with Lightning's
    CSVLogger.
    """
    from spooler.cli.views.plot import plot

    client = client_of(context)
    plot(client, client.find(jobs), metric or (), log)
