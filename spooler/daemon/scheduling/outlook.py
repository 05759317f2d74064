"""What the scheduler is told of the past, so that it can plan with run times and let waiting jobs age."""

import math
from collections.abc import Callable
from typing import NamedTuple

from spooler.daemon.scheduling.bookings import Capacity, Running
from spooler.model.settings import Settings
from spooler.model.status import Status

AGES_AFTER = 48 * 3600.0
"""How long a job waits before it goes ahead of fair share."""
FIRST_GUESS = 3600.0
"""How long a running job is planned with if nothing like it has ended yet."""


class Outlook(NamedTuple):
    """The history as one scheduling pass sees it. Without one, the scheduler goes by limits and fair share alone."""

    run_time: Callable[[Status], float | None]
    """How long a job is likely to run, or None if there is nothing to go on."""
    queued_at: Callable[[Status], float]
    """Since when a job has been free to start."""
    full_use: float
    """The fair-share use of someone who has always had the whole machine."""

    def likely_end(self, job: Running, now: float, more: float) -> float:
        """A job that has outlived its prediction counts as running ``more`` times as long again as it has so far."""
        end = job.started + (job.run_time or self.run_time(job.job) or FIRST_GUESS)
        return min(end if end > now else now + more * (now - job.started), job.ends_by)


def outlook_of(
    settings: Settings,
    capacity: Capacity,
    run_time: Callable[[Status], float | None],
    queued_at: Callable[[Status], float],
) -> Outlook | None:
    """The outlook for a pass, or None if the settings say to go by limits alone."""
    full_use = capacity.cpus * settings.shares_half_life / math.log(2)  # by default, the cards cost at least as much
    return Outlook(run_time, queued_at, full_use) if settings.scheduling_predict else None
