"""Draws the curves in jobs' metrics.csv files, for ``spoolctl plot``."""

import itertools
import math
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import plotext
from rich.console import Console
from rich.text import Text

from spooler.cli.terminal import warn
from spooler.cli.views import plain
from spooler.client.job_metrics import MetricsReader, Points, thinned
from spooler.client.output import check_is_own, folder_of
from spooler.client.result_rows import rows_of
from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError, quote, suggest
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.text import printable

_MOST_CURVES = 100

_COLOURS = (33, 208, 34, 160, 135, 130, 205, 244, 142, 44)  # of the 256, those that show on dark and on light
_SYMBOLS = "*o+x#@%=~^"
_HEIGHT, _POINTS_TO_A_COLUMN = 22, 4
_AXIS_WIDTH = 10


@dataclass(frozen=True)
class _Run:
    """The metrics that one job, task or call has logged, with its label in the legend."""

    label: str
    columns: dict[str, Points]


def plot(client: SpoolClient, jobs: Sequence[Status], wanted: Sequence[str], log: bool) -> None:
    """Draws a chart for each wanted metric, or else for loss or the first metric."""
    reader = MetricsReader(client)
    runs = [run for job in jobs for run in _runs(client, job, reader)]
    for note in reader.notes():
        warn(note)
    if not (names := list(dict.fromkeys(name for run in runs for name in run.columns))):
        whose = plain.label(jobs[0]) if len(jobs) == 1 else "these jobs"
        raise SpoolError(f"no metrics were logged by {whose}; a job logs them with spooler.current.log_metrics")
    if unknown := [name for name in wanted if name not in names]:
        raise SpoolError(f"there is no metric {quote(unknown[0])}; {suggest(unknown[0], names)}")
    chosen = wanted or ["loss" if "loss" in names else names[0]]
    for name in chosen:
        _draw(name, [(run.label, run.columns[name]) for run in runs if name in run.columns], log)
    if not wanted and len(names) > 1:
        warn(f"--metric draws the others: {', '.join(name for name in names if name not in chosen)}")


def _runs(client: SpoolClient, job: Status, reader: MetricsReader) -> Iterator[_Run]:
    check_is_own(client, job)
    if not job.id or (job.task is not None and not job.started and job.attempt == 1):
        return
    folder_of(client, job)  # raises if it is gone, which would otherwise pass for a lack of metrics
    parts = client.some_tasks(job, list(State), _MOST_CURVES + 1) if job.tasks else [job]
    found = 0
    for row in rows_of(client, job, "none", parts):
        if columns := reader.read(row):
            if (found := found + 1) > _MOST_CURVES:
                break
            inputs = " ".join(f"{name}={value}" for name, value in row.inputs.items())
            yield _Run(printable(f"{row.job.key} {inputs or job.name}"), columns)
    if max(found, len(parts)) > _MOST_CURVES:
        warn(f"only the first {_MOST_CURVES} curves of {plain.label(job)} are drawn; name others as ID.TASK")


def _draw(name: str, curves: Sequence[tuple[str, Points]], log: bool) -> None:
    """Draws one metric's chart and legend. Without colours, each curve has a symbol of its own."""
    console, (width, lines) = Console(highlight=False), shutil.get_terminal_size()
    has_colour = sys.stdout.isatty() and not console.no_color and console.color_system is not None
    figure, legend, levels, steps = plotext.figure, [], set[float](), set[float]()
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, max(12, min(_HEIGHT, lines - min(len(curves), 8) - 3)))
    figure.theme("simple")
    for index, (label, points) in enumerate(curves):
        colour, symbol = _COLOURS[index % len(_COLOURS)], _SYMBOLS[index % len(_SYMBOLS)]
        is_dotted = has_colour or len(curves) == 1
        marker = plotext.marker("braille" if is_dotted else symbol, plotext.pixel(foreground=colour))
        shown = [(x, y) for x, y in points if abs(x) < 1e300 and abs(y) < 1e300 and (y > 0 or not log)]
        shown = [(x, math.log10(y)) for x, y in shown] if log else shown  # plotext's log scale labels small values 0
        if shown := thinned(shown, width * _POINTS_TO_A_COLUMN):
            levels.update(y for _, y in shown)
            steps.update(x for x, _ in shown)
            figure.draw(figure.signal(*map(list, zip(*shown, strict=True)), marker=marker).lines())
        step, last = points[-1]
        mark = Text("━━" if is_dotted else symbol * 2, f"color({colour})")
        legend.append(Text.assemble(mark, f" {label[: max(20, width - 32)]}", (f"  {last:.4g} at step {step}", "dim")))
    console.print(Text(name, "bold"))
    if levels:
        if log:
            low, high = min(levels), max(levels)
            powers = sorted({low + (high - low) * part / 4 for part in range(4)} | {high})
            figure.ruler("y").ticks(powers, [f"{10**power:.4g}" for power in powers])
        if ticks := _whole_ticks(min(steps), max(steps), width):
            figure.ruler("x").ticks(ticks, list(map(str, ticks)))
        print(figure.build().string(colorless=not has_colour).rstrip("\n"))
    for line in legend:
        console.print(line, soft_wrap=True)


def _whole_ticks(first: float, last: float, width: int) -> list[int]:
    """Returns as many steps as have room for a label, at a distance of 1, 2 or 5 times a power of ten."""
    low, high = math.ceil(first), math.floor(last)
    most = max(2, (width - _AXIS_WIDTH) // (max(len(str(low)), len(str(high))) + 5))
    distances = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    distance: int = next(each for each in distances if (high - low) // each < most)
    return list(range(low + -low % distance, high + 1, distance))
