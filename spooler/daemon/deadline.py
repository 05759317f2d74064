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
    not_before: float = 0.0
    """When the limit was last changed. One that was cut to less than the job had run still leaves it its grace."""

    @property
    def term_at(self) -> float:
        return max(self.since + (self.limit or math.inf), self.not_before)

    @property
    def kill_at(self) -> float:
        return self.term_at + self.grace
