"""Prints results with their inputs, as CSV or as JSON."""

import csv
import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from spooler.client.comparison.table import Table
from spooler.client.result_rows import Row
from spooler.executor.injob.csv_cells import cell


def print_json(rows: Sequence[Row]) -> None:
    print("[" + ",\n ".join(json.dumps(_fields(row)) for row in rows) + "]")


def _fields(row: Row) -> dict[str, Any]:
    return {"task": row.job.task, "inputs": row.inputs, "state": row.state, "result": row.result, "error": row.error}


def print_csv(rows: Sequence[Row]) -> None:
    """Prints the rows as CSV.

    If every result is a dict, each key gets a column. A column whose name is already taken gets a prefix.
    """
    inputs = list(dict.fromkeys(name for row in rows for name in row.inputs))
    are_tables = all(isinstance(row.result, dict) for row in rows if row.result is not None or not row.error)
    keys = list(dict.fromkeys(key for row in rows if are_tables for key in row.result or ()))
    own = ("task", "state", "error") if keys else ("task", "state", "error", "result")
    header = ["task", *(f"inputs.{name}" if name in own else name for name in inputs), "state"]
    header += [f"result.{key}" if key in (*own, *inputs) else key for key in keys] or ["result"]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(cell, [*header, "error"]))
    for row in rows:
        results = map((row.result or {}).get, keys) if keys else [row.result]
        writer.writerow(map(_cell, [row.job.task, *map(row.inputs.get, inputs), row.state.value, *results, row.error]))


def print_table_json(table: Table) -> None:
    """Prints an object for each row. As in a result, a number that is not finite is text."""

    def plain(value: object) -> object:
        return repr(value) if isinstance(value, float) and not math.isfinite(value) else value

    objects = ({column.name: plain(row.get(column.name)) for column in table.columns} for row in table.rows)
    print("[" + ",\n ".join(map(json.dumps, objects)) + "]")


def print_table_csv(table: Table) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(cell(column.name) for column in table.columns)
    for row in table.rows:
        writer.writerow(_cell(column.as_written(row.get(column.name))) for column in table.columns)


def _cell(value: object) -> str:
    return cell(json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value)
