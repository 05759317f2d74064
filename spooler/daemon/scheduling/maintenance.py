"""The maintenance window that ``spoolctl pause --at`` sets: a time that no job may start in, or run into."""

import math
import time
from typing import NamedTuple

from spooler.daemon.scheduling.begin_times import LOOK_AT_CLOCK_EVERY
from spooler.daemon.scheduling.waits import Wait, Window
from spooler.model.moment import format_moment
from spooler.model.states import ReasonCode
from spooler.model.status import Status


class Maintenance(NamedTuple):
    """A window by the wall clock, which is how it outlasts a reboot. The spool's state has it as a JSON list."""

    start: float
    end: float | None
    """None if it lasts until someone resumes the spool."""
    reason: str

    @property
    def has_begun(self) -> bool:
        return self.start <= time.time()

    @property
    def is_over(self) -> bool:
        return self.end is not None and self.end <= time.time()

    def __str__(self) -> str:
        start = "" if self.has_begun else f" from {format_moment(self.start)}"
        end = "an admin resumes the spool" if self.end is None else format_moment(self.end)
        return f"maintenance{start} until {end}" + (self.reason and f" ({self.reason})")

    @property
    def notice(self) -> str:
        """The line for ``spoolctl status``."""
        return f"{self}: {'no job starts' if self.has_begun else 'a job starts only if its time limit ends before it'}"

    def window(self, now: float) -> Window:
        """The window for the scheduler. ``now`` is the present on the monotonic clock."""
        offset = now - time.time()
        reason = f"waiting out the {self}"
        if not self.has_begun:
            reason = f"its time limit would run into the {self}; a shorter one lets it start: spoolctl update --time"
        end = math.inf if self.end is None else self.end + offset
        return Window(self.start + offset, end, Wait(ReasonCode.MAINTENANCE, reason))

    def explained(self, job: Status, wait: Wait) -> Wait:
        """The scheduler's reason for a job, or a better one if the window holds it up for its lack of a limit."""
        if wait.code is not ReasonCode.MAINTENANCE or self.has_begun or job.booking.time:
            return wait
        if job.backend_group:
            return wait._replace(reason=f"a job on Dask could run into the {self}, whatever its time limit")
        way_out = "a limit that ends before it lets it start: spoolctl update --time"
        return wait._replace(reason=f"with no time limit it could run into the {self}; {way_out}")

    def next_look(self, now: float) -> float:
        """When the waiting jobs need another scheduling pass, on the monotonic clock."""
        change = self.end if self.has_begun else self.start
        return math.inf if change is None else now + min(change - time.time(), LOOK_AT_CLOCK_EVERY)
