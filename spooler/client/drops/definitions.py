"""Pickles the classes and functions of the submitter's script, for a job that turns out to need one.

A job may load a file that names ``__main__.Model``, though its function never mentions that class. So each call's
context has all the definitions. Most jobs never load them, so they must cost a submit next to nothing:

- Each name is pickled alone and without its functions' globals, and again only when it has changed.
- Of the script's data, only what the definitions use is taken, and only if it is small.
- An object with pickling code of its own is left out, since that code may be slow or have effects.

The user did not choose to send any of this, so a text whose name suggests a secret is left out too.
"""

import builtins
import enum
import functools
import io
import itertools
import operator
import re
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
_HARMLESS = {
    ("torch", "device"),
    ("torch", "dtype"),
    ("torch.storage", "TypedStorage"),  # of a tensor that has been checked
    ("spooler.executor.term", "_Live"),
    (reducers.__name__, "_Call"),
}
_PASSWORD = r"(?i)passw(or)?d|passphrase|secret|credential"
_KEY = r"(?i)(token|key|auth)$"
_SHORTEST_KEY = 16  # leaves PAD_TOKEN and SORT_KEY alone
_END = (object(),)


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


def pickle_part(name: str, value: object, survey: CodeSurvey) -> Part:
    """Pickles a small value without the script's globals, or raises ``LeftOut``."""
    if _is_secret(name, value):
        raise LeftOut("its name suggests a secret")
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
    # A name that has no value yet is listed too, since this pickle may still be in use when it gets one.
    needs |= survey.globals - script.keys() - vars(builtins).keys()
    return Part(buffer.getvalue(), tuple(sorted(needs | (survey.annotated & script.keys()))))


def _is_secret(name: str, value: Any) -> bool:
    if type(value) not in (str, bytes):
        return False
    return bool(re.search(_PASSWORD, name) or (len(value) >= _SHORTEST_KEY and re.search(_KEY, name)))


def _check_is_harmless(found: Any, limit: int) -> None:
    """Raises ``LeftOut`` unless pickling the object runs only the standard library's code, and reads no file."""
    kind: Any = type(found)
    if issubclass(kind, type) or (kind.__module__, kind.__name__) in _HARMLESS:
        return
    if _package_of(kind) == "numpy":
        if getattr(found, "nbytes", 0) > limit:
            raise _too_large(limit)
    elif (kind.__module__, kind.__name__) == ("torch", "Tensor"):
        if not found.is_cpu or str(found.layout) != "torch.strided":
            raise LeftOut("it holds a tensor that is sparse or not on the CPU")
        if found.untyped_storage().nbytes() > limit:
            raise _too_large(limit)
    elif issubclass(kind, io.IOBase | Future) or not _is_pickled_by_python(kind):
        raise LeftOut(f"it holds a {kind.__name__}")


def _is_pickled_by_python(kind: type) -> bool:
    methods = (getattr(kind, name, object) for name in _PICKLING_METHODS)
    owners = {_package_of(getattr(method, "__objclass__", method)) for method in methods}
    return owners <= sys.stdlib_module_names


def _package_of(definition: object) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


class _Contents:
    """Tells whether a pickled value has been changed in place, at a fraction of the cost of pickling it again.

    It keeps a live view of each container in the value, and the objects that those held at the time.
    """

    def __init__(self, value: object, survey: CodeSurvey) -> None:
        self._views: list[Iterable[object]] = []
        self._visited: dict[int, object] = {}
        self._is_complete = (
            self._watch(value)
            and all(map(self._watch_class, survey.classes))
            and all(map(self._watch_function, survey.functions))
        )
        self._held = list(itertools.chain(*self._views))

    def are_unchanged(self) -> bool:
        now = list(itertools.chain(*self._views))
        return self._is_complete and len(now) == len(self._held) and all(map(operator.is_, now, self._held))

    def _watch(self, value: Any) -> bool:
        """Adds the containers in a value. Returns False if it has a part whose changes cannot be seen this way."""
        kind = type(value)
        if issubclass(kind, _UNCHANGING) or id(value) in self._visited:
            return True
        self._visited[id(value)] = value
        if kind is dict:
            self._views += value, value.values(), _END
            return all(map(self._watch, [*value, *value.values()]))
        if kind in (list, set):
            self._views += value, _END
        if kind in (list, set, tuple, frozenset):
            return all(map(self._watch, value))
        is_record = kind.__name__ in ("Namespace", "SimpleNamespace") or hasattr(kind, "__dataclass_fields__")
        if is_record and not hasattr(kind, "__slots__") and not issubclass(kind, dict | list):
            return self._watch(vars(value))
        return _package_of(kind) in ("typing", "pathlib", "re", "logging")

    def _watch_class(self, kind: type) -> bool:
        self._views += vars(kind).values(), _END
        own = [value for name, value in vars(kind).items() if not name.startswith(("__", "_abc_"))]
        return issubclass(kind, enum.Enum | tuple) or all(map(self._watch, own))  # Python makes those two's own

    def _watch_function(self, function: types.FunctionType) -> bool:
        if function.__name__.startswith("__"):  # those that a dataclass is given have closures which never change
            return True
        try:
            enclosed = [type(cell.cell_contents) for cell in function.__closure__ or ()]
        except ValueError:  # a variable that has no value yet
            return False
        held = vars(function), function.__defaults__, function.__kwdefaults__
        return all(issubclass(kind, _DEFINITION_TYPES) for kind in enclosed) and all(map(self._watch, held))


@dataclass(frozen=True)
class _Entry:
    """The outcome of pickling one name, and what is needed to tell whether it still holds."""

    identity: tuple[object, ...]
    """Stands for a value that was left out. That may be large, so it is not kept."""
    part: Part | None
    reason: str = ""
    value: object = None
    contents: _Contents | None = None

    def holds_for(self, value: object) -> bool:
        if self.contents:
            return value is self.value and self.contents.are_unchanged()
        return self.identity == _identity(value)


def _identity(value: Any) -> tuple[object, ...]:
    """Returns what tells a value from an earlier one at the same address, and from itself before it was emptied."""
    return id(value), type(value), len(value) if type(value) in (list, dict, set, str, bytes, tuple) else None


def _entry_for(name: str, value: object) -> _Entry:
    survey = CodeSurvey()
    try:
        part = pickle_part(name, value, survey)
    except LeftOut as error:
        return _Entry(_identity(value), None, str(error))
    return _Entry((), part, "", value, _Contents(value, survey))


class Script:
    """The submitter's ``__main__``. It keeps what it has pickled, so a later submit only checks for changes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._asked: list[str] | None = None
        self._undefined: set[str] = set()
        self._packed: tuple[dict[str, Part], bytes] = {}, b""
        self._fields: dict[str, Any] = {}

    def add_to(self, context: Context, wanted: Iterable[str]) -> Context:
        """Returns the context with the script's own definitions, the names in ``wanted``, and what all those use."""
        script = dict(vars(sys.modules["__main__"]))
        own = own_definitions(script)
        asked = [*wanted, *own]
        with self._lock:
            if asked != self._asked or not self._is_current(script):
                self._asked = None  # in case the update is interrupted
                self._update(script, own, list(asked))
                self._asked = asked
            return context._replace(script=script.get("__file__"), **self._fields)

    def _is_current(self, script: dict[str, Any]) -> bool:
        return script.keys().isdisjoint(self._undefined) and all(
            name in script and entry.holds_for(script[name]) for name, entry in self._entries.items()
        )

    def _update(self, script: dict[str, Any], own: list[str], pending: list[str]) -> None:
        entries: dict[str, _Entry] = {}
        self._undefined = set()
        while pending:
            if (name := pending.pop()) not in script:
                self._undefined.add(name)
            elif name not in entries:
                entry = self._entries.get(name)
                if not entry or not entry.holds_for(script[name]):
                    entry = _entry_for(name, script[name])
                entries[name] = entry
                if entry.part:
                    pending += entry.part.needs
        self._entries = entries
        data = {name: entry.part for name, entry in entries.items() if entry.part}
        definitions = {name: data.pop(name) for name in own if name in data}
        if self._packed[0] != definitions:
            self._packed = definitions, call_context.pack(definitions)
        self._fields = {
            "definitions": self._packed[1],
            "data": {name: (part.data, part.needs) for name, part in data.items()},
            "left_out": {name: entry.reason for name, entry in entries.items() if not entry.part},
        }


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
        history = ("In", "Out") if "get_ipython" in script else ()
        named = survey.names | survey.annotated
        return [name for name in list(script) if name in named or not (name.startswith("_") or name in history)]
    names = sorted(name for name in survey.annotated if name in script)
    if "__subclasses__" in survey.names:
        names += [name for name in own_definitions(dict(script)) if isinstance(script[name], type)]
    return names
