"""Fair share: how much of the machine each user has booked lately. The past fades with a half-life."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from spooler.daemon.scheduling.bookings import Capacity, Running
from spooler.daemon.scheduling.turn import UserState
from spooler.model.status import Status


class FairShare:
    """Each user's recent use. It does no I/O and reads no clock: the time is an argument."""

    def __init__(self, use: Mapping[str, float], now: float, served_at: Mapping[str, float] = {}) -> None:
        self.use = dict(use)
        """Each user's use, in CPU-seconds."""
        self.served_at = dict(served_at)
        """When one of each user's ordinary jobs last ended."""
        self.at = now

    def advance(self, now: float, running: Iterable[Running], capacity: Capacity, half_life: float) -> None:
        """Charges for the time since the last call, during which ``running`` held what they had booked."""
        left = 0.5 ** (max(0.0, now - self.at) / half_life)
        self.at = now
        self.use = {user: use * left for user, use in self.use.items() if use * left >= 1e-6}
        seconds = half_life / math.log(2) * (1 - left)
        for job in running:
            self.use[job.user] = self.use.get(job.user, 0.0) + job.cost(capacity) * seconds

    def note_end(self, job: Status, now: float) -> None:
        if not job.preemptible:
            self.served_at[job.user] = now

    def added_to(self, state: UserState, user: str) -> UserState:
        return replace(state, use=self.use.get(user, 0.0), served_at=self.served_at.get(user, -math.inf))
