"""Reuses costly answers, so that pages which refresh themselves take only a small share of the daemon and the disk."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

_Value = TypeVar("_Value")

_TIMES_ITS_COST = 10
_LONGEST = 60.0


@dataclass
class _Entry:
    """One value. Its lock is held while it is worked out, so that several tabs share the work."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    expires: float = -math.inf


class Cache:
    """Keeps the latest few values, each for ten times as long as it took to get. So a cheap one is always fresh."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, work_out: Callable[[], _Value], at_least: float = 0.0) -> _Value:
        """``at_least`` is for how many seconds a new value is kept however cheap it was."""
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            self._entries.move_to_end(key)
            if len(self._entries) > self._most:
                self._entries.popitem(last=False)
        with entry.lock:
            if (began := time.monotonic()) >= entry.expires:
                entry.value = work_out()
                now = time.monotonic()
                entry.expires = now + max(at_least, min(_LONGEST, (now - began) * _TIMES_ITS_COST))
            value: _Value = entry.value
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
