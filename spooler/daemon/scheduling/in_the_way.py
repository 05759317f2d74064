"""Finds which running jobs would have to end for a job that waits for cards to start. It is pure, like the scheduler.

It asks the scheduler itself, so caps, reservations and other shortages count as they do for a real start.
"""

from collections.abc import Callable, Mapping, Sequence

from spooler.daemon.scheduling.scheduler import Capacity, Decisions, Running, lacks_cards
from spooler.model.status import Allocation
from spooler.model.target import Key


def in_the_way(
    candidates: Sequence[Key],
    running: Mapping[Key, Running],
    capacity: Capacity,
    schedule: Callable[[Sequence[Running]], Decisions],
) -> dict[Key, Key]:
    """The fewest of the candidates that must end, each with a waiting job that would get one of its cards.

    Earlier candidates are chosen before later ones. A task is never in the way of its own sweep.
    """
    now = schedule(list(running.values()))
    starting = {job.key for job, _ in now.starts}
    booked = [*running.values(), *(Running(job.booking, allocation, 0) for job, allocation in now.starts)]

    def helped_without(ended: Sequence[Key]) -> dict[Key, Allocation]:
        starts = schedule([job for key, job in running.items() if key not in ended]).starts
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
