"""Implements ``spoolctl status``.

Its flags and its help are declared to typer, in ``commands/inspection.py``. A line of only JOBs and switches has no
value to parse and no usage error to report, so ``run`` serves it without loading typer.
"""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from spooler.cli.terminal import discard_stdout, warn
from spooler.cli.views import plain
from spooler.cli.views.advice import use_advice
from spooler.client.attempts import JobHistory, history_of
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.layout import find_spool
from spooler.model.selector import MINE, Selector
from spooler.model.states import FAILURES, State
from spooler.model.status import Status
from spooler.model.target import RECENT
from spooler.model.text import printable

SWITCHES = {"as_json": "--json", "everything": "--all", "users": "--users", "disk": "--disk"}
"""The flag for each keyword of ``show``. typer takes them from here too."""
_FAILURES_SHOWN = 10


def needs_no_parser(words: Sequence[str]) -> bool:
    return all(word in (*SWITCHES.values(), MINE) for word in words if word.startswith("-"))


def run(spool: str | None, words: Sequence[str]) -> int:
    """Runs ``status`` with arguments that need no parser, and returns its exit code."""
    jobs = [word for word in words if not word.startswith("-")]
    switches = {name: flag in words for name, flag in SWITCHES.items()}
    try:
        show(SpoolClient(find_spool(spool), warn), jobs, Selector(mine=MINE in words), **switches)
    except BrokenPipeError:
        discard_stdout()
        return 1  # as typer has it
    return 0


def show(
    client: SpoolClient,
    jobs: Sequence[str],
    where: Selector,
    *,
    as_json: bool,
    everything: bool,
    users: bool,
    disk: bool,
) -> None:
    """Prints the queue, these jobs in full, or the table of users or of their folders."""
    everything = everything or bool(where)
    if users or disk:
        if jobs or everything or (disk and (users or as_json)):
            flag, exception = ("--users", " but --json") if users else ("--disk", "")
            raise SpoolError(f"{flag} takes no JOB and no other option{exception}")
        if users and as_json:
            print(json.dumps(users_json(client.send(api.Users()).users), indent=2))
        elif users:
            print(plain.users(client.send(api.Users()).users))
        else:
            print(plain.disk_use(client.send(api.Disk(), patience=None).users))
        return
    if jobs:
        found, more = client.matching(client.find(jobs), where), 0
    elif as_json or everything:
        has_ended = not where.states or any(State(state).is_final for state in where.states)
        found, more = client.listing(everything and has_ended, where), 0
    else:
        found, more = client.overview()
    if as_json:
        forecasts = client.forecasts(found)
        pasts = (history_of(client, job) if jobs and not job.tasks else None for job in found)
        shown = [status_json(job, past, forecasts.get(str(job.key))) for job, past in zip(found, pasts, strict=True)]
        print(json.dumps(shown, indent=2))
    elif jobs:
        live, forecasts = client.live_use(found), client.forecasts(found)
        print("\n\n".join(_details(client, job, live.get(str(job.key)), forecasts.get(str(job.key))) for job in found))
    else:
        _print_queue(client, found, more, is_whole=everything)


def _print_queue(client: SpoolClient, found: list[Status], more: int, is_whole: bool) -> None:
    """Prints the table of jobs, and below it what was left out and what holds up the spool."""
    if sys.stdout.isatty():
        from spooler.cli.views.styled import print_table

        print_table(found, client.is_shared, client.forecasts(found))
    else:
        print(plain.table(found, client.is_shared))
    if more:
        print(f"and {more} more that wait; --all shows them")
    if not is_whole and sum(job.state.is_final for job in found) >= RECENT:
        print(f"only the newest {RECENT} finished jobs are shown; see --all, or --state failed")
    for line in client.notices():
        print(printable(line))


def status_json(job: Status, history: JobHistory | None, ahead: api.JobForecast | None) -> dict[str, Any]:
    """Returns a job as ``status --json`` prints it, with its attempts if there is a history, and any forecast."""
    shown = job.to_json() | ({"attempts": [each.attempt_json() for each in history.attempts]} if history else {})
    if ahead:
        shown["forecast"] = {name: getattr(ahead, name) for name in ("start", "earliest", "latest", "end")}
    return shown


def users_json(users: Sequence[api.UserLoad]) -> list[dict[str, Any]]:
    """Returns the rows of ``status --users --json``, in the order in which the users are served."""
    total, in_order = sum(user.use for user in users), sorted(users, key=lambda user: user.use / user.weight)
    return [user.to_json() | {"share": user.use / total if total else 0.0} for user in in_order]


def _details(client: SpoolClient, job: Status, now: api.JobUse | None, ahead: api.JobForecast | None) -> str:
    folder = client.folder(job).path
    has_failures = FAILURES.intersection(job.tasks or ()) and not client.is_anothers(job)
    failed = client.some_tasks(job, FAILURES, _FAILURES_SHOWN) if has_failures else []
    calls = None
    if job.growing:
        from spooler.client.call_count import call_count  # other jobs do not pay for it

        calls = call_count(client, job)
    past = history_of(client, job)
    text = plain.details(job, folder if os.path.isdir(folder) else None, failed, past, now, ahead, calls)
    return f"{text}\n{plain.columns([('advice', advice)])}" if (advice := use_advice(client, job)) else text
