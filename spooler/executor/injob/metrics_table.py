"""Reads and writes a CSV file that has one row on each line.

Reading the header and the last row, and changing the last row, cost the same however long the file is. Cells stay as
the file spells them, quotes included. A last line with no newline is from an interrupted write, and is ignored.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..system import disk

Row = list[str]


class Ends(NamedTuple):
    """A table's header and last row."""

    header: Row
    last: Row
    """The last row. It is empty if there is only a header."""
    start: int
    end: int
    """``start`` and ``end`` are the last row's offsets in the file."""


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text


def ends(path: Path) -> Ends:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        header = file.readline()
        if header.endswith(b"\n"):
            end = _line_start(file.fileno(), os.fstat(file.fileno()).st_size)
            start = _line_start(file.fileno(), end - 1) or end
            last = os.pread(file.fileno(), end - start, start)
            return Ends(_split(header), _split(last) if last else [], start, end)
    return Ends([], [], 0, 0)


def rows(path: Path) -> list[Row]:
    """Returns all rows, starting with the header."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return [_split(line) for line in file if line.endswith(b"\n") and line.strip()]
    return []


def rewrite(path: Path, content: list[Row]) -> None:
    disk.replace(str(path), lambda file: file.writelines(map(_line, content)))


def end_with(path: Path, offset: int, row: Row) -> None:
    """Replaces all that follows ``offset`` by ``row``. If the write fails, the old content is put back."""
    line = _line(row)
    with open(path, "r+b", buffering=0) as file:
        file.seek(offset)
        old = file.read()
        try:
            # Writing before truncating keeps the old cells through a kill, and the padding reads as a torn line.
            _write(file.fileno(), line.ljust(len(old)), offset)
        except OSError:
            file.truncate(offset + len(old))
            _write(file.fileno(), old, offset)
            raise
        if len(old) > len(line):
            file.truncate(offset + len(line))


def _write(descriptor: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)


def _line_start(descriptor: int, before: int) -> int:
    while before:
        start = max(before - 4096, 0)
        if (newline := os.pread(descriptor, before - start, start).rfind(b"\n")) >= 0:
            return start + newline + 1
        before = start
    return 0


def _line(row: Row) -> bytes:
    return (",".join(row) + "\n").encode("utf-8", "surrogateescape")


def _split(line: bytes) -> Row:
    """Splits a line into cells. It avoids ``csv``, whose limit on a cell's length is set for the whole process."""
    text = line.decode("utf-8", "surrogateescape").lstrip("\ufeff").rstrip("\r\n")
    return re.findall(r'((?:"[^"]*")+|[^,]*),', text + ",") if '"' in text else text.split(",")
