"""Limits how many messages one set of URLs gets, so that a program which submits thousands of jobs floods no one."""

import math

BURST = 20
EVERY = 60.0
QUIET_FOR = 30.0
AFTER_A_SUMMARY = 600.0


class Allowance:
    """A token bucket: ``BURST`` messages at once, and then one each ``EVERY`` seconds. It does no I/O."""

    def __init__(self, now: float) -> None:
        self._tokens, self._at = float(BURST), now
        self._summary_at = -math.inf
        """When the last message went, if that was a summary."""

    def left(self, now: float) -> float:
        return min(BURST, self._tokens + (now - self._at) / EVERY)

    def take(self, now: float, is_summary: bool = False) -> None:
        self._tokens, self._at = self.left(now) - 1, now
        self._summary_at = now if is_summary else -math.inf

    def wait(self, now: float, last_news: float, is_urgent: bool) -> float:
        """How long the next message must wait. ``last_news`` is when the latest came to be owed.

        A summary means a flood, so a pause follows it. That ends with the flood, and is short for what ``is_urgent``.
        """
        pause_ends = min(self._summary_at + (EVERY if is_urgent else AFTER_A_SUMMARY), last_news + QUIET_FOR)
        return max(0.0, (1 - self.left(now)) * EVERY, pause_ends - now)
