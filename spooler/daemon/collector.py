"""Keeps the pauses of Python's garbage collector short.

A full collection visits every object, which takes a quarter of a second beside 100,000 queued jobs. So whatever
survives a slow one is frozen, and later ones pass it over. A frozen object is still freed with its last reference.
Only those in cycles have to wait for ``thaw``.
"""

import contextlib
import gc
import time
from collections.abc import Iterator

_SLOW = 0.02


class Collector:
    """Freezes the survivors of each slow collection while it is watching."""

    def __init__(self) -> None:
        self._began = 0.0
        self._has_frozen = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Also freezes what has been loaded so far, and turns the collector on."""
        gc.freeze()
        gc.enable()
        gc.callbacks.append(self._on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] < 2:
            return
        if phase == "start":
            self._began = time.thread_time()
        elif time.thread_time() - self._began > _SLOW:
            gc.freeze()
            self._has_frozen = True

    def thaw(self) -> None:
        """Collects the cycles that were frozen. Call it while there are few jobs, since it visits everything."""
        if self._has_frozen:
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            self._has_frozen = False
