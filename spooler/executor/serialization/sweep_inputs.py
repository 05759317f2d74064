"""Writes and reads a Python sweep's ``.inputs`` file, from which a task can load only its own inputs.

Each axis, which is the list of values for one argument, is stored as a run of blocks and then a table of their offsets.
A block is a pickled list of ``per`` values. The file ends with a line of JSON that says where the tables are.

With ``chunksize = "auto"`` the file has format 2, and the tasks share out the calls; see ``system/claims.py``.
"""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, Callable

from ..system.claims import Claims

FORMAT = 2
_OFFSET = struct.Struct("<Q")
_SMALL_PER_BLOCK = 1000
_RECORDS_PER_BLOCK = 50
_SMALL_TEXT = 200
_SMALL_RECORD = 50
_MAX_HEADER = 1 << 16
_SCALARS = int, float, bool, type(None)


def write(
    file: BinaryIO,
    axes: dict[str, Sequence[Any]],
    is_grid: bool,
    chunksize: int | None,
    dump: Callable[[object], None],
) -> None:
    """Writes the inputs of a sweep.

    A grid's axes are keyword arguments, taken in every combination. Otherwise the axes are positional arguments, taken
    side by side as ``zip`` does. A ``chunksize`` of None is "auto".
    """
    described, large_per_block = [], 1 if is_grid else chunksize or 1
    for name, values in axes.items():
        per = _SMALL_PER_BLOCK if _are_small(values) else large_per_block
        if per == 1 and not chunksize and all(map(_is_small_record, values)):
            per = _RECORDS_PER_BLOCK
        offsets = []
        for start in range(0, len(values), per):
            offsets.append(file.tell())
            dump(list(values[start : start + per]))
        described.append({"name": name, "length": len(values), "per": per, "table": file.tell()})
        file.write(b"".join(map(_OFFSET.pack, offsets)))
    header = {"format": 1 if chunksize else FORMAT, "grid": is_grid, "chunksize": chunksize, "axes": described}
    file.write(b"\n" + json.dumps(header).encode())


def _are_small(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    if kinds <= {str, bytes}:
        return max(map(len, values)) <= _SMALL_TEXT
    return all(kind in _SCALARS or (kind.__module__ == "numpy" and hasattr(kind, "is_integer")) for kind in kinds)


def _is_small_record(value: Any) -> bool:
    """Whether it is a short tuple, list or dict of numbers and short texts, which is not worth a block of its own."""
    if type(value) not in (tuple, list, dict) or len(value) > _SMALL_RECORD:
        return False
    items = [*value, *value.values()] if type(value) is dict else value
    return all(len(item) <= _SMALL_TEXT if type(item) is str else type(item) in _SCALARS for item in items)


class Inputs:
    """An open ``.inputs`` file, which loads the arguments of any call on demand."""

    def __init__(self, folder: str, file: BinaryIO, load: Callable[[BinaryIO], Any]) -> None:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _MAX_HEADER))
        header = json.loads(file.read().rpartition(b"\n")[2])
        if header["format"] > FORMAT:
            raise ValueError("the inputs were written by a newer Spooler; upgrade this one, or submit the job again")
        self.is_grid: bool = header["grid"]
        self.chunksize: int | None = header["chunksize"]
        self.is_auto = self.chunksize is None
        self.has_chunks = self.chunksize != 1
        """Whether a task's result is a list, with a value for each of its calls."""
        self.folder = folder
        self._file = file
        self._load = load
        self._axes = header["axes"]
        self._blocks: dict[str, tuple[int, list[Any]]] = {}
        self.count: int = math.prod(axis["length"] for axis in self._axes[: None if self.is_grid else 1])
        self._claims = Claims(self.count)

    def calls_of(self, task: int) -> Sequence[int]:
        """The numbers of a task's calls, in rising order. With "auto", they are those that it has claimed so far."""
        if self.chunksize:
            return range(self.count)[task * self.chunksize : (task + 1) * self.chunksize]
        self._claims.read_new(self.folder)
        return self._claims.calls_of(task)

    def of_call(self, call: int) -> dict[str, Any]:
        """Returns one call's value on each axis. In a grid the last axis varies fastest."""
        values = {}
        for axis in reversed(self._axes):
            call, index = divmod(call, axis["length"]) if self.is_grid else (call, call)
            values[axis["name"]] = self._block(axis, index // axis["per"])[index % axis["per"]]
        return dict(reversed(values.items()))

    def _block(self, axis: dict[str, Any], number: int) -> list[Any]:
        if self._blocks.get(axis["name"], (None,))[0] != number:
            self._file.seek(axis["table"] + number * _OFFSET.size)
            self._file.seek(*_OFFSET.unpack(self._file.read(_OFFSET.size)))
            self._blocks[axis["name"]] = number, self._load(self._file)
        return self._blocks[axis["name"]][1]
