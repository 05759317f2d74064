"""Sums of attempts, and how one that spans several periods is divided among them."""

from operator import add
from typing import NamedTuple

from spooler.model.api import OUTCOMES


class Totals(NamedTuple):
    """What some attempts add to a period. Times are whole milliseconds, so a sum is the same in any order.

    The ledger's table ``totals`` has a column for each field.
    """

    # These count in the period in which an attempt started.
    longest_wait: int = 0
    attempts: int = 0
    jobs: int = 0
    waits: int = 0
    """How many of the attempts have a known wait."""
    wait: int = 0

    # These count where it ended.
    completed: int = 0
    failed: int = 0
    timeout: int = 0
    out_of_memory: int = 0
    lost: int = 0
    cancelled: int = 0
    preempted: int = 0
    requeued: int = 0

    # These are spread evenly over its time.
    cpu_booked: int = 0
    cpu_unmeasured: int = 0
    """The part of ``cpu_booked`` whose use is not known."""
    cpu_used: int = 0
    gpu_booked: int = 0
    gpu_unmeasured: int = 0
    gpu_used: int = 0
    gpu_idle: int = 0

    def plus(self, other: "Totals") -> "Totals":
        values = list(map(add, self, other))
        values[0] = max(self.longest_wait, other.longest_wait)
        return tuple.__new__(Totals, values)

    @property
    def ended(self) -> int:
        return sum(self[_ENDS:_SPREAD])


_ENDS, _SPREAD = Totals._fields.index(OUTCOMES[0]), Totals._fields.index("cpu_booked")
NOTHING = Totals()


class Group(NamedTuple):
    """Attempts of one user and name that lie within the same period, or a single one that may reach beyond it."""

    user: str
    name: bytes
    started: int
    ended: int
    totals: Totals

    def part(self, since: int, until: int) -> Totals:
        """What falls into a period, which excludes ``until``. The parts of adjacent periods add up exactly."""
        started, ended, totals = self.started, self.ended, self.totals
        if since <= started and ended < until:
            return totals
        length = ended - started
        first, last = (min(max(edge - started, 0), length) for edge in (since, until))
        return Totals(
            *(totals if since <= started < until else NOTHING)[:_ENDS],
            *(totals if since <= ended < until else NOTHING)[_ENDS:_SPREAD],
            *[amount and amount * last // length - amount * first // length for amount in totals[_SPREAD:] if length],
        )
