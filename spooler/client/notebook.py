"""Shows jobs and sweeps as HTML in a notebook. All of users' text is escaped, and nothing here waits for a job."""

import contextlib
import html
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from spooler.client.comparison.table import Table
from spooler.model.status import Status, seconds_of
from spooler.model.text import printable
from spooler.model.units import format_duration, plural

MOST_ROWS = 20
_MOST_COLUMNS, _LONGEST_CELL = 30, 100
_PATIENCE = 1.5


def of_jobs(jobs: Sequence[Status]) -> str:
    """Returns a table of the last jobs of a list."""
    rows = map(_cells, jobs[-MOST_ROWS:])
    left_out = f"the last {MOST_ROWS} of {len(jobs)} jobs" if len(jobs) > MOST_ROWS else "" if jobs else "no jobs"
    return _table(("id", "name", "user", "state", "submitted", "time", "reason"), rows, left_out)


def of_sweep(known: Status, steps: Callable[[], Iterator[tuple[Status, Table]]]) -> str:
    """Returns a sweep's line, and below it the last table that ``steps`` yields in good time.

    The steps ask the daemon and load results, either of which may hang, so they run in a thread that is not waited for.
    """
    found: list[tuple[Status, Table]] = []

    def collect() -> None:
        with contextlib.suppress(Exception):  # to_dataframe raises it
            for step in steps():
                found.append(step)

    thread = threading.Thread(target=collect, name="spooler-notebook", daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    if not found:
        return of_jobs([known]) + _note("the tasks cannot be shown at once; to_dataframe() has them, or says why not")
    sweep, table = found[-1]
    columns, rows = table.columns[:_MOST_COLUMNS], table.rows[:MOST_ROWS]
    is_whole = sum((sweep.tasks or {}).values()) <= len(table.rows) == len(rows) and len(columns) == len(table.columns)
    is_whole = is_whole and not sweep.growing  # no task has its unclaimed calls
    note = "" if is_whole else f"the first {plural(len(rows), 'row')}; to_dataframe() has the whole table"
    note = "the results are slow to load; to_dataframe() has them" if thread.is_alive() else note
    cells = ([column.text_of(row.get(column.name)) for column in columns] for row in rows)
    return of_jobs([sweep]) + _table((column.name for column in columns), cells, note)


def _cells(job: Status) -> Sequence[str]:
    submitted = job.submitted and time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds_of(job.submitted)))
    end = seconds_of(job.ended) if job.ended else time.time()
    ran = job.started and format_duration(max(0, end - seconds_of(job.started)))
    reason = ", ".join(f"{count} {state}" for state, count in (job.tasks or {}).items()) or job.reason
    return str(job.key) if job.id else job.drop, job.name, job.user, job.state, submitted or "", ran or "", reason


def _table(headings: Iterable[str], rows: Iterable[Iterable[str]], note: str) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    # The classes keep MathJax from reading dollar signs as formulas.
    table = f'<table class="tex2jax_ignore mathjax_ignore"><thead>{line("th", headings)}</thead><tbody>{body}</tbody>'
    return table + "</table>" + _note(note)


def _note(text: str) -> str:
    return text and f"<p><small>{_escaped(text)}</small></p>"


def _escaped(text: str) -> str:
    return html.escape(printable(text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 1] + "…"))
