"""Provides a ``__main__`` module in place of the submitter's script, of which a call has only some definitions.

What the script defined is pickled by value, yet still says that it lives in ``__main__``. ``pickle``, and so
``multiprocessing``, looks for it there. Also, the definitions in the files ``function`` and ``argument`` must share
their globals, as they did in the script. A name that neither file holds is looked for in the call's context.
"""

from __future__ import annotations

import gc
import io
import json
import os
import sys
import types
from collections.abc import Iterable
from typing import Any, BinaryIO

from ..paths import BOOT
from ..serialization import call_context, pickles
from ..serialization.call_context import Context, Part
from ..system import disk

_FILES_VARIABLE = "SPOOL_CALL_FILES"
_REMEDY = "mention it in the function that you submit"

_globals: dict[object, dict[str, Any]] = {}
_defining_files: list[str] = []
_loaded_in_worker: list[object] = []
_functions: dict[str, types.FunctionType] = {}
"""The first function of each name that was loaded."""
_context = Context()
_parts: dict[str, Part] = {}


def become_main(name: str) -> None:
    """Gives the call a ``__main__`` of its own, which looks up the script's definitions on demand."""
    main = types.ModuleType("__main__")
    main.__file__ = BOOT
    vars(main).update(__getattr__=_find_definition, __builtins__=sys.modules["builtins"])
    sys.modules["__main__"] = main
    sys.argv[:] = [name]
    if _FILES_VARIABLE in os.environ:
        del os.environ[_FILES_VARIABLE]


def read_context(function: str) -> Context:
    """Returns the context in a call's ``function`` file, and from now on looks there for the script's names."""
    global _context
    _context = call_context.read(function)
    return _context


def load(path: str) -> Any:
    with open(path, "rb") as file:
        return load_from(file, path)


def load_from(file: BinaryIO, path: str | None = None, redefine: bool = True) -> Any:
    """Unpickles a value so that the script's functions in it share their globals with those loaded earlier.

    Pass ``path`` if the pickle is a whole file. A worker that ``multiprocessing`` spawns can load only such pickles
    again. With ``redefine``, a class in the pickle overrides the copy that came with a dependency's result.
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

    value = pickles.load_from(file, intercept, redefine)
    # A function that both files hold must become one object, or pickle will refuse the second copy.
    for function in made if redefine else ():
        _functions.setdefault(function.__qualname__, function)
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


def define(names: Iterable[str]) -> None:
    """Adds those of the script's names to its globals that the call may look up as text."""
    for name in names:
        try:
            _define(name)
        except Exception as error:  # the call may never use it
            disk.warn(f"the script's {name} cannot be loaded in this job: {type(error).__name__}: {error}")


def load_part(part: Part) -> Any:
    """Unpickles a value whose functions were pickled without their globals, and then defines those."""
    value = load_from(io.BytesIO(part.data), redefine=False)
    for name in part.needs:
        _define(name)
    return value


def _part(name: str) -> Part | None:
    if not _parts:
        _parts.update(call_context.parts_in(_context))
    return _parts.get(name)


def _script_globals() -> dict[str, Any]:
    file = _context.script
    return _globals.setdefault(file, {"__name__": "__main__"} | ({"__file__": file} if file else {}))


def _define(name: str) -> None:
    """Loads a name from the context into the script's globals, with all that it uses, unless it is there.

    Types and modules go into ``__main__`` too, where ``typing`` looks for the names in a class's annotations.
    """
    script, pending, seen = _script_globals(), [name], set()
    while pending:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        if each not in script and (part := _part(each)):
            value = load_from(io.BytesIO(part.data), redefine=False)
            is_loaded = each in _functions and _are_equivalent(_functions[each], value)
            script[each] = _functions[each] if is_loaded else value
            pending += part.needs
        if each in script:
            if _can_annotate(script[each]):
                vars(sys.modules["__main__"]).setdefault(each, script[each])
        elif each != name and (reason := (_context.left_out or {}).pop(each, None)):
            disk.warn(f"{name} uses the script's {each}, which was not sent since {reason}; to send it, {_REMEDY}")


def _can_annotate(value: object) -> bool:
    modules = {type(value).__module__, getattr(value, "__module__", None) if callable(value) else None}
    return isinstance(value, (type, types.ModuleType)) or not modules.isdisjoint(("typing", "types"))


def _find_definition(name: str) -> Any:
    """Finds a name of the submitter's script, in memory or in the context. It is ``__main__.__getattr__``."""
    named = None
    for found in () if name.startswith("__") else gc.get_objects():
        if type(found) is types.FunctionType and found.__globals__.get("__name__") == "__main__":
            if name in found.__globals__:
                return found.__globals__[name]
        elif not issubclass(type(found), type):
            continue
        if found.__qualname__ == name and found.__module__ == "__main__":
            named = found
    if named is not None:
        return named
    if not name.startswith("__"):
        _define(name)
        if name in _script_globals():
            return _script_globals()[name]
        if reason := (_context.left_out or {}).get(name):
            disk.warn(f"the script's {name} was not sent since {reason}; to send it, {_REMEDY}")
    raise AttributeError(f"module '__main__' has no attribute {name!r}")


def definition_in_worker(name: str) -> Any:
    """Finds a name of the submitter's script in a worker that ``multiprocessing`` has spawned.

    The worker first loads the pickles that hold the definitions, just as it would otherwise import the script again.
    """
    files = json.loads(os.environ.get(_FILES_VARIABLE, "[]"))
    if files and not name.startswith("__") and not _loaded_in_worker:
        if os.path.exists(function := os.path.join(os.path.dirname(files[1]), "function")):
            read_context(function)
        _loaded_in_worker.append(pickles.import_cloudpickle(files[0]))  # first, since loading may ask for a name
        _loaded_in_worker.extend(map(load, files[1:]))
    return _find_definition(name)
