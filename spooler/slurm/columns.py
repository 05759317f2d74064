"""Reads the formats of squeue and sinfo, ``-o '%.8j'`` and ``-O name:.8``, and lays out rows by them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from spooler.model.errors import SpoolError, quote
from spooler.model.text import printable

_Row = TypeVar("_Row")
_LONG_WIDTH = 20
_SEPARATORS = '|;,"'


class Field(Generic[_Row]):
    """Something that can be shown of a row. ``letter`` names it for ``-o``, and each of ``names`` for ``-O``."""

    def __init__(
        self,
        letter: str,
        names: str,
        title: str,
        value: Callable[[_Row], object],
        is_users_text: bool = False,
        is_duration: bool = False,
    ) -> None:
        self.letter, self.names, self.title = letter, names.lower().split(), title
        self.value, self.is_users_text = value, is_users_text
        self.is_duration = is_duration
        """A duration overflows its column, since a part of one would read as another."""


class _Cell(NamedTuple):
    """How a field is laid out, and the text that follows it. A width of 0 is as wide as the value."""

    width: int
    is_right: bool
    suffix: str

    def of(self, text: str, may_overflow: bool = False) -> str:
        text = text[: self.width] if self.width and not may_overflow else text
        return (text.rjust if self.is_right else text.ljust)(self.width) + self.suffix


class Format(Generic[_Row]):
    """The columns that a user asked for."""

    def __init__(self, prefix: str, columns: Sequence[tuple[Field[_Row], _Cell]]) -> None:
        self._prefix, self._columns = prefix, columns
        self._separators = _separators_in([prefix, *(cell.suffix for _, cell in columns)])

    @classmethod
    def short(cls, text: str, fields: Sequence[Field[_Row]]) -> "Format[_Row]":
        known = {field.letter: field for field in fields if field.letter}
        prefix, *parts = text.split("%")
        columns = []
        for part in parts:
            match = re.fullmatch(r"(?s)(\.?)([0-9]{0,4})(.?)(.*)", part)
            assert match
            if match[3] not in known or part == "all":
                shown = part if part == "all" else match[3]
                raise SpoolError(f"the format field %{shown} is not supported; choose from %{' %'.join(known)}")
            columns.append((known[match[3]], _Cell(int(match[2] or 0), bool(match[1]), match[4])))
        return cls(prefix, columns)

    @classmethod
    def long(cls, text: str, fields: Sequence[Field[_Row]]) -> "Format[_Row]":
        known = {name: field for field in fields for name in field.names}
        columns = []
        for part in filter(None, text.split(",")):
            name, colon, layout = part.partition(":")
            if name.lower() not in known:
                raise SpoolError(f"the format field {quote(name)} is not supported; choose from {', '.join(known)}")
            match = re.fullmatch(r"(?s)(\.?)([0-9]{0,4})(.*)", layout)
            assert match
            width = int(match[2] or 0) if colon else _LONG_WIDTH
            columns.append((known[name.lower()], _Cell(width, bool(match[1]), match[3])))
        return cls("", columns)

    def has(self, name: str) -> bool:
        return any(name in field.names for field, _ in self._columns)

    def lines(self, rows: Iterable[_Row], with_header: bool) -> Iterator[str]:
        if with_header:
            yield self._prefix + "".join(cell.of(field.title) for field, cell in self._columns) + "\n"
        for row in rows:
            cells = (cell.of(self._text(field, row), field.is_duration) for field, cell in self._columns)
            yield self._prefix + "".join(cells) + "\n"

    def _text(self, field: Field[_Row], row: _Row) -> str:
        text = str(field.value(row))
        return escaped(text, self._separators) if field.is_users_text else text


def _separators_in(literals: Sequence[str]) -> list[str]:
    """Returns what a program would split a row at. A space is not among them, since people read such rows."""
    text = "".join(literals)
    marks = [mark for mark in _SEPARATORS if mark in text and not (mark == "," and '"' in text)]
    return [*marks, *{literal.strip() for literal in literals if len(literal.strip()) > 2}]


def escaped(text: str, separators: Iterable[str]) -> str:
    """Returns a user's text in a form that can add no row and no column, with ``\\n`` and ``\\x7c`` for those."""
    text = printable(text)
    for separator in filter(None, separators):
        text = text.replace(separator, "".join(f"\\x{ord(character):02x}" for character in separator))
    return text
