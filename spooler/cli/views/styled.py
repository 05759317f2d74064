"""Draws the table of jobs for a terminal, with rich.

Users' text is always wrapped in ``Text``, so that rich reads no markup in it.
"""

from collections.abc import Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from spooler.cli import forecast
from spooler.cli.views import plain
from spooler.model import api
from spooler.model.states import FAILURES, ReasonCode, State
from spooler.model.status import Status

_COLOURS = {
    State.RUNNING: "cyan",
    State.COMPLETED: "green",
    State.QUEUED: "yellow",
    State.HELD: "magenta",
    **dict.fromkeys((*FAILURES, State.REJECTED), "red"),
}
_LEAST_NAME, _LEAST_REASON, _ROOM_FOR_REASON, _MOST_USER = 12, 26, 34, 10


def bar(parts: Sequence[tuple[float, str]], total: float, width: int) -> Text:
    """Returns a bar with a segment for each (amount, style). An amount above zero gets at least one cell."""
    text, filled = Text(), 0.0
    for amount, style in parts:
        filled += amount
        cells = max(int(width * filled / (total or 1)) - len(text), bool(amount))
        text.append("━" * min(cells, width - len(text)), style)
    return text.append("─" * (width - len(text)), "dim")


def cells(job: Status, now: api.JobUse | None = None) -> dict[str, Text]:
    """Returns a job's row in the table, with its state in colour and a bar for a running sweep."""
    found = {heading: Text(value) for heading, value in plain.cells(job, now).items()}
    found["STATE"].stylize(_COLOURS.get(job.state, "dim"))
    if job.state is State.RUNNING and job.reason_code == ReasonCode.GPU_IDLE:
        found["REASON"].stylize("yellow")
    if job.tasks and job.started and not job.state.is_final:
        completed = job.tasks.get(State.COMPLETED, 0)
        parts = [(plain.ended_tasks(job) - completed, "red"), (completed, "green")]
        found["REASON"] = Text.assemble(bar(parts, sum(job.tasks.values()), 6), " ", found["REASON"])
    return found


def print_table(jobs: Sequence[Status], with_users: bool, forecasts: Mapping[str, api.JobForecast]) -> None:
    """Prints a line for each job, fitted to the terminal's width.

    To make room for the reasons, it cuts long names and leaves out the columns in which every job has the default.
    If that is not enough, it leaves out the forecasts.
    """
    console, rows = Console(highlight=False), list(map(cells, jobs))
    for job, row in zip(jobs, rows, strict=True):
        row["LIKELY"] = Text(forecast.in_brief(forecasts.get(str(job.key))))
    idle = {"MEM": "-", "GPUS": "-", "CPUS": "1", "LIKELY": "-"}
    *first, last = plain.headings(with_users)
    headings = [
        heading
        for heading in (*first, "LIKELY", last)
        if heading not in idle or any(row[heading].plain not in (idle[heading], "-") for row in rows)
    ]
    widths = {h: max(map(cell_len, (h, *(row[h].plain for row in rows)))) for h in headings}
    if with_users:
        widths["USER"] = min(widths["USER"], _MOST_USER)
    room = console.width - sum(width + 2 for heading, width in widths.items() if heading not in ("NAME", "REASON")) - 2
    if "LIKELY" in widths and room < min(widths["NAME"], _LEAST_NAME) + min(widths["REASON"], _LEAST_REASON):
        headings.remove("LIKELY")
        room += widths["LIKELY"] + 2
    widths["NAME"] = min(widths["NAME"], max(_LEAST_NAME, room - min(widths["REASON"], _ROOM_FOR_REASON)))
    widths["REASON"] = min(widths["REASON"], max(len("REASON"), room - widths["NAME"]))
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="bold")
    for heading in headings:
        justify = "right" if heading in ("ID", "CPUS", "MEM", "GPUS", "TIME") else "left"
        table.add_column(heading, width=widths[heading], no_wrap=True, justify=justify)  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(row[heading] for heading in headings))
    console.print(table)
