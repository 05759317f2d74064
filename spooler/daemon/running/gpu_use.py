"""Adds up the samples of one attempt's cards."""

import math
from dataclasses import dataclass

from spooler.daemon.resources.card_users import GpuSample
from spooler.model.status import Usage

_LONGEST_GAP = 20.0
"""After this long with no sample, as under a pause, nothing is known of the time in between."""
_MOST_UNKNOWN = 0.1
"""The part of the time for which the load may be unknown. That is when the card is busy, so more would skew a mean."""


@dataclass
class GpuUse:
    """What an attempt has used of its cards so far. Times are by the monotonic clock."""

    seconds: float = 0.0
    """The time for which its load is known."""
    busy_seconds: float = 0.0
    peak_mem: int | None = None
    unknown_seconds: float = 0.0
    was_mem_unknown: bool = False
    """If so, a peak of 0 tells only of the time before the job began to use the card."""
    _latest: GpuSample | None = None
    _sampled_at: float = -math.inf
    _idle_since: float | None = None

    def add(self, sample: GpuSample, now: float) -> None:
        follows_last = self.latest(now) is not None
        span = now - self._sampled_at if follows_last else 1.0
        if sample.busy is None:
            self.unknown_seconds += span
        else:
            self.seconds += span
            self.busy_seconds += span * sample.busy
        if sample.mem is None:
            self.was_mem_unknown = True
        else:
            self.peak_mem = max(self.peak_mem or 0, sample.mem)
        if sample.busy != 0:
            self._idle_since = None
        elif self._idle_since is None or not follows_last:
            self._idle_since = now
        self._latest, self._sampled_at = sample, now

    def latest(self, now: float) -> GpuSample | None:
        return self._latest if now - self._sampled_at <= _LONGEST_GAP else None

    def idle_for(self, now: float) -> float:
        """For how long every sample has shown no load on any of its cards."""
        return self._sampled_at - self._idle_since if self._idle_since is not None and self.latest(now) else 0.0

    def totals(self) -> tuple[float, float, int | None, float, bool]:
        """What is kept through a restart of the daemon: the public fields."""
        return self.seconds, self.busy_seconds, self.peak_mem, self.unknown_seconds, self.was_mem_unknown

    def added_to(self, usage: Usage) -> Usage:
        usage = usage._replace(peak_gpu_mem=None if self.was_mem_unknown and not self.peak_mem else self.peak_mem)
        if not self.seconds or self.unknown_seconds > _MOST_UNKNOWN * (self.seconds + self.unknown_seconds):
            return usage
        busy = round(self.busy_seconds / self.seconds, 3)
        return usage._replace(gpu_busy=busy, gpu_sampled=round(self.seconds, 3))
