"""Limits how many messages one set of URLs gets, so that a program which submits thousands of jobs floods no one."""

BURST = 20
EVERY = 600.0
QUIET_FOR = 10.0
_MOST_DEBT = 5
_AFTER_A_SUMMARY = 60.0


class Allowance:
    """A token bucket: ``BURST`` messages at once, and then one each ``EVERY`` seconds. It does no I/O."""

    def __init__(self, now: float) -> None:
        self._tokens, self._at = float(BURST), now
        self._not_before = now

    def left(self, now: float) -> float:
        return min(BURST, self._tokens + (now - self._at) / EVERY)

    def take(self, now: float, is_summary: bool = False) -> None:
        self._tokens, self._at = self.left(now) - 1, now
        self._not_before = now + _AFTER_A_SUMMARY * is_summary  # more is likely to follow

    def wait(self, now: float, idle_since: float | None) -> float:
        """How long the next message must wait. ``idle_since`` is when the user's last job ended, if none is live.

        The summary that closes a batch of jobs is what its owner waits for, so a few of those may go early.
        """
        in_turn = max(0.0, (1 - self.left(now)) * EVERY, self._not_before - now)
        if idle_since is None or self.left(now) < 1 - _MOST_DEBT:
            return in_turn
        return min(in_turn, max(0.0, idle_since + QUIET_FOR - now))
