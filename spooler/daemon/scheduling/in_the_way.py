"""Finds which running jobs would have to end for a job that waits for cards to start. It is pure, like the scheduler.

It asks the scheduler itself, so caps, reservations and other shortages count as they do for a real start.
"""

from collections.abc import Callable, Mapping, Sequence

from spooler.daemon.scheduling.bookings import Capacity, Running, lacks_cards
from spooler.daemon.scheduling.scheduler import Decisions
from spooler.model.status import Allocation, Status
from spooler.model.target import Key


def _placed(decisions: Decisions) -> list[tuple[Status, Allocation]]:
    """The ordinary jobs that start, now or once preemptible ones have gone. No job is stopped for a preemptible one."""
    starts = [start for start in decisions.starts if not start[0].preemptible]
    return starts + [(claim.job, claim.allocation) for claim in decisions.claims]


def in_the_way(
    candidates: Sequence[Key],
    running: Mapping[Key, Running],
    capacity: Capacity,
    schedule: Callable[[Sequence[Running]], Decisions],
) -> dict[Key, Key]:
    """The fewest of the candidates that must end, each with a waiting job that would get one of its cards.

    Earlier candidates are chosen before later ones. A task is never in the way of its own sweep.
    """
    now = _placed(schedule(list(running.values())))
    starting = {job.key for job, _ in now}
    booked = [*running.values(), *(Running.of(job, allocation, 0) for job, allocation in now)]

    def helped_without(ended: Sequence[Key]) -> dict[Key, Allocation]:
        starts = _placed(schedule([job for key, job in running.items() if key not in ended]))
        return {
            job.key: allocation
            for job, allocation in starts
            if job.key not in starting and lacks_cards(job.booking, capacity, booked)
        }

    chosen = list(candidates)
    if not (helped := helped_without(chosen)):
        return {}
    for spared in reversed(candidates):
        fewer = [key for key in chosen if key != spared]
        if (still_helped := helped_without(fewer)).keys() >= helped.keys():
            chosen, helped = fewer, still_helped
    return {
        key: waiter
        for key in chosen
        for waiter, allocation in reversed(helped.items())
        if waiter.id != key.id and set(allocation.gpus) & set(running[key].allocation.gpus)
    }
