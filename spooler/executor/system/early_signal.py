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
from . import process_tree, procfs


class EarlySignal(NamedTuple):
    """A signal, and how many seconds before the time limit it is sent."""

    number: int
    before: float

    def due_after(self, limit: float | None, was_updated: bool, sent: Signalled | None) -> float:
        """Returns how long the job has run when the signal is next due. A limit that moves takes the signal along.

        A job that starts with too short a limit gets none, since it could have no handler yet.
        """
        if not limit or (limit <= self.before and not was_updated):
            return math.inf
        after = limit - self.before
        return math.inf if sent and after <= sent.after else after

    def as_stop(self, time_left: float, grace: float) -> Stop | None:
        """Returns the order to stop that SIGTERM amounts to, since what a job returns after it is not its result."""
        return Stop(time_left + grace, protocol.TIME) if self.number == signal.SIGTERM else None

    def send(self, pids: Iterable[int], first: int) -> None:
        """Signals the job's first process. If that would only die of it, the outermost ones that catch it get it."""
        catchers, nodes = [], [node for node in process_tree.read(pids) if node.pid == first]
        for node in nodes:
            # For a trap on EXIT, bash catches every fatal signal, SIGVTALRM among them, and then dies of it.
            may_die = node.is_shell and signal.SIGVTALRM in node.caught
            if self.number in node.caught and not may_die:
                catchers.append(node.pid)
            else:
                nodes += node.children
        procfs.send(catchers or [first], self.number)
