"""Which jobs start now, and why the others wait. A pure function: no I/O, and the time is an argument.

Jobs are taken by priority, then in order of arrival. The first to lack a resource gets a reservation: the time by which
the running jobs' limits will have freed enough for it. A later job may start only if it will have ended by then, or
takes nothing that the reserved job needs. A job that lacks GPUs reserves only GPUs, so CPU jobs pass it; but once
its cards are free they stay so, or short GPU jobs and long CPU jobs could take turns to keep it out for ever.
"""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from spooler.host.gpus import Card
from spooler.model.status import Allocation, Request, Status
from spooler.model.units import format_size, plural

MAX_WITHOUT_CPUS = 256
"""How many jobs with ``cpus = 0`` may run at once. Nothing else would bound them."""


@dataclass(frozen=True)
class Capacity:
    cpus: int
    cores: tuple[int, ...]
    """Best first. There may be more of them than ``cpus``, or fewer."""
    mem: int
    cards: tuple[Card, ...] = ()


@dataclass(frozen=True)
class Running:
    request: Request
    allocation: Allocation
    ends_by: float


@dataclass(frozen=True)
class Wait:
    code: str
    reason: str


@dataclass(frozen=True)
class Decisions:
    starts: list[tuple[Status, Allocation]] = field(default_factory=list)
    waits: dict[int, Wait] = field(default_factory=dict)
    """By the id of the first job left in each lane. The rest of its lane wait for the same reason."""


def ends_by(job: Status, started: float) -> float:
    return started + (job.request.time or math.inf) + job.grace


def misfit(request: Request, capacity: Capacity) -> str | None:
    """Why a request could not be met even on an idle machine with all its cards in service."""
    if request.gpus > len(capacity.cards):
        return f"asks for {plural(request.gpus, 'GPU')}, and the spool has {len(capacity.cards) or 'none'}"
    if request.gpu_mem and sum((card.mem or 0) >= request.gpu_mem for card in capacity.cards) < request.gpus:
        sizes = ", ".join(format_size(card.mem) if card.mem else "unknown" for card in capacity.cards)
        return f"asks for {_cards_wanted(request)}, and the memory of the spool's cards is {sizes}"
    if request.cpus > capacity.cpus:
        return f"asks for {plural(request.cpus, 'CPU')}, and the spool has {capacity.cpus}"
    if request.mem and request.mem > capacity.mem:
        return f"asks for {format_size(request.mem)} of memory, and the spool has {format_size(capacity.mem)}"
    return None


@dataclass(frozen=True)
class _Free:
    cpus: int
    mem: int
    places_without_cpus: int
    cards: Mapping[int, int | None]
    """The usable cards that no job has to itself: None if idle, else the bytes that are not booked."""
    sizes: Mapping[int, int]

    def less(self, request: Request, cards: Iterable[int]) -> "_Free":
        left = dict(self.cards) if request.gpus else self.cards
        for index in cards:
            assert isinstance(left, dict)
            if index in left and request.gpu_mem:
                left[index] = self._room_on(index, left) - request.gpu_mem
            else:
                left.pop(index, None)
        places = self.places_without_cpus - (not request.cpus)
        return _Free(self.cpus - request.cpus, self.mem - (request.mem or 0), places, left, self.sizes)

    def _room_on(self, index: int, cards: Mapping[int, int | None]) -> int:
        return self.sizes[index] if (room := cards[index]) is None else room

    def pick_cards(self, request: Request) -> tuple[int, ...] | None:
        """Shared jobs pack onto the fullest cards that have room, which keeps whole ones free."""
        if not request.gpus:
            return ()
        if request.gpu_mem:
            rooms = ((room is None, self._room_on(index, self.cards), index) for index, room in self.cards.items())
            fitting = [index for _, room, index in sorted(rooms) if room >= request.gpu_mem]
        else:
            fitting = sorted(index for index, room in self.cards.items() if room is None)
        return tuple(sorted(fitting[: request.gpus])) if len(fitting) >= request.gpus else None

    def lacks(self, request: Request) -> list[str]:
        shortages = {
            "gpus": self.pick_cards(request) is None,
            "mem": request.mem and request.mem > self.mem,
            "cpus": request.cpus and request.cpus > self.cpus,
            "job_limit": not request.cpus and self.places_without_cpus <= 0,
        }
        return [resource for resource, is_short in shortages.items() if is_short]


def _free(capacity: Capacity, running: Iterable[Running]) -> _Free:
    usable = {card.index: card.mem or 0 for card in capacity.cards if not card.trouble and not card.holder}
    free = _Free(capacity.cpus, capacity.mem, MAX_WITHOUT_CPUS, dict.fromkeys(usable), usable)
    for job in running:
        free = free.less(job.request, job.allocation.gpus)
    return free


class _Reservation:
    def __init__(self, job: Status, only_cards: bool, capacity: Capacity, running: Sequence[Running]) -> None:
        self.job = job
        self._needs = {"gpus"} if only_cards else {"gpus", "mem", "cpus", "job_limit"}
        # Going back from the end of time, find the last running job that it must wait for.
        self._at, self._free = math.inf, _free(capacity, ())
        for end, ending in _by_end(running):
            before = self._free
            for other in ending:
                before = before.less(other.request, other.allocation.gpus)
            if self._needs.intersection(before.lacks(job.request)):
                # Jobs with no limit may hold on for ever, so what they hold cannot be counted on.
                self._at, self._free = end, before if end == math.inf else self._free
                break
            self._free = before

    def is_delayed_by(self, job: Running, free: _Free, only_cards: bool) -> bool:
        after = free.less(job.request, job.allocation.gpus)
        if free.pick_cards(self.job.request) and not after.pick_cards(self.job.request):
            return True
        if self._has_ended(job):
            return False
        takes = {"gpus": job.request.gpus, "mem": job.request.mem, "cpus": job.request.cpus}
        takes["job_limit"] = not job.request.cpus
        lacking = self._free.less(job.request, job.allocation.gpus).lacks(self.job.request)
        return any(
            takes[resource] for resource in self._needs.intersection(lacking) if resource == "gpus" or not only_cards
        )

    def note_start(self, job: Running) -> None:
        if not self._has_ended(job):
            self._free = self._free.less(job.request, job.allocation.gpus)

    def _has_ended(self, job: Running) -> bool:
        return job.ends_by <= self._at and job.ends_by < math.inf


def _by_end(running: Iterable[Running]) -> list[tuple[float, list[Running]]]:
    """Last first."""
    groups: dict[float, list[Running]] = {}
    for job in running:
        groups.setdefault(job.ends_by, []).append(job)
    return sorted(groups.items(), reverse=True)


def schedule(
    lanes: Iterable[Iterable[Status]], running: Sequence[Running], capacity: Capacity, now: float
) -> Decisions:
    """A lane is jobs of one priority and one request, in order of arrival.

    What stops a lane's first job stops the rest, so the cost is by lanes and starts, however long the queue.
    """
    running = list(running)
    free, idle = _free(capacity, running), _free(capacity, ())
    loads = dict.fromkeys(capacity.cores, 0)
    for core in (core for job in running for core in job.allocation.cpus if core in loads):
        loads[core] += 1
    reservations: dict[tuple[str, bool], _Reservation] = {}
    decisions = Decisions()
    heads = [(-job.priority, job.id, job, lane) for lane in map(iter, lanes) if (job := next(lane, None))]
    heapq.heapify(heads)
    while heads:
        _, _, job, lane = heapq.heappop(heads)
        request = job.request
        if reason := misfit(request, capacity):  # the capacity was lowered after the job was accepted
            decisions.waits[job.id] = Wait("too_large", reason)
            continue
        lacking = free.lacks(request)
        cores = () if lacking else tuple(sorted(sorted(loads, key=loads.__getitem__)[: request.cpus]))
        started = Running(request, Allocation(cores, free.pick_cards(request) or ()), ends_by(job, now))
        # A job whose cards are kept for another is waiting for those, whatever else it lacks.
        rivals = reservations.values() if started.allocation.gpus or not lacking else ()
        if ahead := next((held.job for held in rivals if held.is_delayed_by(started, free, bool(lacking))), None):
            why = "it could run too long" if request.time else "it has no time limit"
            why = "the free cards are kept for it" if request.gpus and free.pick_cards(ahead.request) else why
            decisions.waits[job.id] = Wait("reserved", f"waiting behind job {ahead.id}, which it might delay: {why}")
            continue
        if lacking:
            decisions.waits[job.id] = _shortage(lacking[0], request, capacity)
            # There is no point in keeping cards for a job that needs more than are in service.
            if (kind := (lacking[0], bool(request.gpus))) not in reservations and not idle.lacks(request):
                reservations[kind] = _Reservation(job, lacking[0] == "gpus", capacity, running)
            continue
        decisions.starts.append((job, started.allocation))
        running.append(started)
        free = free.less(request, started.allocation.gpus)
        for core in cores:
            loads[core] += 1
        for reservation in reservations.values():
            reservation.note_start(started)
        if following := next(lane, None):
            heapq.heappush(heads, (-following.priority, following.id, following, lane))
    return decisions


def _cards_wanted(request: Request) -> str:
    cards = plural(request.gpus, "GPU")
    return f"{format_size(request.gpu_mem)} on {cards}" if request.gpu_mem else cards


def condition(card: Card) -> str | None:
    """Why a card is passed over."""
    if card.trouble:
        return f"GPU {card.index} is out of service: {card.trouble}"
    return card.holder and f"GPU {card.index} is held by {card.holder}"


def _shortage(resource: str, request: Request, capacity: Capacity) -> Wait:
    if resource == "gpus":
        return Wait(
            resource,
            "; ".join([f"waiting for {_cards_wanted(request)}", *filter(None, map(condition, capacity.cards))]),
        )
    if resource == "mem":
        return Wait(resource, f"waiting for {format_size(request.mem or 0)} of memory")
    if resource == "cpus":
        return Wait(resource, f"waiting for {plural(request.cpus, 'CPU')}")
    return Wait(resource, f"waiting at the limit of {MAX_WITHOUT_CPUS} running jobs that book no CPU")
