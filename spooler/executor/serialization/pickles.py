"""Reads and writes a job's pickles, which are either plain or start with Parsl's header.

Loading a pickle runs code, so callers must load only their own user's files.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import pickle
import sys
from types import ModuleType
from typing import Any, BinaryIO, Callable

from . import version_check

_INSTALLED_AS = "spooler.executor."
_LOADED_AS = __name__.removesuffix("serialization.pickles")
_MOVED = {"bytecode": "serialization.version_check"}
"""Modules of the executor that a result from 0.1.0 can name, and where they are now."""
PARSL_DATA = b"02\n"
_PARSL_HEADERS = (b"C2\n", PARSL_DATA, b"01\n")

Intercept = Callable[[str, str, Any], Any]
"""A hook that gets a module's name, a name in it and the object found there, and returns the object to use instead."""


class Unpicklable(Exception):
    """Pickling failed because of the value, and not because of the disk. ``__cause__`` has the original error."""


def import_cloudpickle(spare: str | None = None) -> ModuleType:
    """Imports this interpreter's cloudpickle, or if it has none, the one in the folder ``spare``."""
    if "cloudpickle" not in sys.modules and spare and not importlib.util.find_spec("cloudpickle"):
        spec = importlib.util.spec_from_file_location("cloudpickle", os.path.join(spare, "__init__.py"))
        assert spec and spec.loader
        sys.modules["cloudpickle"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["cloudpickle"])
    return sys.modules.get("cloudpickle") or importlib.import_module("cloudpickle")


def is_parsl(path: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(3) in _PARSL_HEADERS
    except OSError:
        return False  # loading it will say why


def _dill() -> ModuleType | None:
    return importlib.import_module("dill") if importlib.util.find_spec("dill") else None


def load(path: str) -> Any:
    with open(path, "rb") as file:
        return load_from(file)


def load_from(file: BinaryIO, intercept: Intercept | None = None) -> Any:
    position, start = file.tell(), file.read(3)
    if not start:
        raise EOFError("the file is empty")
    if start not in _PARSL_HEADERS:
        file.seek(position)
    unpickler = _checking_unpickler(((start in _PARSL_HEADERS and _dill()) or pickle).Unpickler)(file)
    unpickler.intercept = intercept
    return unpickler.load()


@functools.cache
def _checking_unpickler(base: Any) -> Any:
    """Returns a subclass of the unpickler ``base`` that refuses another Python's bytecode and applies ``intercept``."""

    class Unpickler(base):  # type: ignore[misc]
        """An unpickler that finds the executor's names in this copy of it, whatever name the copy was loaded under."""

        def find_class(self, module: str, name: str) -> Any:
            if module.startswith(_INSTALLED_AS):
                inner = module.removeprefix(_INSTALLED_AS)
                module = _LOADED_AS + _MOVED.get(inner, inner)
            found = version_check.guard(module, name, super().find_class(module, name))
            return self.intercept(module, name, found) if self.intercept else found

    return Unpickler


class _ErrorTrackingFile:
    """Wraps a file and remembers a failed write, so that ``dump`` can tell a disk error from an unpicklable value."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = error
            raise


def dump(value: object, file: BinaryIO, parsl: bool, reducer: Callable[[object], Any] | None = None) -> None:
    """Pickles a value with cloudpickle, or for Parsl with its header and, if it is installed, dill.

    Parsl's readers are sure to have dill, and may lack cloudpickle.
    """
    base: Any = ((parsl and _dill()) or import_cloudpickle()).Pickler
    if reducer:

        class Pickler(base):  # type: ignore[misc]
            """A pickler that tries ``reducer`` first on each object."""

            def reducer_override(self, found: object) -> Any:
                inherited = getattr(super(), "reducer_override", lambda _: NotImplemented)
                return (reducer and reducer(found)) or inherited(found)

        base = Pickler
    sink = _ErrorTrackingFile(file)
    if parsl:
        sink.write(PARSL_DATA)
    try:
        base(sink, protocol=5).dump(value)
    except BaseException as error:
        if sink.error:
            raise sink.error from None
        raise Unpicklable from error
