"""How the daemon's tasks wait for each other."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Wakeup(asyncio.Event):
    """An event that a stage sleeps on until its next deadline."""

    async def wait(self, at_most: float = math.inf) -> bool:  # type: ignore[override]
        """Returns with the event set, whether someone set it or the time is up."""
        if at_most == math.inf or self.is_set():
            return await super().wait()
        timer = asyncio.get_running_loop().call_later(at_most, self.set)
        try:
            return await super().wait()
        finally:
            timer.cancel()


class Broadcast(Generic[_T]):
    """Passes each published value to whoever is listening at that moment. Nothing is kept for later listeners."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[_T], None]] = []

    def publish(self, news: _T) -> None:
        for listener in list(self._listeners):
            listener(news)

    @contextlib.contextmanager
    def listening(self, listener: Callable[[_T], None]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def next(self, matters: Callable[[_T], bool] = lambda _: True) -> None:
        """Waits until a value is published for which ``matters`` is true."""
        heard = asyncio.Event()
        with self.listening(lambda news: heard.set() if matters(news) else None):
            await heard.wait()
