"""Reads the simplest TOML, which most ``defaults.toml`` files are, without ``tomllib``.

Importing that would make every submit of a user who has such a file an eighth slower. Whatever else a file holds, right
or wrong, is left to ``tomllib``.
"""

import json
from typing import Any

from spooler.model.text import MAX_TOML


def parse_simple(data: bytes) -> dict[str, Any] | None:
    """Returns what ``parse_toml`` would, or None unless each line is empty, a comment, ``[NAME]`` or ``KEY = VALUE``.

    A value must be text, a whole number, a boolean or a list of those. Without a backslash, JSON spells them alike.
    """
    if len(data) > MAX_TOML or not data.isascii():
        return None
    top: dict[str, Any] = {}
    table = top
    for line in (line.strip(" ") for line in data.decode().split("\n")):
        key, _, value = (part.strip(" ") for part in line.partition("="))
        if not line.isprintable() or "\\" in line:
            return None
        if _is_blank(line):
            continue
        if line[0] + line[-1] == "[]" and _is_new_key(line[1:-1], top):
            table = top[line[1:-1]] = {}
        elif _is_new_key(key, table) and (found := _value_of(value)) is not None:
            table[key] = found
        else:
            return None
    return top


def _is_blank(text: str) -> bool:
    return text.lstrip(" ")[:1] in ("", "#")


def _is_new_key(key: str, table: dict[str, Any]) -> bool:
    return key.replace("-", "_").isidentifier() and key not in table


def _value_of(text: str) -> object:
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None
    is_simple = all(isinstance(item, str | int) for item in (value if isinstance(value, list) else [value]))
    return value if is_simple and _is_blank(text[end:]) else None
