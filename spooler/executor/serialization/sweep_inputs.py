"""Writes and reads a Python sweep's ``.inputs`` file, from which a task can load only its own inputs.

Each axis, which is the list of values for one argument, is stored as a run of blocks and then a table of their offsets.
A block is a pickled list of ``per`` values. The file ends with a line of JSON that says where the tables are.
"""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, Callable

FORMAT = 1
_OFFSET = struct.Struct("<Q")
_SMALL_PER_BLOCK = 1000
_SMALL_TEXT = 200
_MAX_HEADER = 1 << 16


def write(
    file: BinaryIO, axes: dict[str, Sequence[Any]], is_grid: bool, chunksize: int, dump: Callable[[object], None]
) -> None:
    """Writes the inputs of a sweep.

    A grid's axes are keyword arguments, taken in every combination. Otherwise the axes are positional arguments, taken
    side by side as ``zip`` does.
    """
    described, large_per_block = [], 1 if is_grid else chunksize
    for name, values in axes.items():
        per = _SMALL_PER_BLOCK if _are_small(values) else large_per_block
        offsets = []
        for start in range(0, len(values), per):
            offsets.append(file.tell())
            dump(list(values[start : start + per]))
        described.append({"name": name, "length": len(values), "per": per, "table": file.tell()})
        file.write(b"".join(map(_OFFSET.pack, offsets)))
    header = {"format": FORMAT, "grid": is_grid, "chunksize": chunksize, "axes": described}
    file.write(b"\n" + json.dumps(header).encode())


def _are_small(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    if kinds <= {str, bytes}:
        return max(map(len, values)) <= _SMALL_TEXT
    return all(
        kind in (int, float, bool, type(None)) or (kind.__module__ == "numpy" and hasattr(kind, "is_integer"))
        for kind in kinds
    )


class Inputs:
    """An open ``.inputs`` file, which loads the arguments of any call on demand."""

    def __init__(self, file: BinaryIO, load: Callable[[BinaryIO], Any]) -> None:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _MAX_HEADER))
        header = json.loads(file.read().rpartition(b"\n")[2])
        if header["format"] > FORMAT:
            raise ValueError("the inputs were written by a newer Spooler; upgrade this one, or submit the job again")
        self.is_grid: bool = header["grid"]
        self.chunksize: int = header["chunksize"]
        self._file = file
        self._load = load
        self._axes = header["axes"]
        self._blocks: dict[str, tuple[int, list[Any]]] = {}
        self.count: int = math.prod(axis["length"] for axis in self._axes[: None if self.is_grid else 1])

    def calls_of(self, task: int) -> range:
        return range(self.count)[task * self.chunksize : (task + 1) * self.chunksize]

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
