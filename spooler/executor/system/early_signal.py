"""Carries out the ``signal`` option, which warns a job some time before its time limit.

Whoever holds the deadline does this, be it the launcher or the daemon. The record says when the signal was sent, so
that the one does not repeat what the other did.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Iterable
from typing import NamedTuple

from .. import protocol
from ..protocol import Signalled, Stop
from . import procfs, recipients


class EarlySignal(NamedTuple):
    """A signal, how many seconds before the time limit it is sent, and to which of the ``recipients``."""

    number: int
    before: float
    to: str = recipients.CATCHERS

    def due_after(self, limit: float | None, was_updated: bool, sent: Signalled | None) -> float:
        """Returns how long the job has run when the signal is next due. A limit that moves takes the signal along.

        A job that starts with too short a limit gets none, since it could have no handler yet.
        """
        if not limit or (limit <= self.before and not was_updated):
            return math.inf
        after = limit - self.before
        return math.inf if sent and after <= sent.after else after

    def as_stop(self, time_left: float, grace: float) -> Stop | None:
        """Returns the order to stop that SIGTERM amounts to, since what a job returns after it is not its result.

        With a recipient it is a signal like any other, as in Slurm: the script goes on, to copy its results or requeue.
        """
        is_stop = self.number == signal.SIGTERM and self.to == recipients.CATCHERS
        return Stop(time_left + grace, protocol.TIME) if is_stop else None

    def send(self, pids: Iterable[int], first: int) -> None:
        procfs.send(recipients.choose(self.to, self.number, pids, first), self.number)
