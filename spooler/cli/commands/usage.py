"""The commands that tell how the server is used: report and metrics."""

import signal
import sys
import time
from typing import Annotated, NoReturn

import typer

from spooler.cli.app import client_of, command
from spooler.cli.terminal import warn
from spooler.client import usage
from spooler.client.connection import DaemonDown, NoAnswerYet, send
from spooler.model import api
from spooler.model.errors import SpoolError, quote
from spooler.model.period import bounds
from spooler.model.selector import MINE, parse_selector

_PATIENCE = 15
"""After this long a daemon counts as down, so that a run each minute never overtakes the one before."""


@command(
    "spoolctl report                                  # the last 30 days",
    "spoolctl report --since last-month --until last-month",
    "spoolctl report --mine --by name --since 7d",
    "spoolctl report --since 365d --csv > use.csv",
)
def report(
    context: typer.Context,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="The period's start: 7d, monday, 2027-01-05 or last-month.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Its end, if not now; a day or a month counts to its end.")
    ] = None,
    by: Annotated[str, typer.Option(metavar="user|name", help="A row for each user, or each job name.")] = "user",
    user: Annotated[str | None, typer.Option("--user", metavar="USER", help="Only this user's jobs.")] = None,
    mine: Annotated[bool, typer.Option(MINE, help="Only your own jobs.")] = False,
    name: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Only jobs with such a name that you may see, as in 'lr-*'.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of rows.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the same rows as CSV.")] = False,
) -> None:
    """Show who booked and used what over a period.

    It counts every attempt, also of jobs that were cleaned, and only the part of each that lies within the period.
    Jobs that never started are not counted; spoolctl status --state cancelled,rejected lists those.

    Without --since the period is 30 days long. You see everyone's totals, and the names of your own jobs.
    """
    from spooler.cli.views import report as view

    if as_json and as_csv:
        raise SpoolError("give only one of --csv and --json")
    if by not in ("user", "name"):
        raise SpoolError(f"--by cannot be {quote(by)}; write user or name")
    where, by_name = parse_selector(user, mine, name, (), None, None, dashes="--"), by == "name"
    found = usage.report(client_of(context), *bounds(since, until, time.time()), by_name=by_name, where=where)
    if not (as_json or as_csv):
        print(view.tables(found, by_name, is_narrowed=bool(where)))
        return
    (view.write_json if as_json else view.write_csv)(found, sys.stdout, by_name)
    if gap := view.gap(found):
        warn(gap)


@command("spoolctl metrics", "spoolctl metrics > spooler.new && mv spooler.new spooler.prom")
def metrics(context: typer.Context) -> None:
    """Print the queue, the GPUs, each user's use and the daemon's health for Prometheus.

    If the daemon is down, or does not answer within 15 s, it prints only spooler_up 0 and still exits 0.
    """
    from spooler.cli.views import prometheus

    layout = client_of(context).layout

    def give_up(*_: object) -> NoReturn:
        raise NoAnswerYet(layout, "does not answer")

    # A request's own patience does not cover connecting, which blocks once a hung daemon's backlog is full.
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_PATIENCE)
    try:
        measures, machine, loads = send(layout, api.Measure()), send(layout, api.Load()), send(layout, api.Users())
        text = prometheus.text_of(machine, loads.users, measures)
    except DaemonDown as down:
        warn(str(down))
        text = prometheus.text_while_down()
    finally:
        signal.alarm(0)
    sys.stdout.buffer.write(text)
