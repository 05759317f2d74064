"""Sorts a table's rows by the columns that a user names."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from spooler.client.comparison.table import Table, is_number


class SortKey(NamedTuple):
    """A column to sort by."""

    name: str
    descending: bool | None
    """None puts the best first where that is known, and otherwise the lowest."""


def parse_sort(text: str) -> SortKey:
    """Parses ``COLUMN``, ``COLUMN:asc`` or ``COLUMN:desc``."""
    name, colon, order = text.rpartition(":")
    return SortKey(name, order == "desc") if colon and order in ("asc", "desc") else SortKey(text, None)


def sorted_by(table: Table, keys: Sequence[SortKey]) -> Table:
    """Sorts by the first key, and its ties by the next. In either direction, rows with NaN or with no value go last."""
    if not keys:
        return table
    rows, words = list(table.rows), list[str]()
    for name, given in reversed(keys):
        column = table.column(name)
        descending = bool(column.higher_is_better) if given is None else given
        ranked = [(_rank(row.get(name)), row) for row in rows]
        known = sorted(((rank, row) for rank, row in ranked if rank), key=lambda pair: pair[0], reverse=descending)
        rows = [row for _, row in known] + [row for rank, row in ranked if not rank]
        words.insert(0, f"{name}, {'highest' if descending else 'lowest'} first")
    return replace(table, rows=rows, captions=(*table.captions, f"sorted by {'; then by '.join(words)}"))


def _rank(value: Any) -> tuple[Any, ...]:
    """Orders numbers, also those written as text, before other text, in which ``run2`` comes before ``run10``."""
    if value is None:
        return ()
    try:
        number = value if is_number(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        parts = re.split(r"([0-9]{1,18})", str(value))
        return 1, [int(part) if index % 2 else part for index, part in enumerate(parts)]
    return () if math.isnan(number) else (0, number)
