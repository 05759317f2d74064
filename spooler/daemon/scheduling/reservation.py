"""A waiting job's hold on resources, and which later jobs may pass it.

A prediction may be wrong, and a job that passed on a wrong one delays the reserved job. So the longer that job has
waited, the less is risked:

- At first, a later job passes if it is predicted to end before the running jobs will have freed enough.
- Once it has aged, the running jobs count as ending when predicted, and a later job goes by its limit if it has one.
- Once it is overdue, and waits only for jobs that have passed it since, no job passes on a prediction.
"""

import math
from collections.abc import Sequence

from spooler.daemon.scheduling.bookings import Capacity, Free, Running, free_of
from spooler.daemon.scheduling.outlook import AGES_AFTER, Outlook
from spooler.model.states import ReasonCode
from spooler.model.status import Status

OVERDUE_AFTER = 3 * AGES_AFTER

_MORE, _MORE_IF_AGED = 2.0, 0.5
"""A job that has outlived its prediction is taken to run about as long again. The error is on the side of a full
machine at first, and on the side of the reserved job once that has aged."""

_CARDS = frozenset({ReasonCode.GPUS})
_ALL = frozenset({ReasonCode.GPUS, ReasonCode.MEM, ReasonCode.CPUS, ReasonCode.JOB_LIMIT})


class Reservation:
    """When a waiting job is planned to start, and what will be free then."""

    def __init__(
        self,
        job: Status,
        only_cards: bool,
        capacity: Capacity,
        running: Sequence[Running],
        now: float,
        outlook: Outlook | None,
    ) -> None:
        self.job = job
        self._needs = _CARDS if only_cards else _ALL
        queued_at = outlook.queued_at(job) if outlook else now
        self._has_aged = now - queued_at >= AGES_AFTER
        self.trusts_predictions = outlook is not None
        if now >= (overdue_at := queued_at + OVERDUE_AFTER):
            earlier = free_of(capacity, (other for other in running if other.started < overdue_at))
            self.trusts_predictions = self._lacks(earlier)
        more = _MORE_IF_AGED if self._has_aged else _MORE
        by_end: dict[float, list[Running]] = {}
        for other in running:
            if outlook and (self._has_aged or other.ends_by == math.inf):
                by_end.setdefault(outlook.likely_end(other, now, more), []).append(other)
            else:
                by_end.setdefault(other.ends_by, []).append(other)
        self.valid_until = min((end for end in by_end if end > now), default=math.inf) if outlook else math.inf
        """When a running job may have outlived its prediction, which changes the plan."""
        # Going back from the end of time, find the last running job that it must wait for.
        self._at, self._free = math.inf, free_of(capacity, ())
        for end in sorted(by_end, reverse=True):
            if self._lacks(before := self._free.less_all(by_end[end])):
                # Jobs with no limit may hold on for ever, so what they hold cannot be counted on.
                self._at, self._free = end, before if end == math.inf else self._free
                break
            self._free = before

    def _lacks(self, free: Free) -> bool:
        return not self._needs.isdisjoint(free.lacks(self.job.booking))

    def is_delayed_by(self, job: Running, free: Free, only_cards: bool) -> bool:
        """Whether starting this job now could put off the start of the reserved one."""
        after = free.less(job.request, job.allocation.gpus)
        if free.pick_cards(self.job.booking) and not after.pick_cards(self.job.booking):
            return True
        return not self._ends_in_time(job) and self.needs_what_it_takes(job, only_cards)

    def needs_what_it_takes(self, job: Running, only_cards: bool = False) -> bool:
        """Whether the reserved job could not start as planned if this one were still running."""
        takes = {ReasonCode.GPUS: job.request.gpus, ReasonCode.MEM: job.request.mem, ReasonCode.CPUS: job.request.cpus}
        takes[ReasonCode.JOB_LIMIT] = not job.request.cpus
        lacking = self._free.less(job.request, job.allocation.gpus).lacks(self.job.booking)
        return any(
            takes[resource]
            for resource in self._needs.intersection(lacking)
            if resource == ReasonCode.GPUS or not only_cards
        )

    def count_start(self, job: Running) -> None:
        if not self._ends_in_time(job):
            self._free = self._free.less(job.request, job.allocation.gpus)

    def _ends_in_time(self, job: Running) -> bool:
        end = job.ends_by
        if job.run_time and self.trusts_predictions and not (self._has_aged and end < math.inf):
            end = job.started + job.run_time
            if job.request.time and job.run_time >= job.request.time:  # it is likely to use its grace as well
                end = job.ends_by
        return end <= self._at and end < math.inf
