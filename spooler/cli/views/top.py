"""Shows the machine, the queue and one job's log as they change, for ``spoolctl top``."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import psutil
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.widgets import DataTable, Footer, Log, Static

from spooler.cli.views import plain, styled, use
from spooler.client import output
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError, explain
from spooler.model.states import FAILURES, State
from spooler.model.status import Status
from spooler.model.text import printable
from spooler.model.units import format_size

_EVERY = 1.0
_MOST_JOBS, _TASKS_OF_A_SWEEP, _LOG_BYTES = 300, 8, 16 << 10
_ORDER = {State.RUNNING: 0, State.QUEUED: 1, State.HELD: 2, State.INCOMPLETE: 3}
_MOST_NAME, _MOST_NAME_IF_NARROW, _NARROW = 20, 12, 80


@dataclass(frozen=True)
class _View:
    """What one refresh shows, apart from the log: the gauges with the notices, and the rows of the table."""

    machine: Group
    jobs: list[Status]
    live: Mapping[str, api.JobUse]


def top(client: SpoolClient) -> None:
    """Runs the live view. If stdin or stdout is not a terminal, it prints the view once."""
    client.warn = lambda _: None  # the view says itself that the daemon is down
    if sys.stdout.isatty() and sys.stdin.isatty():
        psutil.cpu_percent()
        Top(client).run()
    else:
        view = _read_view(client, psutil.cpu_percent(0.2))
        Console(width=200).print(view.machine)
        print(plain.table(view.jobs, client.is_shared, view.live))


def _read_view(client: SpoolClient, cpu_percent: float) -> _View:
    found, jobs = client.overview()[0], []
    for job in sorted(found, key=lambda job: (_ORDER.get(job.state, 9), -job.id if job.state.is_final else job.id)):
        jobs.append(job)
        if job.tasks and job.state is State.RUNNING and not client.is_anothers(job):
            jobs += client.some_tasks(job, [State.RUNNING], _TASKS_OF_A_SWEEP)
    try:
        load = client.send(api.Load())
        by_gauges = {card.note for card in load.cards}
        notices = [line for line in client.notices() if line not in by_gauges]
    except SpoolError:
        load, notices = None, ["the daemon is not running; going by its files, which may be out of date"]
    machine = Group(_gauges(load, cpu_percent), *(Text(printable(notice), "yellow") for notice in notices))
    return _View(machine, jobs[:_MOST_JOBS], client.live_use(jobs))


def _gauges(load: api.MachineLoad | None, cpu_percent: float) -> Table:
    memory, table = psutil.virtual_memory(), Table.grid(padding=(0, 1))
    for _ in range(3):
        table.add_column(no_wrap=True)

    def add(label: str, used: float, total: float, words: Sequence[object]) -> None:
        text = Text(printable(", ".join(str(part) for part in words if part)))
        if sys.stdout.isatty() and Console().width <= _NARROW:
            text.truncate(52, overflow="ellipsis")
        table.add_row(Text(label, "bold"), styled.bar([(used, "cyan")], total, 20), text)

    add("CPUs", cpu_percent, 100, [f"{cpu_percent:.0f}% busy", load and "{} of {} booked".format(*load.cpus)])
    booked = load and "{} of {} booked".format(*map(format_size, load.mem))
    used = memory.total - memory.available
    add("Memory", used, memory.total, [f"{format_size(used)} of {format_size(memory.total)} used", booked])
    for card in load.cards if load else ():
        size = card.used is not None and card.mem and f"{format_size(card.used)} of {format_size(card.mem)}"
        jobs = card.jobs and plain.listed("job", card.jobs)
        state = (card.note or "").removeprefix(f"GPU {card.index} is ") or jobs or "free"
        busy = card.busy is not None and f"{card.busy}% busy"
        add(f"GPU {card.index}", card.used or 0, card.mem or 0, [busy, size, state, card.name])
    return table


def _log_of(client: SpoolClient, job: Status, live: Mapping[str, api.JobUse]) -> tuple[str, list[str]]:
    """Returns a title and the last lines of a job's logs. The title has the use, for which a row may lack the room.

    For a sweep they are those of one task: a running one, or else one that failed, or else any.
    """
    for states in ([State.RUNNING], FAILURES, list(State)) if job.tasks else ():
        if tasks := client.some_tasks(job, states, 1):
            job = tasks[0]
            break
    lines: list[str] = []
    for name, text in output.tails(client, job, _LOG_BYTES) if job.started and not job.tasks else ():
        if lines:
            lines.append(f"── {name} ──")
        # A progress bar redraws its line after a carriage return.
        lines += [printable(line.rstrip("\r").rpartition("\r")[2].expandtabs()) for line in text.split("\n")]
    now = live.get(str(job.key))
    return plain.outcome(job) + (f"; {use.in_brief(now)}" if now else ""), lines


class Top(App[None]):
    """The full-screen application. It fetches in a thread, so that a slow daemon does not hold up the keys."""

    CSS = """
    #machine { height: auto; }
    DataTable { height: 1fr; margin-top: 1; overflow-x: hidden; }
    #title { height: 1; background: $panel; }
    Log { height: 1fr; overflow-x: hidden; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [("q,ctrl+c", "quit", "quit"), ("tab", "focus_next", "queue or log")]
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, client: SpoolClient) -> None:
        super().__init__()
        self._client = client
        self._jobs: list[Status] = []
        self._lines: list[str] = []
        self._is_fetching = False

    def compose(self) -> ComposeResult:
        yield Static(id="machine")
        yield DataTable(cursor_type="row", cursor_foreground_priority="renderable")
        yield Static(id="title")
        yield Log()
        yield Footer()

    def on_mount(self) -> None:
        self.query_one(DataTable).add_columns(*plain.headings(self._client.is_shared))
        self._tick()
        self.set_interval(_EVERY, self._tick)

    def on_data_table_row_highlighted(self) -> None:
        self._tick()

    def _chosen(self) -> Status | None:
        return next(iter(self._jobs[self.query_one(DataTable).cursor_row :]), None)

    def _tick(self) -> None:
        if not self._is_fetching:
            self._is_fetching = True
            self._fetch(self._chosen())

    @work(thread=True)
    def _fetch(self, chosen: Status | None) -> None:
        view, title, lines = None, "", list[str]()
        try:
            view = _read_view(self._client, psutil.cpu_percent())
            if chosen := _same(chosen, view.jobs) or next(iter(view.jobs), None):
                title, lines = _log_of(self._client, chosen, view.live)
        except (SpoolError, OSError) as error:
            title = printable(explain(error))
        with contextlib.suppress(RuntimeError):  # it has quit meanwhile
            self.call_from_thread(self._show, view, chosen, title, lines)

    def _show(self, view: _View | None, logged: Status | None, title: str, lines: list[str]) -> None:
        self._is_fetching = False
        if view:
            self.query_one("#machine", Static).update(view.machine)
            self._fill(view.jobs, view.live)
        self.query_one("#title", Static).update(Text(title, no_wrap=True))
        if lines != self._lines:
            self._lines, log = lines, self.query_one(Log)
            at_end, offset = log.is_vertical_scroll_end, log.scroll_y
            log.clear().write_lines(lines, scroll_end=at_end)
            if not at_end:
                log.scroll_to(y=offset, animate=False)
        if view and (chosen := self._chosen()) and not _same(logged, [chosen]):
            self._tick()

    def _fill(self, jobs: list[Status], live: Mapping[str, api.JobUse]) -> None:
        """Replaces the rows of the table. The cursor stays with its job, wherever that has moved."""
        table: DataTable[Text] = self.query_one(DataTable)
        chosen, offset = _same(self._chosen(), jobs), table.scroll_y
        row, self._jobs = jobs.index(chosen) if chosen else table.cursor_row, jobs
        most_name = _MOST_NAME_IF_NARROW if self.size.width <= _NARROW else _MOST_NAME
        with table.prevent(DataTable.RowHighlighted):
            table.clear()
            for cells in (styled.cells(job, live.get(str(job.key))) for job in jobs):
                cells["NAME"].truncate(most_name, overflow="ellipsis")
                table.add_row(*(cells[heading] for heading in plain.headings(self._client.is_shared)))
            table.scroll_to(y=offset, animate=False, immediate=True)
            table.move_cursor(row=row, scroll=False)


def _same(job: Status | None, jobs: Sequence[Status]) -> Status | None:
    """Returns the newer status of this job from the list, or None."""
    return next((other for other in jobs if job and (other.key, other.drop) == (job.key, job.drop)), None)
