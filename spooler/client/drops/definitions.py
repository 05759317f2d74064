"""Pickles the classes and functions of the submitter's script, for a job that turns out to need one.

A job may load a file that names ``__main__.Model``, though its function never mentions that class. So each call's
context has all the definitions. Most jobs never load them, so they must cost a submit next to nothing:

- Each name is pickled alone and without its functions' globals, and again only when it has changed.
- Of the script's data, only what the definitions use is taken, and only if it is small.
- An object with pickling code of its own is left out, since that code may be slow or have effects.
"""

import enum
import functools
import io
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from spooler.client.drops.code_survey import CodeSurvey
from spooler.executor.serialization import call_context, exceptions, pickles, reducers
from spooler.executor.serialization.call_context import Context, Part
from spooler.model.units import format_size

_MAX_DATA = 16 << 10
_MAX_DEFINITION = 256 << 10
_LRU_CACHE = type(functools.cache(len))
_DEFINITION_TYPES = (type, types.FunctionType, _LRU_CACHE)
_UNCHANGING = (
    *_DEFINITION_TYPES,
    *(int, float, complex, str, bytes, range, types.NoneType, enum.Enum, types.ModuleType, types.BuiltinFunctionType),
    *(property, staticmethod, classmethod, functools.cached_property, types.MemberDescriptorType),
)
_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")
_HARMLESS = {("torch", "device"), ("torch", "dtype"), ("spooler.executor.term", "_Live"), (reducers.__name__, "_Call")}


class LeftOut(Exception):
    """A value is not sent unasked. The message says why, as the end of a sentence."""


class _LimitedBuffer(io.BytesIO):
    """A buffer that ends the pickling as soon as the value turns out to be large."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise _too_large(self._limit)
        return super().write(data)


def _too_large(limit: int) -> LeftOut:
    return LeftOut(f"it is larger than {format_size(limit)}")


def pickle_part(value: object, survey: CodeSurvey) -> Part:
    """Pickles a small value without the script's globals, or raises ``LeftOut``."""
    script, needs = vars(sys.modules["__main__"]), set[str]()
    limit = _MAX_DEFINITION if issubclass(type(value), _DEFINITION_TYPES) else _MAX_DATA

    def reduce(found: Any, usual: Callable[[Any], Any]) -> Any:
        _check_is_harmless(found, limit)
        reduction = survey.reduce(found, usual)
        if type(found) is types.FunctionType and found.__globals__ is script and reducers.is_by_value(reduction):
            used = reduction[2][1]["__globals__"]
            needs.update(used)
            used.clear()
        return reduction

    try:
        pickles.dump(value, buffer := _LimitedBuffer(limit), parsl=False, reducer=reduce)
    except pickles.Unpicklable as error:
        cause = error.__cause__ or error
        if isinstance(cause, LeftOut) or not isinstance(cause, Exception):
            raise cause from None
        raise LeftOut(f"it cannot be pickled ({exceptions.summary(cause)})") from None
    return Part(buffer.getvalue(), tuple(sorted(needs | (survey.annotated & script.keys()))))


def _check_is_harmless(found: Any, limit: int) -> None:
    """Raises ``LeftOut`` unless pickling the object runs only the standard library's code, and reads no file."""
    kind: Any = type(found)
    if issubclass(kind, type) or (kind.__module__, kind.__name__) in _HARMLESS:
        return
    if _package_of(kind) == "numpy":
        if getattr(found, "nbytes", 0) > limit:
            raise _too_large(limit)
    elif issubclass(kind, io.IOBase | Future) or not _is_pickled_by_python(kind):
        raise LeftOut(f"it holds a {kind.__name__}")


def _is_pickled_by_python(kind: type) -> bool:
    methods = (getattr(kind, name, object) for name in _PICKLING_METHODS)
    owners = {_package_of(getattr(method, "__objclass__", method)) for method in methods}
    return owners <= sys.stdlib_module_names


def _package_of(definition: object) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


@dataclass(frozen=True)
class _Entry:
    """The outcome of pickling one name, and what is needed to tell whether it still holds."""

    identity: tuple[object, ...]
    part: Part | None
    reason: str = ""
    value: object = None
    """Keeps ``identity`` from being reused. A value that was left out may be large, so it is not kept."""
    classes: tuple[tuple[type, tuple[object, ...]], ...] = ()
    """Each class in the pickle, with the values of its attributes."""
    may_change: bool = False

    def holds_for(self, value: object) -> bool:
        if self.may_change or self.identity != _identity(value):
            return False
        for kind, attributes in self.classes:
            now = vars(kind).values()
            if len(now) != len(attributes) or not all(map(operator.is_, now, attributes)):
                return False
        return True


def _identity(value: Any) -> tuple[object, ...]:
    """Returns what tells a value from an earlier one at the same address, and from itself before it was emptied."""
    return id(value), type(value), len(value) if type(value) in (list, dict, set, str, bytes, tuple) else None


def _entry_for(value: object) -> _Entry:
    survey = CodeSurvey()
    try:
        part = pickle_part(value, survey)
    except LeftOut as error:
        return _Entry(_identity(value), None, str(error))
    classes = tuple((kind, tuple(vars(kind).values())) for kind in survey.classes)
    may_change = not _is_unchanging(value) or any(map(_has_mutable_attribute, survey.classes))
    return _Entry(_identity(value), part, "", value, classes, may_change)


def _is_unchanging(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_unchanging, value))
    return issubclass(type(value), _UNCHANGING) or _package_of(type(value)) in ("typing", "pathlib", "re", "logging")


def _has_mutable_attribute(kind: type) -> bool:
    if issubclass(kind, enum.Enum | tuple):  # theirs are made by Python, and stay as they are
        return False
    own = (value for name, value in vars(kind).items() if not name.startswith(("__", "_abc_")))
    return not all(map(_is_unchanging, own))


class Script:
    """The submitter's ``__main__``. It keeps what it has pickled, so a later submit only checks for changes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._packed: tuple[dict[str, Part], bytes] = {}, b""

    def add_to(self, context: Context, wanted: Iterable[str]) -> Context:
        """Returns the context with the script's own definitions, the names in ``wanted``, and what all those use."""
        script = dict(vars(sys.modules["__main__"]))
        own = own_definitions(script)
        pending = [*wanted, *own]
        entries: dict[str, _Entry] = {}
        with self._lock:
            while pending:
                if (name := pending.pop()) in entries or name not in script:
                    continue
                entry = self._entries.get(name)
                if not entry or not entry.holds_for(script[name]):
                    entry = _entry_for(script[name])
                entries[name] = entry
                if entry.part:
                    pending += entry.part.needs
            self._entries = entries
            data = {name: entry.part for name, entry in entries.items() if entry.part}
            definitions = {name: data.pop(name) for name in own if name in data}
            if self._packed[0] != definitions:
                self._packed = definitions, call_context.pack(definitions)
            return context._replace(
                script=script.get("__file__"),
                definitions=self._packed[1],
                data={name: (part.data, part.needs) for name, part in data.items()},
                left_out={name: entry.reason for name, entry in entries.items() if not entry.part},
            )


def own_definitions(script: dict[str, Any]) -> list[str]:
    """Returns the names of the classes and functions that the script has defined itself."""
    return [
        name
        for name, value in script.items()
        if issubclass(type(value), _DEFINITION_TYPES) and getattr(value, "__module__", None) == "__main__"
    ]


def names_looked_up(survey: CodeSurvey) -> list[str]:
    """Returns the script's names that the surveyed code may reach without mentioning them."""
    script = vars(sys.modules["__main__"])
    is_by_text = not survey.globals.isdisjoint(("globals", "eval", "exec"))
    if is_by_text and any(function.__globals__ is script for function in survey.functions):
        return [name for name in list(script) if not name.startswith("_") or name in survey.names | survey.annotated]
    names = sorted(name for name in survey.annotated if name in script)
    if "__subclasses__" in survey.names:
        names += [name for name in own_definitions(dict(script)) if isinstance(script[name], type)]
    return names
