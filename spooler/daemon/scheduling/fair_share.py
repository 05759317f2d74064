"""Fair share: how much of the machine each user has booked lately. The past fades with a half-life."""

import math
from collections.abc import Mapping

from spooler.daemon.scheduling.scheduler import Capacity
from spooler.model.status import Request


class FairShare:
    """Each user's recent use. It does no I/O and reads no clock: the time is an argument."""

    def __init__(self, use: Mapping[str, float], now: float) -> None:
        self.use = dict(use)
        """Each user's use, in CPU-seconds."""
        self.at = now

    def advance(self, now: float, running: Mapping[str, list[Request]], capacity: Capacity, half_life: float) -> None:
        """Charges for the time since the last call, during which ``running`` held what they had booked."""
        left = 0.5 ** (max(0.0, now - self.at) / half_life)
        self.at = now
        self.use = {user: use * left for user, use in self.use.items() if use * left >= 1e-6}
        for user, requests in running.items():
            rate = sum(map(capacity.cost, requests))
            self.use[user] = self.use.get(user, 0.0) + rate * half_life / math.log(2) * (1 - left)
