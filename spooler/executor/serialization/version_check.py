"""Detects a function that was pickled under another version of Python, before its bytecode can crash this one.

A pickle does not say which Python wrote it, so the evidence is in the code: how many fields it has, and whether its
instructions, each with the right number of cache slots, are ones that this version's compiler could have written.
"""

from __future__ import annotations

import opcode
import sys
import types
from typing import Any, Callable

_FIELDS = 18 if sys.version_info >= (3, 11) else 16
_CODE, _LINES = 6, 13
_BEFORE_RESUME = {"MAKE_CELL", "COPY_FREE_VARS", "RETURN_GENERATOR", "POP_TOP", "EXTENDED_ARG", "NOP"}


class ForeignCode(RuntimeError):
    """A pickle holds bytecode from another version of Python.

    A job that gets this from ``load_checkpoint`` pickles it by name as its result. If it moves, add the old module to
    ``pickles._MOVED``.
    """


def guard(module: str, name: str, found: Any) -> Any:
    """Returns what an unpickler should use for ``module.name``.

    That is ``found`` itself, except that cloudpickle's and dill's constructors of code objects are wrapped in a check.
    """
    if name == "_create_code" and module.startswith("dill"):
        return _CheckedCodeType(found)
    if name == "_builtin_type" and "cloudpickle" in module:
        return lambda kind: _CheckedCodeType(types.CodeType) if kind == "CodeType" else found(kind)
    return found


class _CheckedCodeType:
    """Wraps a constructor of code objects, and raises ``ForeignCode`` for another Python's bytecode."""

    def __init__(self, make: Callable[..., types.CodeType]) -> None:
        self._make = make

    def __call__(self, *fields: Any) -> types.CodeType:
        if not is_native(fields if isinstance(fields[0], int) else fields[1:]):  # dill puts an old line table first
            raise ForeignCode(
                "it was pickled under another version of Python than this "
                f"{sys.version_info[0]}.{sys.version_info[1]} ({sys.executable}); "
                "set the python option to the interpreter that pickled it"
            )
        return self._make(*fields)

    def __instancecheck__(self, value: object) -> bool:
        """Supports ``isinstance``, since a pickled function that refers to ``CodeType`` gets this object instead."""
        return isinstance(value, types.CodeType)


def is_native(fields: tuple[Any, ...]) -> bool:
    """Tells whether this version of Python could have written a code object with these fields."""
    if len(fields) != _FIELDS:
        return False
    code = fields[_CODE]
    if sys.version_info < (3, 11):
        # 3.10's line table covers all of the code, while 3.9's stops where the last line starts.
        is_3_10 = sum(fields[_LINES][::2]) == len(code)
        return is_3_10 == (sys.version_info >= (3, 10)) and set(code[::2]) <= set(opcode.opmap.values())
    caches: Any = getattr(opcode, "_inline_cache_entries", None)
    if caches is None:
        return True
    resumed = False
    position = 0
    while position < len(code):
        name = opcode.opname[code[position]]
        resumed = resumed or name == "RESUME"
        slots = caches.get(name, 0) if isinstance(caches, dict) else caches[code[position]]
        following = position + 2 + 2 * slots
        if name == "CACHE" or name not in opcode.opmap or not (resumed or name in _BEFORE_RESUME):
            return False
        if code[position + 2 : following] != bytes(2 * slots):
            return False
        position = following
    return resumed
