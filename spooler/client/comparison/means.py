"""Averages a table's runs over some of their inputs, such as the seed."""

import contextlib
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from spooler.client.comparison.table import Column, Role, Table, free_name, is_number
from spooler.model.states import State


def averaged(table: Table, over: Sequence[str]) -> Table:
    """Returns a row for each combination of the other inputs, with the mean of each numeric column.

    Only runs that completed count, since the others have not reached their final values. A NaN is not passed over: the
    mean of the seeds that did not diverge would flatter the setting.
    """
    for name in over:
        table.column(name, "input", (Role.INPUT, Role.NUMBER))
    inputs = [column for column in table.columns if column.role is Role.INPUT and column.name not in over]
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for run in table.rows:
        groups.setdefault(repr([run.get(column.name) for column in inputs]), []).append(run)
    taken = {column.name for column in table.columns}
    completed, total = (Column(free_name(name, "runs", taken), Role.STATE) for name in ("completed", "total"))
    means = [
        replace(
            each, spread=free_name(f"{each.name}.std", "mean", taken), count=free_name(f"{each.name}.n", "mean", taken)
        )
        for each in table.columns
        if each.role is Role.VALUE and any(is_number(run.get(each.name)) for run in table.rows)
    ]
    rows = []
    for runs in groups.values():
        counted = [run for run in runs if run["state"] == State.COMPLETED]
        row: dict[Any, Any] = {column.name: runs[0].get(column.name) for column in inputs}
        row |= {completed.name: len(counted), total.name: len(runs)}
        for column in means:
            values = [run[column.name] for run in counted if is_number(run.get(column.name))]
            row[column.name], row[column.spread] = _mean_and_spread(values)
            row[column.count] = len(values)
        rows.append({name: value for name, value in row.items() if value is not None})
    columns = [*inputs, completed, total]
    for column in means:
        columns += [column, Column(str(column.spread), Role.VALUE), Column(str(column.count), Role.VALUE)]
    return Table(columns, rows, (f"mean ± standard deviation over {', '.join(over)}, of the runs that completed",))


def _mean_and_spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The spread is the sample's standard deviation, which one value does not have."""
    if len(values) < 2:
        return (values[0] if values else None), None
    floats = list(map(float, values))
    if all(map(math.isfinite, floats)):
        with contextlib.suppress(OverflowError):
            mean = statistics.mean(floats)
            is_whole = mean.is_integer() and all(isinstance(value, int) for value in values)
            return int(mean) if is_whole else mean, statistics.stdev(floats)
    return sum(floats) / len(floats), math.nan
