"""One user's part in a scheduling pass: their next jobs, what they hold, and their caps."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from spooler.daemon.scheduling.bookings import Capacity, Running
from spooler.daemon.scheduling.waits import GroupLimit, Wait
from spooler.model.settings import UserLimits
from spooler.model.states import ReasonCode
from spooler.model.status import Status
from spooler.model.target import Key
from spooler.model.units import format_size, plural

LOOK_AHEAD = 600.0
"""A running job counts as if it had run this much longer, so that users of equal use take turns within one pass."""


@dataclass(frozen=True)
class UserState:
    """What the scheduler needs to know about one user."""

    use: float = 0.0
    """Their fair-share use in CPU-seconds, in which older use counts for less."""
    served_at: float = -math.inf
    """When one of their jobs last started or ended. Preemptible ones do not count."""
    caps: UserLimits = field(default_factory=UserLimits)
    barred: str | None = None
    most_without_cpus: int | None = None
    group_limits: Mapping[int | str, GroupLimit] = field(default_factory=dict)
    """The limits on groups of their jobs, besides those in the jobs' own ``caps``."""


class Head(NamedTuple):
    """The first job of a lane, and the rest of the lane. A user's heads sort in the order in which they are served."""

    minus_priority: int
    key: Key
    job: Status
    lane: Iterator[Status]


class Turn:
    """One user's state during a pass: the first job of each of their lanes, and what their running jobs hold."""

    def __init__(self, user: UserState, running: Iterable[Running], capacity: Capacity) -> None:
        self.user = user
        self.heads: list[Head] = []
        """A heap."""
        self.use = user.use
        self.served_at = user.served_at
        self.runs_ordinary_jobs = False
        self._capacity = capacity
        self._cpus = self._mem = self._without_cpus = self._preemptible_without_cpus = 0
        self._running_in: defaultdict[int | str, int] = defaultdict(int)
        self._cards: set[int] = set()
        self._at_cap: set[str] = set()
        self._lends = False
        for job in running:
            self.count_start(job)

    def line_up(self, job: Status, lane: Iterator[Status]) -> Head:
        heapq.heappush(self.heads, head := Head(-job.priority, job.key, job, lane))
        return head

    def remove(self, head: Head) -> None:
        if head is self.heads[0]:
            heapq.heappop(self.heads)
        else:
            self.heads.remove(head)
            heapq.heapify(self.heads)

    def count_start(self, job: Running) -> None:
        self.use += job.cost(self._capacity) * LOOK_AHEAD
        for group in job.job.groups:
            self._running_in[group] += 1
        request, allocation = job.booked or (job.request, job.allocation)
        self._lends = self._lends or bool(job.booked)
        if job.job.preemptible and not job.booked:
            self._preemptible_without_cpus += not request.cpus
            return
        self.runs_ordinary_jobs = True
        self.served_at = max(self.served_at, job.started)
        self._cpus += request.cpus
        self._without_cpus += not request.cpus
        self._mem += request.mem or 0
        self._cards.update(allocation.gpus)

    def limit_of_group(self, job: Status) -> Wait | None:
        if not job.groups:
            return None
        if full := [cap for group, cap in job.caps.items() if self._running_in[group] >= cap]:
            return Wait(ReasonCode.AT_ONCE, f"waiting at its limit of {full[0]} at once")
        for group in job.groups:
            if (limit := self.user.group_limits.get(group)) and self._running_in[group] >= limit.most:
                return limit.wait
        return None

    def obstacle(self, job: Status, cards: tuple[int, ...] | None, is_its_turn: bool = True) -> Wait | None:
        """Why the user may not start this job: they are barred, or it would exceed one of their caps.

        Once a job has met a cap in its turn, the user's later jobs stay behind it, or they could starve it.
        """
        request, caps = job.booking, self.user.caps
        if self.user.barred:
            return Wait(ReasonCode.ACCOUNT, self.user.barred)
        if self._lends and (
            self._cpus + request.cpus > self._capacity.cpus or self._mem + (request.mem or 0) > self._capacity.mem
        ):  # or one job after another would end up waiting, each with its result in memory
            return Wait(ReasonCode.DISK, "waiting behind its owner's jobs whose results are still to be written")
        if job.preemptible:
            # A job that books no CPU uses some all the same, and would not give way to one that needs them.
            most, running = self.user.most_without_cpus, self._without_cpus + self._preemptible_without_cpus
            return _at_cap_of(most, "CPU-less job") if most and running >= most and not request.cpus else None
        held = len(self._cards.union(cards)) if cards else len(self._cards) + request.gpus
        for name, asked, total, cap in (
            ("GPU", request.gpus, held, caps.gpus),
            ("memory", request.mem, self._mem + (request.mem or 0), caps.mem),
            ("CPU", request.cpus, self._cpus + request.cpus, caps.cpus),
            ("CPU-less job", not request.cpus, self._without_cpus + 1, self.user.most_without_cpus),
        ):
            if asked and cap is not None and (total > cap or name in self._at_cap):
                if is_its_turn:
                    self._at_cap.add(name)
                return _at_cap_of(cap, name)
        return None


def _at_cap_of(cap: int, resource: str) -> Wait:
    return Wait(ReasonCode.USER_CAP, f"waiting at its owner's cap of {_amount(cap, resource)}")


def _amount(count: int, resource: str) -> str:
    return f"{format_size(count)} of memory" if resource == "memory" else plural(count, resource)


def over_cap(job: Status, caps: UserLimits) -> str | None:
    """Why the job alone exceeds one of its owner's caps. A preemptible job never does."""
    request = job.booking
    for name, asked, cap in (
        ("GPU", request.gpus, caps.gpus),
        ("memory", request.mem, caps.mem),
        ("CPU", request.cpus, caps.cpus),
    ):
        if asked and cap is not None and asked > cap and not job.preemptible:
            return f"asks for {_amount(asked, name)}, and its owner's cap is {_amount(cap, name)}"
    return None
