"""Works out which tasks a sweep has, and which inputs each of them gets.

The message of a ValueError from here is written to follow "KEY = VALUE".
"""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from spooler.model.errors import SpoolError, quote
from spooler.model.text import check_is_text, decode, read_start

MAX_TASKS = 10_000_000
MAX_LIST = 64 << 20
_MAX_LINES = 2_000_000
EACH = "each"
"""The name under which a task's line of the ``each`` list appears among its inputs."""
BUILT_IN = ("id", "task", "dir")

_MAX_IN_PARTS = 100_000  # an array of several parts is kept number by number
_MAX_LINE = 100_000  # the kernel takes 128K in one argument
_SPAN = r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?"


class Array(NamedTuple):
    """A parsed ``array`` option: the task numbers, and how many tasks may run at once."""

    numbers: Sequence[int]
    """The task numbers in rising order. There are none if only the limit was given."""
    at_once: int | None


@lru_cache(maxsize=16)
def parse_array(text: str) -> Array:
    parts, percent, limit = "".join(text.split()).partition("%")
    matches = [re.fullmatch(_SPAN, part) for part in parts.split(",")] if parts or not percent else []
    if not all(matches) or (percent and not re.fullmatch("0*[1-9][0-9]{0,8}", limit)):
        raise ValueError("is not an array; write 0-99, 1,3,5-9, 0-99:10 or 0-99%4")
    spans = []
    for match in filter(None, matches):
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or not step:
            raise ValueError(f"has no task in {match[0]}")
        if last >= MAX_TASKS:
            raise ValueError(f"goes past {MAX_TASKS - 1}, the highest number of a task")
        spans.append(range(first, last + 1, step))
    if len(spans) > 1 and sum(map(len, spans)) > _MAX_IN_PARTS:
        raise ValueError(f"has several parts and more than {_MAX_IN_PARTS} tasks; write it as one range")
    numbers = spans[0] if len(spans) == 1 else tuple(sorted({number for span in spans for number in span}))
    return Array(numbers, int(limit) if percent else None)


def spans_of(numbers: Sequence[int]) -> list[range]:
    """Returns rising numbers as few ranges. A range stays as it is, and others become runs of neighbours."""
    if isinstance(numbers, range):
        return [numbers] if numbers else []
    starts = [index for index, number in enumerate(numbers) if not index or number != numbers[index - 1] + 1]
    return [range(numbers[a], numbers[b - 1] + 1) for a, b in itertools.pairwise([*starts, len(numbers)])]


def read_lines(path: Path) -> list[str]:
    """Returns the lines of an ``each`` list, one for each task, without blank lines and trailing white space."""
    return lines_in(read_start(path, MAX_LIST + 1), path.name)


def lines_in(data: bytes, label: str) -> list[str]:
    if len(data) > MAX_LIST:
        raise SpoolError(f"each: {label} is larger than {MAX_LIST >> 20}M")
    text = decode(data)
    if text.count("\n") > _MAX_LINES:  # count before splitting, since making that many strings would hold up the daemon
        raise SpoolError(f"each: {label} has more than {_MAX_LINES} lines; split it, or give a task several inputs")
    check_is_text(text, f"each: {label}")
    if not (lines := list(filter(None, map(str.rstrip, text.split("\n"))))):
        raise SpoolError(f"each: {label} has no line, so there is nothing to run")
    if len(longest := max(lines, key=len)) * 4 > _MAX_LINE and len(longest.encode(errors="replace")) > _MAX_LINE:
        raise SpoolError(f"each: {label} has a line of more than {_MAX_LINE} bytes: {quote(longest)}")
    return lines


class Shape(NamedTuple):
    """The tasks of a sweep of commands: their numbers, their limit, the parameter grid and the size of the list."""

    numbers: Sequence[int]
    at_once: int | None
    param: Mapping[str, Sequence[str]]
    lines: int

    @classmethod
    def of(cls, array: str | None, param: Mapping[str, Sequence[str]], lines: int) -> "Shape":
        given = parse_array(array) if array else Array((), None)
        if not param and not lines:
            if not given.numbers:
                raise SpoolError(f"array = {quote(array)} limits a sweep, but there is none; write 0-99{array}")
            return cls(given.numbers, given.at_once, param, lines)
        if given.numbers:
            other = "param" if param else "each"
            raise SpoolError(f"array and {other} would both number the tasks; for a limit alone, write --array %4")
        if (count := math.prod(map(len, param.values())) * (lines or 1)) > MAX_TASKS:
            raise SpoolError(f"the sweep has more than {MAX_TASKS} tasks")
        return cls(range(count), given.at_once, param, lines)

    def values(self, number: int) -> tuple[int, dict[str, str]]:
        """Returns the index of a task's line, and its parameters.

        The last parameter varies fastest, and the line slowest.
        """
        values = {}
        for name, choices in reversed(list(self.param.items())):
            number, index = divmod(number, len(choices))
            values[name] = choices[index]
        return number, dict(reversed(values.items()))


def variable_of(name: str) -> str:
    """Returns the name of the environment variable in which a task finds one of its inputs."""
    built_in = {"id": "SPOOL_JOB_ID", "task": "SPOOL_TASK_ID", "dir": "SPOOL_JOB_DIR", EACH: "SPOOL_EACH"}
    return built_in.get(name) or f"SPOOL_PARAM_{name.replace('-', '_')}"
