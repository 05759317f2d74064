"""Splits long work into short turns, so that one user's large request does not hold up the others."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

_T = TypeVar("_T")

_TURN = 0.005
COST_OF_A_CHANGE = 0.0003
"""The seconds that a changed job costs after the turn, when its row and its status.json are written."""
PAUSE = 0.001
"""The wait between two turns. A request takes several rounds of the loop, which all fit into it if nothing is due."""


async def in_turns(items: Iterable[_T], later_cost: float = 0.0) -> AsyncIterator[_T]:
    """Yields the items, and lets other tasks run whenever the work on them has taken a turn's time.

    Anything may change between two items. ``items`` must not be a view of something that does, or an open query.
    ``later_cost`` counts against the turn for each item.
    """
    ends = time.monotonic() + _TURN
    for item in items:
        yield item
        ends -= later_cost
        if time.monotonic() > ends:
            await give_way()
            ends = time.monotonic() + _TURN


async def give_way() -> None:
    await asyncio.sleep(0)  # so that the commit of this turn's changes does not use up the pause
    await asyncio.sleep(PAUSE)
