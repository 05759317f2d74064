"""Draws the table of jobs for a terminal, with rich.

Users' text is always wrapped in ``Text``, so that rich reads no markup in it.
"""

from collections.abc import Mapping, Sequence
from datetime import date, datetime

from rich.console import Console
from rich.text import Text

from spooler.cli import forecast
from spooler.cli.views import plain
from spooler.cli.views.grid import print_grid, widths_of
from spooler.model import api
from spooler.model.states import FAILURES, ReasonCode, State
from spooler.model.status import Status, seconds_of

_COLOURS = {
    State.RUNNING: "cyan",
    State.COMPLETED: "green",
    State.QUEUED: "yellow",
    State.HELD: "magenta",
    **dict.fromkeys((*FAILURES, State.REJECTED), "red"),
}
_DEFAULTS = {"MEM": "-", "GPUS": "-", "CPUS": "1", "LIKELY": "-"}
_LEAST_NAME, _LEAST_REASON, _ROOM_FOR_REASON, _MOST_USER = 12, 27, 34, 10


def bar(parts: Sequence[tuple[float, str]], total: float, width: int) -> Text:
    """Returns a bar with a segment for each (amount, style). An amount above zero gets at least one cell."""
    text, filled = Text(), 0.0
    for amount, style in parts:
        filled += amount
        cells = max(int(width * filled / (total or 1)) - len(text), bool(amount))
        text.append("━" * min(cells, width - len(text)), style)
    return text.append("─" * (width - len(text)), "dim")


def state_cell(state: State) -> Text:
    return Text.assemble((state.value, _COLOURS.get(state, "dim")))


def cells(job: Status, now: api.JobUse | None = None) -> dict[str, Text]:
    """Returns a job's row in the table, with its state in colour and a bar for a running sweep."""
    found = {heading: Text(value) for heading, value in plain.cells(job, now).items()}
    found["STATE"] = state_cell(job.state)
    if job.state is State.RUNNING and job.reason_code == ReasonCode.GPU_IDLE:
        found["REASON"].stylize("yellow")
    if job.tasks and job.started and not job.state.is_final and not job.growing:
        completed = job.tasks.get(State.COMPLETED, 0)
        parts = [(plain.ended_tasks(job) - completed, "red"), (completed, "green")]
        found["REASON"] = Text.assemble(bar(parts, sum(job.tasks.values()), 6), " ", found["REASON"])
    return found


def print_table(jobs: Sequence[Status], with_users: bool, forecasts: Mapping[str, api.JobForecast]) -> None:
    """Prints the jobs that have ended, and then in a table of their own the waiting and last the running ones.

    So the live jobs stand just above the prompt, however many others there are.
    """
    console = Console(highlight=False)
    ended = [job for job in jobs if job.state.is_final]
    live = sorted((job for job in jobs if not job.state.is_final), key=lambda job: job.state is State.RUNNING)
    if ended:
        _print_fitted(console, ended, with_users, forecasts, spare=("CPUS", "MEM", "GPUS"))
    if ended and live:
        console.print()
    if live or not ended:
        is_all_today = all(_submitted(job).date() == date.today() for job in live)
        spare = ("SUBMITTED", "LIKELY") if is_all_today else ("LIKELY", "SUBMITTED")
        _print_fitted(console, live, with_users, forecasts, spare)


def _print_fitted(
    console: Console,
    jobs: Sequence[Status],
    with_users: bool,
    forecasts: Mapping[str, api.JobForecast],
    spare: Sequence[str],
) -> None:
    """Prints a line for each job, without the columns in which every job has the default.

    While the names and reasons lack room, it shortens the dates, narrows the gaps, and then leaves out each of the
    ``spare`` columns in turn.
    """
    rows = list(map(cells, jobs))
    for job, row in zip(jobs, rows, strict=True):
        row["LIKELY"] = Text(forecast.in_brief(forecasts.get(str(job.key))))
        row["SUBMITTED"] = Text(_long_date(_submitted(job)) if job.submitted else "-")
    *first, run_time, reason = plain.headings(with_users)
    headings = [
        heading
        for heading in (*first, "SUBMITTED", run_time, "LIKELY", reason)
        if heading not in _DEFAULTS or any(row[heading].plain not in (_DEFAULTS[heading], "-") for row in rows)
    ]
    widths, gap = widths_of(headings, rows), 2
    if with_users:
        widths["USER"] = min(widths["USER"], _MOST_USER)

    def room() -> int:
        """Returns the width that is left for the name and the reason together."""
        return console.width + gap + widths["NAME"] + widths["REASON"] - sum(width + gap for width in widths.values())

    if room() < widths["NAME"] + widths["REASON"]:
        for job, row in zip(jobs, rows, strict=True):
            row["SUBMITTED"] = Text(_short_date(_submitted(job)) if job.submitted else "-")
        widths |= widths_of(["SUBMITTED"], rows)
    least = min(widths["NAME"], _LEAST_NAME) + min(widths["REASON"], _LEAST_REASON)
    gap = 1 if room() < least else gap
    for heading in spare:
        if room() < least:
            widths.pop(heading, None)
    both = room()
    widths["NAME"] = min(widths["NAME"], max(_LEAST_NAME, both - min(widths["REASON"], _ROOM_FOR_REASON)))
    widths["REASON"] = min(widths["REASON"], max(len("REASON"), both - widths["NAME"]))
    print_grid(console, widths, rows, ("ID", "CPUS", "MEM", "GPUS", "TIME"), gap)


def _submitted(job: Status) -> datetime:
    """Returns the local time at which a job was submitted. For a drop that is now."""
    return datetime.fromtimestamp(seconds_of(job.submitted)) if job.submitted else datetime.now()


def _long_date(when: datetime) -> str:
    return when.strftime("%a %b %d %H:%M" if when.year == date.today().year else "%Y-%m-%d %H:%M")


def _short_date(when: datetime) -> str:
    """Returns the weekday and the time for today and the six days before it, and otherwise the day."""
    if 0 <= (date.today() - when.date()).days < 7:
        return when.strftime("%a %H:%M")
    return when.strftime("%b %d" if when.year == date.today().year else "%Y-%m-%d")
