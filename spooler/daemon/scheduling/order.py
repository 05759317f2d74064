"""Which user is served next: fair share decides, except that jobs which have waited long go first.

Ageing must not hand the machine to whoever has the longest queue. So a newcomer goes ahead of aged jobs, and ageing is
off while their owners have had much of the machine. A user who is served nothing at all goes first in any case.
"""

from collections.abc import Collection
from enum import IntEnum, auto

from spooler.daemon.scheduling.bookings import Capacity
from spooler.daemon.scheduling.outlook import AGES_AFTER, Outlook
from spooler.daemon.scheduling.turn import LOOK_AHEAD, Turn
from spooler.model.target import Key

_MUCH = 1 / 2


class _Place(IntEnum):
    """The groups of users, in the order in which they are served."""

    UNSERVED = auto()
    NEWCOMER = auto()
    AGED = auto()
    BY_SHARE = auto()


Rank = tuple[_Place, float, Key]


class Order:
    """Ranks the users of one pass by their next jobs. The lowest rank is served first."""

    def __init__(self, turns: Collection[Turn], capacity: Capacity, now: float, outlook: Outlook | None) -> None:
        self._aged_if_before = now - AGES_AFTER
        self._little_use = capacity.cpus * LOOK_AHEAD
        with_aged = [
            turn
            for turn in turns
            if outlook and any(outlook.queued_at(head.job) <= self._aged_if_before for head in turn.heads)
        ]
        self._outlook = outlook if with_aged else None
        self._is_ageing_on = bool(outlook and sum(turn.user.use for turn in with_aged) < _MUCH * outlook.full_use)

    def is_newcomer(self, turn: Turn) -> bool:
        """Whether the user runs nothing, and has lately used less than the whole machine for ten minutes."""
        return not turn.runs_ordinary_jobs and turn.user.use < self._little_use

    def rank(self, turn: Turn) -> Rank:
        head, share = turn.heads[0], turn.use / turn.user.caps.weight
        if self._outlook:
            queued_at = self._outlook.queued_at(head.job)
            if (unserved_since := max(queued_at, turn.served_at)) <= self._aged_if_before:
                return _Place.UNSERVED, unserved_since, head.key
            if self.is_newcomer(turn):
                return _Place.NEWCOMER, share, head.key
            if self._is_ageing_on and queued_at <= self._aged_if_before:
                return _Place.AGED, queued_at, head.key
        return _Place.BY_SHARE, share, head.key
