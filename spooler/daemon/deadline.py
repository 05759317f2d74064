"""When an attempt has to end."""

import math
from typing import NamedTuple


class Deadline(NamedTuple):
    """A time limit, counted from a moment on the monotonic clock, and the grace between TERM and KILL.

    A running attempt's limit is in its record and nowhere else. ``Attempt.deadline`` reads it from there for the
    scheduler, the kill timer and the supervisor of an orphan, and the launcher reads the same line.
    """

    since: float
    limit: float | None
    grace: float

    @property
    def term_at(self) -> float:
        return self.since + (self.limit or math.inf)

    @property
    def kill_at(self) -> float:
        return self.term_at + self.grace
