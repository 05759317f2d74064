"""Values as CSV cells that neither a spreadsheet nor a terminal will act on."""

from __future__ import annotations

import contextlib
import re
from typing import Any

_FORMULA = r" *[-=+@\uff0d\uff1d\uff0b\uff20]"  # some spreadsheets take the full-width forms too
_NUMBER = r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?"


def cell(value: object) -> str:
    """One line of text, still to be quoted by whatever writes the row."""
    with contextlib.suppress(Exception):  # an array of many values is shown as text
        value = scalar(value)
    if value is None:
        return ""
    if type(value) in (int, float):
        return repr(value)
    text = printable(str(value))
    return "'" + text if re.match(_FORMULA, text) and not re.fullmatch(_NUMBER, text) else text


def unguarded(text: str) -> str:
    return text[1:] if re.match("'" + _FORMULA, text) else text


def scalar(value: Any) -> Any:
    """What a tensor or a numpy scalar holds. Any other value is itself."""
    return value.item() if callable(getattr(type(value), "item", None)) else value


def printable(text: str) -> str:
    """As in ``model/text.py``, which a job's interpreter may not have."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
