"""Makes the table with a row for each run: its inputs, its state, its result, and its final and best metrics."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from spooler.client.comparison.direction import higher_is_better
from spooler.client.comparison.table import Column, Role, Table, free_name, is_number
from spooler.client.job_metrics import Points
from spooler.client.result_rows import Row

_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?", re.ASCII | re.IGNORECASE)
_MEASUREMENT = re.compile(r"[-+]?(nan|inf|infinity|\d+\.\d*(e[-+]?\d+)?|\d+e[-+]\d+)", re.ASCII | re.IGNORECASE)
"""What only a printed float looks like, and no id. As text, a diverged run would drop out of its mean."""
_NOT_FINITE = ("nan", "inf", "-inf")
_DEEPEST = 3
_SUFFIXES = ("", ".min", ".max", ".step", ".min.step", ".max.step")


class _Builder:
    """Adds columns to a table's rows, each under a name that no other has."""

    def __init__(self, count: int) -> None:
        self.rows: list[dict[str, Any]] = [{} for _ in range(count)]
        self.taken = {"task", "state", "error"}

    def add(self, column: Column, values: Iterable[tuple[int, Any]], prefix: str | None = None) -> Column:
        """Takes the column's values by the row's index. With no ``prefix``, its name must have been set aside."""
        column = replace(column, name=free_name(column.name, prefix, self.taken)) if prefix else column
        for index, value in values:
            if value is not None:
                self.rows[index][column.name] = value
        return column


def table_of(rows: Sequence[Row], metrics_of: Callable[[Row], Mapping[str, Points]]) -> Table:
    """Returns every column that there could be. ``Table.choosing`` then keeps some."""
    table, columns = _Builder(len(rows)), []
    if any(row.job.task is not None for row in rows):
        columns.append(table.add(Column("task", Role.NUMBER), enumerate(row.job.task for row in rows)))
    for name, given in _by_name(row.inputs for row in rows).items():
        spelling = _as_numbers(given.values()) if rows[0].job.kind != "function" else {}
        numbers = {text: number for number, text in spelling.items()}
        values = {index: numbers[text] for index, text in given.items()} if numbers else given
        columns.append(table.add(Column(name, Role.INPUT, spelling=spelling), values.items(), "inputs"))
    columns.append(table.add(Column("state", Role.STATE), enumerate(row.state.value for row in rows)))
    if any(row.job.attempt > 1 for row in rows):
        columns.append(table.add(Column("attempt", Role.STATE), enumerate(row.job.attempt for row in rows), "job"))
    metrics = list(_add_metrics(table, ({name: _summary(at) for name, at in metrics_of(row).items()} for row in rows)))
    numeric: list[Column] = []
    other: list[Column] = []
    for name, values in _by_name(dict(_flat("", _result_of(row))) for row in rows).items():
        column = table.add(Column(name, Role.VALUE, higher_is_better(name)), values.items(), "result")
        (numeric if any(map(is_number, values.values())) else other).append(column)
    columns += [*numeric, *metrics, *other]
    errors = [row.error if row.state.is_final else None for row in rows]
    if any(errors):
        columns.append(table.add(Column("error", Role.ERROR), enumerate(errors)))
    return Table(columns, table.rows)


def _by_name(records: Iterable[Mapping[str, Any]]) -> dict[str, dict[int, Any]]:
    """Turns a record for each row into each name's values, by the row's index."""
    found: dict[str, dict[int, Any]] = {}
    for index, record in enumerate(records):
        for name, value in record.items():
            found.setdefault(name, {})[index] = value
    return found


def _as_numbers(texts: Iterable[str]) -> dict[float, str]:
    """Returns the number for each of an input's texts, or nothing if one is no number or two are the same number."""
    distinct = set(texts)
    spelling = {number: text for text in distinct if (number := _number_in(text)) is not None}
    return spelling if len(spelling) == len(distinct) else {}


def _number_in(text: str) -> float | None:
    """Reads a number, unless that would lose something, as it would of ``007`` or a long id."""
    if not _NUMBER.fullmatch(text):
        return None
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _result_of(row: Row) -> Any:
    """Returns a function's value, or a command's last line, which is read if it is a number or a JSON object."""
    if row.job.kind == "function" or not isinstance(row.result, str):
        return row.result
    if row.result.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(row.result)
    if _MEASUREMENT.fullmatch(row.result):
        return float(row.result)
    return (row.result or None) if (number := _number_in(row.result)) is None else number


def _flat(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields a result's cells. A dict has one for each key, and a dict within it has ``outer.inner``."""
    if isinstance(value, dict) and depth < _DEEPEST:
        for key, item in value.items():
            yield from _flat(f"{name}.{key}" if name else str(key), item, depth + 1)
    elif value is not None:
        is_not_finite = isinstance(value, str) and value in _NOT_FINITE  # JSON has brought them as text
        yield name or "result", float(value) if is_not_finite else value


def _summary(points: Points) -> tuple[float | None, ...]:
    """Returns a metric's value for each of ``_SUFFIXES``. The lowest and highest pass over NaN unless all are NaN."""
    valid = [point for point in points if not math.isnan(point[1])] or points[-1:]
    lowest, highest = min(valid, key=itemgetter(1)), max(valid, key=itemgetter(1))
    steps, values = zip(points[-1], lowest, highest, strict=True)
    return *values, *steps


def _add_metrics(table: _Builder, summaries: Iterable[Mapping[str, Sequence[Any]]]) -> Iterator[Column]:
    """Adds the last step and each metric's columns. Those of a validation or a test come first."""
    found = _by_name(summaries)
    if not found:
        return
    last_steps: dict[int, float] = {}
    for runs in found.values():
        for index, summary in runs.items():
            last_steps[index] = max(summary[_SUFFIXES.index(".step")], last_steps.get(index, -math.inf))
    yield table.add(Column("step", Role.VALUE), last_steps.items(), "metrics")
    names = {name: free_name(name, "metrics", table.taken) for name in found}
    for name in sorted(found, key=lambda name: not re.match("val|eval|test", name, re.IGNORECASE)):
        higher, parts = higher_is_better(name), []
        for at, suffix in enumerate(_SUFFIXES):
            is_shown = suffix in ("", {True: ".max", False: ".min", None: ""}[higher])
            is_descending = suffix == ".max" if higher is None else higher and not suffix.endswith(".step")
            values = ((index, summary[at]) for index, summary in found[name].items())
            column = Column(names[name] + suffix, Role.VALUE, is_descending, is_shown)
            parts.append(table.add(column, values, "metrics" if suffix else None))
        final, lowest, highest, *steps = parts
        best = tuple(each.name for each in (lowest, highest) if each.is_shown or higher is None)
        yield from (replace(final, best=best), lowest, highest, *steps)
