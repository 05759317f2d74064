"""Formats values as CSV cells that a spreadsheet will not run as formulas, nor a terminal as escape codes."""

from __future__ import annotations

import contextlib
import re
from typing import Any

_FORMULA = r" *[-=+@\uff0d\uff1d\uff0b\uff20]"  # some spreadsheets take the full-width forms too
_NUMBER = r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?"


def cell(value: object) -> str:
    """Returns the value as one line of text, which the writer of the row must still quote."""
    with contextlib.suppress(Exception):  # an array of many values is shown as text
        value = scalar(value)
    if value is None:
        return ""
    if type(value) in (int, float):
        return repr(value)
    text = printable(str(value))
    return "'" + text if re.match(_FORMULA, text) and not re.fullmatch(_NUMBER, text) else text


def unguarded(text: str) -> str:
    """Removes the apostrophe that ``cell`` puts before text that looks like a formula."""
    return text[1:] if re.match("'" + _FORMULA, text) else text


def scalar(value: Any) -> Any:
    """Returns the number in a tensor or a NumPy scalar, and any other value unchanged."""
    return value.item() if callable(getattr(type(value), "item", None)) else value


def printable(text: str) -> str:
    """Escapes unprintable characters. It repeats ``model.text.printable``, which a job's interpreter may not have."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
