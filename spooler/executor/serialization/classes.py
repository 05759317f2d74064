"""Loads a class that was pickled by value, and leaves it alone if this process already has it.

cloudpickle gives each such class an id, so that an instance which comes back is of the class that went out. But it then
sets all the attributes of that class again, from the pickle. The methods would from then on read a copy of the globals
as the job left them, and no longer those of the script.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

MEMBERS = "spool_members"
"""Where an enum's pickle has its members' own attributes: a key in the part of the state that cloudpickle ignores."""

_unfinished: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that a load has made and not yet filled. If that load fails, the next one must fill them."""


def guard(name: str, found: Any, redefine: bool) -> Any:
    """Returns what an unpickler should use for ``found``, which is cloudpickle's function ``name``.

    With ``redefine``, a class that is already there does take the pickle's attributes.
    """

    def make_class(*arguments: Any) -> Any:
        # Even a class that is thrown away would run its base's __init_subclass__, and so enter the user's registries.
        known = sys.modules[found.__module__]._DYNAMIC_CLASS_TRACKER_BY_ID.get(arguments[-2])
        if known is not None:
            return known
        _unfinished.add(made := found(*arguments))
        return made

    def fill_class(kind: Any, state: Any) -> Any:
        if redefine or kind in _unfinished:
            found(kind, state)
            for member, attributes in state[1].get(MEMBERS, {}).items():
                vars(kind[member]).update(attributes)
            _unfinished.discard(kind)
        return kind

    if name in ("_make_skeleton_class", "_make_skeleton_enum"):
        return make_class
    return fill_class if name == "_class_setstate" else found
