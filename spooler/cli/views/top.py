"""Shows the machine, the queue and one job's log as they change, for ``spoolctl top``."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import psutil
from rich.console import Console
from rich.text import Text
from textual import events, work
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.widgets import DataTable, Log, Static

from spooler.cli.views import meters, plain, styled, top_actions, use
from spooler.cli.views.top_actions import Action
from spooler.client import output
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError, explain
from spooler.model.states import FAILURES, State
from spooler.model.status import Status
from spooler.model.text import printable

_EVERY = 1.0
_MOST_JOBS, _TASKS_OF_A_SWEEP, _LOG_BYTES = 300, 8, 16 << 10
_ORDER = {State.RUNNING: 0, State.QUEUED: 1, State.HELD: 2, State.INCOMPLETE: 3}
_MOST_NAME, _MOST_NAME_IF_NARROW, _NARROW = 20, 12, 80
_LEAST_LOG_LINES, _LEAST_TABLE_LINES = 3, 4
_ACTIONS = {"k": top_actions.kill, "h": top_actions.hold_or_release, "r": top_actions.retry}
_KEYS = {"↑↓": "choose", "k": "kill", "h": "hold/release", "r": "retry", "tab": "queue/log", "q": "quit"}


@dataclass(frozen=True)
class _View:
    """What one refresh shows, apart from the log: the meters, the notices, and the rows of the table."""

    meters: list[meters.Meter]
    notices: list[str]
    jobs: list[Status]
    live: Mapping[str, api.JobUse]

    def machine(self, width: int, most_lines: int) -> Text:
        notices = (Text(printable(notice), "yellow") for notice in self.notices)
        return Text("\n").join([*meters.drawn(self.meters, width, most_lines), *notices])


def top(client: SpoolClient) -> None:
    """Runs the live view. If stdin or stdout is not a terminal, it prints the view once."""
    client.warn = lambda _: None  # the view says itself that the daemon is down
    if sys.stdout.isatty() and sys.stdin.isatty():
        psutil.cpu_percent()
        Top(client).run()
    else:
        view = _read_view(client, psutil.cpu_percent(0.2))
        Console(width=200).print(view.machine(200, len(view.meters)))
        print(plain.table(view.jobs, client.is_shared, view.live))


def _read_view(client: SpoolClient, cpu_percent: float) -> _View:
    found, jobs = client.overview()[0], []
    for job in sorted(found, key=lambda job: (_ORDER.get(job.state, 9), -job.id if job.state.is_final else job.id)):
        jobs.append(job)
        if job.tasks and job.state is State.RUNNING and not client.is_anothers(job):
            jobs += client.some_tasks(job, [State.RUNNING], _TASKS_OF_A_SWEEP)
    try:
        load = client.send(api.Load())
        by_meters = {card.note for card in load.cards}
        notices = [line for line in client.notices() if line not in by_meters]
    except SpoolError:
        load, notices = None, ["the daemon is not running; going by its files, which may be out of date"]
    return _View(meters.meters_of(load, cpu_percent), notices, jobs[:_MOST_JOBS], client.live_use(jobs))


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
    DataTable { overflow-x: hidden; scrollbar-size-vertical: 1; }
    #title { height: 1; background: $panel; }
    Log { height: 1fr; overflow-x: hidden; scrollbar-size-vertical: 1; }
    #foot { dock: bottom; height: auto; max-height: 6; background: $panel; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [("q,ctrl+c", "quit")]
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, client: SpoolClient) -> None:
        super().__init__()
        self._client = client
        self._view: _View | None = None
        self._jobs: list[Status] = []
        self._lines: list[str] = []
        self._is_fetching = False
        self._unconfirmed: tuple[Action, Status] | None = None

    def compose(self) -> ComposeResult:
        yield Static(id="machine")
        yield DataTable(cursor_type="row", cursor_foreground_priority="renderable")
        yield Static(id="title")
        yield Log()
        yield Static(id="foot")

    def on_mount(self) -> None:
        self.query_one(DataTable).add_columns(*plain.headings(self._client.is_shared))
        self._say("")
        self._tick()
        self.set_interval(_EVERY, self._tick)

    def on_data_table_row_highlighted(self) -> None:
        self._tick()

    def on_resize(self) -> None:
        self.call_after_refresh(self._lay_out)

    def on_descendant_focus(self) -> None:
        self._lay_out()

    def on_key(self, event: events.Key) -> None:
        """Takes the answer to a question, or acts on the chosen job. Any key clears the last message."""
        unconfirmed, self._unconfirmed = self._unconfirmed, None
        self._say("")
        if unconfirmed:
            event.prevent_default()
            if event.key in ("y", "Y"):
                self._act(*unconfirmed)
        elif (action := _ACTIONS.get(event.key)) and (job := self._chosen()):
            try:
                question = top_actions.question_before(action, job, self._client.is_anothers(job))
            except SpoolError as error:
                self._say(str(error), "red")
                return
            if question:
                self._say(f"{question} [y/N]", "yellow")
                self._unconfirmed = action, job
            else:
                self._act(action, job)

    @work(thread=True)
    def _act(self, action: Action, job: Status) -> None:
        try:
            message, colour = top_actions.carry_out(action, self._client, job), "green"
        except (SpoolError, OSError) as error:
            message, colour = explain(error), "red"
        with contextlib.suppress(RuntimeError):  # it has quit meanwhile
            self.call_from_thread(self._say, message, colour)
            self.call_from_thread(self._tick)

    def _say(self, message: str, colour: str = "") -> None:
        """Shows the keys, with a message above them. A question that waits for its answer stays."""
        if not self._unconfirmed:
            keys = Text("  ").join(Text.assemble((key, "bold"), f" {does}") for key, does in _KEYS.items())
            said = [Text(printable(message), f"bold {colour}")] if message else []
            self.query_one("#foot", Static).update(Text("\n").join([*said, keys]))

    def _chosen(self) -> Status | None:
        return next(iter(self._jobs[self.query_one(DataTable).cursor_row :]), None)

    def _tick(self) -> None:
        if not self._is_fetching:
            self._is_fetching = True
            self._fetch(self._chosen())

    @work(thread=True)
    def _fetch(self, chosen: Status | None) -> None:
        view, title, lines, asked = None, "", list[str](), chosen
        try:
            view = _read_view(self._client, psutil.cpu_percent())
            chosen = chosen or next(iter(view.jobs), None)
            if chosen:
                chosen = _same(chosen, view.jobs) or _refreshed(self._client, chosen)
                title, lines = _log_of(self._client, chosen, view.live)
        except (SpoolError, OSError) as error:
            title = printable(explain(error))
        with contextlib.suppress(RuntimeError):  # it has quit meanwhile
            self.call_from_thread(self._show, view, asked, chosen, title, lines)

    def _show(
        self, view: _View | None, asked: Status | None, logged: Status | None, title: str, lines: list[str]
    ) -> None:
        """Shows what was fetched. ``asked`` was chosen when the fetch began, and ``logged`` is that job now."""
        self._is_fetching = False
        if view:
            self._view = view
            self._fill(view.jobs, view.live, logged if _same(self._chosen(), [asked] if asked else []) else None)
            self._lay_out()
        self.query_one("#title", Static).update(Text(title, no_wrap=True))
        if lines != self._lines:
            self._lines, log = lines, self.query_one(Log)
            at_end, offset = log.is_vertical_scroll_end, log.scroll_y
            log.clear().write_lines(lines, scroll_end=at_end)
            if not at_end:
                log.scroll_to(y=offset, animate=False)
        if view and (chosen := self._chosen()) and not _same(logged, [chosen]):
            self._tick()

    def _lay_out(self) -> None:
        """Draws the meters, and gives the table the lines that it needs, as long as the log has a few.

        While the log has the focus, it gets most of the room.
        """
        if not self._view:
            return
        (width, height), table, log = self.size, self.query_one(DataTable), self.query_one(Log)
        machine = self._view.machine(width, height // 6)
        self.query_one("#machine", Static).update(machine)
        room = height - len(machine.wrap(self.console, width)) - 2 - max(_LEAST_LOG_LINES, height // 6 - 1)
        lines = min(len(self._jobs) + 1, _LEAST_TABLE_LINES if log.has_focus else max(room, _LEAST_TABLE_LINES))
        if not table.styles.height or table.styles.height.value != lines:
            table.styles.height, table.styles.max_height = lines, lines
            self.call_after_refresh(self._show_cursor)
            log.scroll_end(animate=False)

    def _show_cursor(self) -> None:
        table = self.query_one(DataTable)
        row, shown = table.cursor_row, max(1, table.size.height - 1)
        table.scroll_to(y=min(row, max(table.scroll_y, row - shown + 1)), animate=False, immediate=True)

    def _fill(self, jobs: list[Status], live: Mapping[str, api.JobUse], refreshed: Status | None) -> None:
        """Replaces the rows of the table. The cursor stays with its job, wherever that has moved.

        A chosen job that has left the listing keeps its row, as ``refreshed`` has it, or a key would act on another.
        """
        table: DataTable[Text] = self.query_one(DataTable)
        before, row, offset = self._chosen(), table.cursor_row, table.scroll_y
        chosen = _same(refreshed or before, jobs) or refreshed or before
        self._jobs = jobs if not chosen or chosen in jobs else [*jobs[:row], chosen, *jobs[row:]]
        most_name = _MOST_NAME_IF_NARROW if self.size.width <= _NARROW else _MOST_NAME
        with table.prevent(DataTable.RowHighlighted):
            table.clear()
            for cells in (styled.cells(job, live.get(str(job.key))) for job in self._jobs):
                cells["NAME"].truncate(most_name, overflow="ellipsis")
                table.add_row(*(cells[heading] for heading in plain.headings(self._client.is_shared)))
            table.scroll_to(y=offset, animate=False, immediate=True)
            table.move_cursor(row=self._jobs.index(chosen) if chosen else 0, scroll=False)
        if table.cursor_row != row:
            self.call_after_refresh(self._show_cursor)


def _refreshed(client: SpoolClient, job: Status) -> Status:
    """Returns the status of a job that is not listed, or of the job that one's own drop became."""
    return job if not job.id and client.is_anothers(job) else client.refresh(job)


def _same(job: Status | None, jobs: Sequence[Status]) -> Status | None:
    """Returns the newer status of this job from the list, or None."""
    identity = job and (job.key, job.drop, job.user)
    return next((other for other in jobs if (other.key, other.drop, other.user) == identity), None)
