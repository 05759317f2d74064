"""Reads and writes a job's pickles, which are either plain or start with Parsl's header.

Loading a pickle runs code, so callers must load only their own user's files.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import os
import pickle
import sys
from types import ModuleType
from typing import Any, BinaryIO, Callable

from . import classes, reducers, version_check

_INSTALLED_AS = "spooler.executor."
_BOOTED_AS = "_spooler_executor."
_LOADED_AS = __name__.removesuffix("serialization.pickles")
_MOVED = {"bytecode": "serialization.version_check"}
"""Modules of the executor that a result from 0.1.0 can name, and where they are now."""
PARSL_DATA = b"02\n"
_PARSL_HEADERS = (b"C2\n", PARSL_DATA, b"01\n")

Intercept = Callable[[str, str, Any], Any]
"""A hook that gets a module's name, a name in it and the object found there, and returns the object to use instead."""

Reducer = Callable[[Any, Callable[[Any], Any]], Any]
"""A hook that gets an object and the function that would otherwise reduce it, and returns the reduction to use."""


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


def load_from(file: BinaryIO, intercept: Intercept | None = None, redefine: bool = False) -> Any:
    """Unpickles a value. A class in it that this process already has stays as it is, unless ``redefine`` is set."""
    position, start = file.tell(), file.read(3)
    if not start:
        raise EOFError("the file is empty")
    if start not in _PARSL_HEADERS:
        file.seek(position)
    unpickler = _checking_unpickler(((start in _PARSL_HEADERS and _dill()) or pickle).Unpickler)(file)
    unpickler.intercept, unpickler.redefine = intercept, redefine
    return unpickler.load()


def load_nested(file: BinaryIO) -> Any:
    """Unpickles a value that may have further pickles inside it, as a chunk's result has one for each call."""
    return load_from(file, lambda module, name, found: _loads if found is pickle.loads else found)


def _loads(data: bytes, /, **options: Any) -> Any:
    return pickle.loads(data, **options) if options else load_from(io.BytesIO(data))


@functools.cache
def _checking_unpickler(base: Any) -> Any:
    """Returns a subclass of the unpickler ``base`` that refuses another Python's bytecode and applies ``intercept``."""

    class Unpickler(base):  # type: ignore[misc]
        """An unpickler that finds the executor's names in this copy of it, whatever name the copy was loaded under."""

        def find_class(self, module: str, name: str) -> Any:
            if module.startswith((_INSTALLED_AS, _BOOTED_AS)):
                inner = module.removeprefix(_INSTALLED_AS).removeprefix(_BOOTED_AS)
                if inner == "term":  # a process must have one SIGTERM handler, which is that of spooler.current
                    with contextlib.suppress(ImportError):
                        return super().find_class(_INSTALLED_AS + inner, name)
                module = _LOADED_AS + _MOVED.get(inner, inner)
            found = version_check.guard(module, name, super().find_class(module, name))
            if "cloudpickle" in module:
                found = classes.guard(name, found, self.redefine)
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


def dump(value: object, file: BinaryIO, parsl: bool, reducer: Reducer | None = None) -> None:
    """Pickles a value with cloudpickle, or for Parsl with its header and, if it is installed, dill.

    Parsl's readers are sure to have dill, and may lack cloudpickle.
    """
    sink = _ErrorTrackingFile(file)
    if parsl:
        sink.write(PARSL_DATA)
    pickler = _mending_pickler(((parsl and _dill()) or import_cloudpickle()).Pickler)(sink, protocol=5)
    pickler.reducer = reducer
    try:
        pickler.dump(value)
    except BaseException as error:
        if sink.error:
            raise sink.error from None
        raise Unpicklable from error


@functools.cache
def _mending_pickler(base: Any) -> Any:
    """Returns a subclass of the pickler ``base`` that applies ``reducer``, and for cloudpickle our own reducers."""
    is_cloudpickle = "cloudpickle" in base.__module__

    class Pickler(base):  # type: ignore[misc]
        """A pickler that lets ``reducer`` decide on each object."""

        def reducer_override(self, found: object) -> Any:
            return self.reducer(found, self._reduce) if self.reducer else self._reduce(found)

        def _reduce(self, found: object) -> Any:
            return reducers.reduce(found, super().reducer_override) if is_cloudpickle else NotImplemented

    return Pickler
