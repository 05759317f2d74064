"""Pickles those objects, mostly of the standard library, that cloudpickle refuses, or copies wrongly.

Both calls and results go through here. What it writes names only the standard library and cloudpickle, so that a reader
needs no Spooler, and no particular version of it.
"""

from __future__ import annotations

import enum
import functools
import importlib
import sys
import threading
import types
import weakref
from typing import Any, Callable

from .classes import MEMBERS

_LRU_CACHE = type(functools.lru_cache(len))
_DISPATCH = functools.singledispatch(len).dispatch.__code__
_SET_BY_ENUM = frozenset({"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"})
_SINGLETONS = {
    "_MISSING_TYPE": ("dataclasses", "MISSING"),
    "_KW_ONLY_TYPE": ("dataclasses", "KW_ONLY"),
    "_HAS_DEFAULT_FACTORY_CLASS": ("dataclasses", "_HAS_DEFAULT_FACTORY"),
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
}
"""Objects of which each process must use its own, by the name of their type: the module, and the name in it.

``from random import gauss`` binds a method of the global generator. With a copy of that, every job would draw the same
numbers, whatever seed it set.
"""


class _Call:
    """An object that unpickles as the value of a call. It is callable, so that it can stand first in a reduction."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self, *arguments: object) -> Any:
        return self._function(*self._arguments)(*arguments)

    def __reduce__(self) -> Any:
        return self._function, self._arguments


def reduce(found: Any, by_cloudpickle: Callable[[Any], Any]) -> Any:
    """Returns the reduction of an object, or NotImplemented to have it pickled in the usual way."""
    kind = type(found)
    if kind is types.FunctionType:
        if getattr(dispatch := vars(found).get("dispatch"), "__code__", None) is _DISPATCH:
            _clear_dispatch_cache(dispatch)
        return by_cloudpickle(found)
    if issubclass(kind, type):
        reduction = by_cloudpickle(found)
        return _completed_class(found, reduction) if is_by_value(reduction) else reduction
    if kind is not types.ModuleType and issubclass(kind, types.ModuleType) and (name := _imported_as(found)):
        return importlib.import_module, (name,)  # cloudpickle refuses a subclass, such as torch.backends.cudnn
    if kind is _LRU_CACHE and not _is_importable(found):
        state = {name: value for name, value in vars(found).items() if name != "cache_parameters"}
        return _Call(functools.lru_cache, *found.cache_parameters().values()), (found.__wrapped__,), state
    if issubclass(kind, functools.cached_property) and "lock" in vars(found):  # until Python 3.12
        return object.__new__, (kind,), vars(found) | {"lock": _Call(threading.RLock)}
    if kind is weakref.WeakKeyDictionary:  # singledispatch has one
        return kind, (), None, None, iter(list(found.items()))
    if kind.__name__ in _SINGLETONS:
        module, name = _SINGLETONS[kind.__name__]
        if getattr(sys.modules.get(module), name, None) is found:
            return getattr, (_Call(importlib.import_module, module), name)
    return NotImplemented


def is_by_value(reduction: Any) -> bool:
    """Tells whether cloudpickle's reduction of a function or a class holds its definition, and not just its name."""
    return reduction is not NotImplemented and len(reduction) == 6


def _imported_as(module: Any) -> str | None:
    """Returns the name that imports a module, unless cloudpickle has been told to copy it."""
    name = getattr(module, "__name__", "")
    by_value = sys.modules["cloudpickle"].list_registry_pickle_by_value()
    is_copied = any(f"{name}.".startswith(f"{package}.") for package in by_value)
    return name if sys.modules.get(name) is module and name != "__main__" and not is_copied else None


def _is_importable(function: Any) -> bool:
    module = getattr(function, "__module__", None)
    found: Any = None if module in (None, "__main__") else sys.modules.get(module)
    for part in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return getattr(found, "__func__", found) is function


def _clear_dispatch_cache(dispatch: Any) -> None:
    """Empties the cache of a ``singledispatch`` function, whose keys are any classes that it was called with."""
    for cell in dispatch.__closure__:
        if type(cell.cell_contents) is weakref.WeakKeyDictionary:
            cell.cell_contents.clear()


def _completed_class(kind: Any, reduction: Any) -> Any:
    """Adds to cloudpickle's reduction of a class what that leaves out: slots, a nested name and an enum's members."""
    make, arguments, (attributes, extra), *rest = reduction
    if issubclass(kind, enum.Enum):
        members = {name: member._value_ for name, member in kind.__members__.items()}  # with the aliases
        own = {
            name: {key: value for key, value in vars(member).items() if key not in _SET_BY_ENUM}
            for name, member in kind.__members__.items()
        }
        attributes = {name: value for name, value in attributes.items() if name not in members}
        return make, (*arguments[:3], members, *arguments[4:]), (attributes, extra | {MEMBERS: own}), *rest
    namespace = dict(arguments[3])
    # A copy without slots keeps the fields in a __dict__, and its instances cannot then be loaded as the original's.
    has_slots = "__slots__" in vars(kind) and ("__dict__" not in vars(kind) or "__dict__" in kind.__slots__)
    if has_slots and not issubclass(kind, tuple):  # NamedTuple sets them itself
        namespace["__slots__"] = kind.__slots__
    if "<locals>" not in kind.__qualname__:  # pickle refuses a local name, while a job can find the bare one
        namespace["__qualname__"] = kind.__qualname__
    return make, (*arguments[:3], namespace, *arguments[4:]), (attributes, extra), *rest
