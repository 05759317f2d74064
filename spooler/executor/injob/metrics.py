"""Writes and reads a job's ``metrics.csv``, which has a ``step`` column and then one column for each metric.

A retry that logs a step again must cut what earlier attempts logged from that step on. A column that the present
attempt has not logged yet can hold only earlier attempts' values. So a list of the columns that it has logged tells it
what to cut, and no row has to say which attempt wrote it.
"""

from __future__ import annotations

import contextlib
import csv
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from ..system import disk
from . import csv_cells, job_folder, locks, metrics_table

_FILE, _LOCK = "metrics.csv", ".metrics.csv.lock"
_COPIED = "\tcopied"  # no column's name has a tab


class _AttemptState:
    """What the present attempt has done to ``metrics.csv``, which its processes share through the lock file.

    The first line has the attempt's number and its ``run_identity``. Each further line is a column that it has logged,
    or ``_COPIED`` once it has saved a copy of the earlier attempt's table. Another attempt starts the file anew.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        file.seek(0)
        data, run = file.read(), job_folder.run_identity()
        self._size = data.rfind(b"\n") + 1
        first, *lines = data[: self._size].decode(errors="replace").split("\n")
        number, _, owner = first.partition(" ")
        self.attempt = int(number) if number.isdecimal() else 0
        self.done = set(lines[:-1])
        if owner != run:
            self.attempt, self.done, self._size = job_folder.attempt() or self.attempt + 1, set(), 0
            self.add(f"{self.attempt} {run}")

    def add(self, *lines: str) -> None:
        data = "".join(line + "\n" for line in lines).encode()
        self._file.truncate(self._size)
        self._size += len(data)
        while data:
            data = data[self._file.write(data) :]


def log(job: Path, step: int | None, values: Mapping[str, object]) -> None:
    """Adds a row, or merges the values into the last row if that has the same step."""
    new = {metrics_table.quoted(csv_cells.cell(name)): _cell(name, value) for name, value in values.items()}
    if not new:
        return
    path = job / _FILE
    with locks.held(job / _LOCK) as lock:
        state, ends = _AttemptState(lock), metrics_table.ends(path)
        if ends.header and ends.header[0] != "step":
            raise ValueError(f"{path} is not log_metrics's own, since its first column is not step; rename it")
        if step is None:
            step = _next_step(path, ends.last)
        first_logged = [name for name in new if name not in state.done]
        if first_logged or not new.keys() <= set(ends.header):
            _prepare_table(path, step, list(new), state)
            # This comes before the row, or a kill in between would let another worker cut that row.
            state.add(*first_logged)
            ends = metrics_table.ends(path)
        merges = _step(ends.last) == step
        row = dict(zip(ends.header, ends.last)) if merges else {"step": str(step)}
        row.update((name, text) for name, text in new.items() if text)
        metrics_table.end_with(path, ends.start if merges else ends.end, [row.get(name, "") for name in ends.header])


def sync(job: Path) -> None:
    disk.sync(str(job / _FILE))


def _cell(name: str, value: object) -> str:
    try:
        value = csv_cells.scalar(value)
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(f"the metric {name!r} is not one number ({error}); log its mean, or each part") from None
    return metrics_table.quoted(csv_cells.cell(value))


def _step(row: metrics_table.Row) -> int | None:
    try:
        return int(row[0])
    except (IndexError, ValueError):
        return None


def _next_step(path: Path, last: metrics_table.Row) -> int:
    step = _step(last)
    if step is None:  # a last line that was added by hand
        step = next((found for found in map(_step, reversed(metrics_table.rows(path))) if found is not None), -1)
    return step + 1


def _prepare_table(path: Path, step: int, names: list[str], state: _AttemptState) -> None:
    """Adds the columns that are missing, and cuts what earlier attempts logged in these columns from ``step`` on."""
    header, *rows = before = metrics_table.rows(path) or [["step"]]
    wider = header + [name for name in names if name not in header]
    stale = {wider.index(name) for name in names if name not in state.done}
    after, has_cut = [wider], False
    for row in rows:
        row = row + [""] * (len(wider) - len(row))
        if (at := _step(row)) is not None and at >= step and any(row[index] for index in stale):
            row, has_cut = ["" if index in stale else text for index, text in enumerate(row)], True
            if not any(row[1:]):
                continue
        after.append(row)
    if has_cut and _COPIED not in state.done:
        earlier = path.parent / "attempts" / str(state.attempt - 1)
        earlier.mkdir(parents=True, exist_ok=True)
        metrics_table.rewrite(earlier / _FILE, before)
        state.add(_COPIED)
    if has_cut or wider != header:
        metrics_table.rewrite(path, after)


def read(path: str | Path) -> dict[str, list[tuple[float, float]]]:
    """Returns each column's numeric cells as (step, value), in the file's order.

    If there is no ``step`` column, the rows are numbered from 0.
    """
    path = Path(path)
    text = path.read_bytes().decode("utf-8-sig", "replace").replace("\0", "")
    # In a file that log_metrics writes, a last row with no newline is unfinished; in any other, an editor may just have
    # left the newline out.
    if path.with_name(_LOCK).exists():
        text = text[: text.rfind("\n") + 1]
    rows = _parsed(text)
    names = [csv_cells.printable(csv_cells.unguarded(name.strip())) for name in next(rows, ())]
    at = names.index("step") if "step" in names else None
    columns: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for count, row in enumerate(rows):
        numbers = dict(enumerate(map(_number, row)))
        if (step := count if at is None else numbers.pop(at, None)) is not None:
            for index, value in numbers.items():
                if value is not None and index < len(names):
                    columns[names[index]].append((step, value))
    return {name: points for name, points in columns.items() if points}


def _parsed(text: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True)
    while True:
        with contextlib.suppress(csv.Error):  # a malformed row is skipped, and reading goes on
            yield from filter(any, reader)
            return


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return int(text) if text.isdecimal() and len(text) < 300 else value
