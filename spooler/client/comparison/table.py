"""The data of a sweep's table: named columns, and rows of plain values."""

import enum
import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from spooler.model.errors import SpoolError, quote, suggest
from spooler.model.text import printable


class Role(enum.Enum):
    """What a column holds."""

    NUMBER = enum.auto()
    """Which task, or which call, the row is."""
    INPUT = enum.auto()
    STATE = enum.auto()
    """How the run went, or how many runs a mean is of."""
    VALUE = enum.auto()
    """A result or a metric."""
    ERROR = enum.auto()


@dataclass(frozen=True)
class Column:
    """One column of a table."""

    name: str
    role: Role
    higher_is_better: bool | None = None
    is_shown: bool = True
    """If not, the column is there only when it is asked for by name."""
    is_asked_for: bool = False
    best: tuple[str, ...] = ()
    """For a metric's final value, the columns that come along when it is asked for."""
    spelling: Mapping[float, str] = field(default_factory=dict)
    """For a command's input, each number as the user wrote it."""
    spread: str | None = None
    count: str | None = None
    """For a mean, the columns that have its standard deviation and its number of values."""

    def as_written(self, value: Any) -> Any:
        return self.spelling.get(value, value) if self.spelling else value

    def text_of(self, value: Any) -> str:
        """Returns a cell as one line of text. Measured numbers are rounded to four digits, and inputs never are."""
        if value is None:
            return ""
        if isinstance(value, float) and self.role is Role.VALUE:
            return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.4g}"
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False, default=repr)
        return printable(str(self.as_written(value)))


@dataclass(frozen=True)
class Table:
    """A row for each run, or for each group of runs. A row has no key for a value that it lacks."""

    columns: Sequence[Column]
    rows: Sequence[Mapping[str, Any]]
    captions: tuple[str, ...] = ()
    """Sentences that say how the rows were averaged and sorted."""

    def column(self, name: str, what: str = "column", among: Container[Role] = tuple(Role)) -> Column:
        """Returns the column that a user has named, and raises a SpoolError if there is none."""
        known = {column.name: column for column in self.columns if column.role in among}
        if name not in known:
            advice = suggest(name, known) if known else "there is none so far"
            raise SpoolError(f"there is no {what} {quote(name)}; {advice}")
        return known[name]

    def choosing(self, values: Sequence[str], also: Sequence[str]) -> "Table":
        """Keeps the named results and metrics, or with no names the default ones. It keeps those in ``also`` too."""
        asked = [self.column(name, "result or metric", [Role.VALUE]) for name in values]
        names = [name for column in asked for name in (column.name, *column.best)]
        known = {column.name: column for column in self.columns if column.role is Role.VALUE}
        for name in also:
            names.append(name if name in known else name.removesuffix(".std").removesuffix(".n"))
        chosen = {name: replace(known[name], is_asked_for=True) for name in names if name in known}
        if not values:
            chosen = {name: chosen.get(name, each) for name, each in known.items() if each.is_shown or name in chosen}
        before = [column for column in self.columns if column.role not in (Role.VALUE, Role.ERROR)]
        after = [column for column in self.columns if column.role is Role.ERROR]
        return replace(self, columns=[*before, *chosen.values(), *after])


def is_number(value: Any) -> bool:
    """Returns whether a value can be averaged, as NaN can, and an integer too large for a float cannot."""
    return isinstance(value, float) or (isinstance(value, int | Real) and value < 1e308 and not value < -1e308)


def free_name(name: str, prefix: str, taken: set[str]) -> str:
    """Adds a column's name to ``taken`` and returns it, after a prefix if another column has it."""
    while name in taken:
        name = f"{prefix}.{name}"
    taken.add(name)
    return name
