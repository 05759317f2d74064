"""Waking a stage that otherwise sleeps until its next deadline."""

import asyncio
import math


class Wakeup(asyncio.Event):
    async def wait(self, at_most: float = math.inf) -> bool:  # type: ignore[override]
        """Returns with the bell set, whether it was rung or the time is up."""
        if at_most == math.inf or self.is_set():
            return await super().wait()
        timer = asyncio.get_running_loop().call_later(at_most, self.set)
        try:
            return await super().wait()
        finally:
            timer.cancel()
