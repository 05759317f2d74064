"""Tells whether a sweep's function, arguments and inputs can be loaded once, and then be inherited by each task's fork.

That is so if their pickles are small and **plain**: they hold only built-in data, functions that were pickled by value,
and modules that are imported already. Loading those runs nothing of the user's, and gives the same in any process.

The inputs must be built-in data alone. Loading a function changes the script's globals, so one task's input would
change what the other tasks see.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
from collections.abc import Iterable
from typing import Any, BinaryIO

from .. import results
from ..protocol import CallFiles
from ..serialization.sweep_inputs import Inputs
from ..system import disk

_MOST_BYTES = 128 << 10
_BUILT_IN = frozenset({"complex", "range", "slice", "Ellipsis"})
_FOR_FUNCTIONS = frozenset({"_builtin_type", "_make_function", "_function_setstate", "_make_cell", "_make_empty_cell"})


def is_plain(files: CallFiles, tasks: Iterable[int]) -> bool:
    try:
        trial = _Trial(_MOST_BYTES - os.path.getsize(files.function))  # which has the context too
        for path in (files.function, files.argument):
            with open(path, "rb") as file:
                trial.load(file, _FunctionUnpickler)
        if disk.is_there(path := os.path.join(bundle := os.path.dirname(files.function), results.INPUTS)):
            with open(path, "rb") as file:
                if (inputs := Inputs(bundle, file, lambda block: trial.load(block, _DataUnpickler))).has_chunks:
                    return False
                for task in tasks:
                    inputs.of_call(task)
    except Exception:  # if a file is at fault, the call finds that out and says why
        return False
    return not disk.is_there(files.map)


class _Trial:
    """Loads pickles with a placeholder for each function and module. It raises unless they are plain, and fit."""

    def __init__(self, room: int) -> None:
        self._room = room

    def load(self, file: BinaryIO, unpickler: type[pickle.Unpickler]) -> Any:
        start = io.BytesIO(file.read(max(0, self._room)))
        value = unpickler(start).load()
        self._room -= start.tell()
        return value


class _DataUnpickler(pickle.Unpickler):
    """An unpickler of built-in data. It imports nothing, and calls nothing that a pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "builtins" and name in _BUILT_IN:
            return _placeholder
        raise pickle.UnpicklingError(f"{module}.{name} is not plain")


class _FunctionUnpickler(_DataUnpickler):
    """An unpickler that also allows functions that were pickled by value, and modules that are imported already."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "cloudpickle.cloudpickle" and name == "subimport":
            return lambda imported: _placeholder(sys.modules[imported])
        if module == "cloudpickle.cloudpickle" and name in _FOR_FUNCTIONS:
            return _placeholder
        return super().find_class(module, name)


def _placeholder(*_: object) -> Any:
    return _placeholder
