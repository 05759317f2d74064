"""Provides a ``__main__`` module in place of the submitter's script, of which a call has only some definitions.

What the script defined is pickled by value, yet still says that it lives in ``__main__``. ``pickle``, and so
``multiprocessing``, looks for it there. Also, the definitions in the files ``function`` and ``argument`` must share
their globals, as they did in the script.
"""

from __future__ import annotations

import gc
import json
import os
import sys
import types
from typing import Any, BinaryIO

from ..paths import BOOT
from ..serialization import pickles

_FILES_VARIABLE = "SPOOL_CALL_FILES"

_globals: dict[object, dict[str, Any]] = {}
_defining_files: list[str] = []
_loaded_in_worker: list[object] = []


def become_main(name: str) -> None:
    """Gives the call a ``__main__`` of its own, which looks up the script's definitions on demand."""
    main = types.ModuleType("__main__")
    main.__file__ = BOOT
    vars(main).update(__getattr__=_find_definition, __builtins__=sys.modules["builtins"])
    sys.modules["__main__"] = main
    sys.argv[:] = [name]
    if _FILES_VARIABLE in os.environ:
        del os.environ[_FILES_VARIABLE]


def load(path: str) -> Any:
    with open(path, "rb") as file:
        return load_from(file, path)


def load_from(file: BinaryIO, path: str | None = None) -> Any:
    """Unpickles a value so that the script's functions in it share their globals with those loaded earlier.

    Pass ``path`` if the pickle is a whole file. A worker that ``multiprocessing`` spawns can load only such pickles
    again.
    """
    made: list[types.FunctionType] = []

    def intercept(module: str, name: str, found: Any) -> Any:
        if path and name.startswith(("_make_function", "_make_skeleton", "_create_function", "_create_type")):
            _remember_defining_file(path)
        if name != "_make_function" or "cloudpickle" not in module:
            return found

        def make_function(code: types.CodeType, names: dict[str, Any], *rest: Any) -> Any:
            if names.get("__name__") == "__main__":
                names = _globals.setdefault(names.get("__file__"), names)
            made.append(found(code, names, *rest))
            return made[-1]

        return make_function

    value = pickles.load_from(file, intercept)
    # A function that both files hold must become one object, or pickle will refuse the second copy.
    for function in made:
        existing = function.__globals__.get(function.__qualname__)
        if existing is not function and _are_equivalent(function, existing):
            function.__globals__[function.__qualname__] = function
    return value


def _are_equivalent(one: types.FunctionType, other: Any) -> bool:
    return (
        isinstance(other, types.FunctionType)
        and one.__code__ == other.__code__
        and not one.__closure__
        and repr((one.__defaults__, one.__kwdefaults__)) == repr((other.__defaults__, other.__kwdefaults__))
    )


def _remember_defining_file(path: str) -> None:
    """Adds ``path`` to the environment variable that tells spawned workers which pickles hold the definitions."""
    if path not in _defining_files:
        _defining_files.append(path)
        spare = os.path.dirname(pickles.import_cloudpickle().__file__ or "")
        os.environ[_FILES_VARIABLE] = json.dumps([spare, *_defining_files])


def _find_definition(name: str) -> Any:
    """Finds a name of the submitter's script among the objects in memory. It is ``__main__.__getattr__``."""
    named = None
    for found in () if name.startswith("__") else gc.get_objects():
        if type(found) is types.FunctionType and found.__globals__.get("__name__") == "__main__":
            if name in found.__globals__:
                return found.__globals__[name]
        elif not issubclass(type(found), type):
            continue
        if found.__qualname__ == name and found.__module__ == "__main__":
            named = found
    if named is None:
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    return named


def definition_in_worker(name: str) -> Any:
    """Finds a name of the submitter's script in a worker that ``multiprocessing`` has spawned.

    The worker first loads the pickles that hold the definitions, just as it would otherwise import the script again.
    """
    files = json.loads(os.environ.get(_FILES_VARIABLE, "[]"))
    if files and not name.startswith("__") and not _loaded_in_worker:
        _loaded_in_worker.append(pickles.import_cloudpickle(files[0]))  # first, since loading may ask for a name
        _loaded_in_worker.extend(map(load, files[1:]))
    return _find_definition(name)
