"""A machine that exists only as a clock, on which a scheduling policy can be tried."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from spooler.daemon.scheduling.scheduler import Capacity, Running, ends_by, schedule
from spooler.model.states import State
from spooler.model.status import Allocation, Request, Status

Policy = Callable[[Sequence[deque[Status]], list[Running], Capacity, float], list[tuple[Status, Allocation]]]


@dataclass(frozen=True)
class Arrival:
    at: float
    job: Status
    runs_for: float


def queued(job_id: int, request: Request, priority: int = 0, grace: float = 0.0) -> Status:
    return Status(job_id, "job", "user", State.QUEUED, "", "", request=request, priority=priority, grace=grace)


def backfill(lanes, running, capacity, now):
    return schedule(lanes, running, capacity, now).starts


def first_come_first_served(lanes, running, capacity, now):
    """The same placement, but no job passes one that waits."""
    starts, running = [], list(running)
    for job in heapq.merge(*lanes, key=lambda job: job.id):
        if not (start := schedule([[job]], running, capacity, now).starts):
            break
        starts += start
        running.append(Running(job.request, start[0][1], ends_by(job, now)))
    return starts


def simulate(
    arrivals: Iterable[Arrival], capacity: Capacity, policy: Policy = backfill
) -> Iterator[tuple[float, Arrival, dict[int, Running]]]:
    """Yields each start: its time, its job, and all that runs then."""
    coming = deque(sorted(arrivals, key=lambda arrival: (arrival.at, arrival.job.id)))
    waiting: dict[int, Arrival] = {}
    lanes: dict[tuple, deque[Status]] = {}
    running: dict[int, Running] = {}
    ends: list[tuple[float, int]] = []
    while coming or ends:
        now = min(([coming[0].at] if coming else []) + [end for end, _ in ends[:1]])
        while ends and ends[0][0] <= now:
            del running[heapq.heappop(ends)[1]]
        while coming and coming[0].at <= now:
            job = coming[0].job
            waiting[job.id] = coming.popleft()
            lanes.setdefault((job.priority, job.request, job.grace), deque()).append(job)
        for job, allocation in policy(list(lanes.values()), list(running.values()), capacity, now):
            lane = job.priority, job.request, job.grace
            lanes[lane].popleft()
            if not lanes[lane]:
                del lanes[lane]
            arrival = waiting.pop(job.id)
            running[job.id] = Running(job.request, allocation, ends_by(job, now))
            heapq.heappush(ends, (now + arrival.runs_for, job.id))
            yield now, arrival, running
