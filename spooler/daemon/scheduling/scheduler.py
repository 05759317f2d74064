"""Decides which jobs start now, and why the others wait. It is pure: there is no I/O, and the time is an argument.

Users are served by how little they have used for their weight, and each user's jobs by priority, then in order of
arrival.

The first job to lack a resource gets a reservation: the time by which the running jobs' limits will have freed enough
for it. A later job may start only if it will have ended by then, or takes nothing that the reserved job needs.

A job that lacks GPUs reserves only GPUs, so CPU jobs pass it. But once its cards are free they stay free, or short GPU
jobs and long CPU jobs could take turns to keep it out for ever.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from spooler.daemon.deadline import Deadline
from spooler.host.gpus import Card
from spooler.model.settings import UserLimits
from spooler.model.states import ReasonCode
from spooler.model.status import Allocation, Request, Status
from spooler.model.target import Key
from spooler.model.units import format_size, plural

MAX_WITHOUT_CPUS = 256
"""How many jobs with ``cpus = 0`` may run at once. Nothing else would bound them."""
LOOK_AHEAD = 600.0
"""A running job counts as if it had run this much longer, so that users of equal use take turns within one pass."""
LEAST_COST = 0.25
"""The CPUs that a job with ``cpus = 0`` is charged for. On a shared spool it is also throttled to that much."""
_LITTLE = 1 / 16
"""The part of a card that outsiders may use without keeping its whole size from a job that has it alone."""


class Capacity(NamedTuple):
    """All that the spool may give out to jobs."""

    cpus: int
    cores: tuple[int, ...]
    """The cores that jobs may be pinned to, best first. There may be more of them than ``cpus``, or fewer."""
    mem: int
    cards: tuple[Card, ...] = ()
    gpu_weight: float = 1

    def cost(self, request: Request) -> float:
        """What a request is charged for fair share, in CPUs.

        Memory counts as the same share of the machine's CPUs, since it leaves those without any.
        """
        card = request.gpu_mem and max((card.size for card in self.cards), default=0)
        cards = request.gpus * (min(1, request.gpu_mem / card) if request.gpu_mem and card else 1)
        return max(request.cpus, (request.mem or 0) / self.mem * self.cpus, LEAST_COST) + cards * self.gpu_weight


class Wait(NamedTuple):
    """Why a queued job does not start."""

    code: ReasonCode
    reason: str


class Window(NamedTuple):
    """A time for maintenance, in which no job may run, and what the jobs that could run into it are told."""

    start: float
    end: float
    """It is infinite if the window lasts until someone resumes the spool."""
    wait: Wait


class GroupLimit(NamedTuple):
    """How many jobs of one of ``Status.groups`` may run at once, and what the others are told."""

    most: int
    wait: Wait


@dataclass(frozen=True)
class UserState:
    """What the scheduler needs to know about one user."""

    use: float = 0.0
    """Their fair-share use in CPU-seconds, in which older use counts for less."""
    caps: UserLimits = field(default_factory=UserLimits)
    barred: str | None = None
    most_without_cpus: int | None = None
    group_limits: Mapping[int | str, GroupLimit] = field(default_factory=dict)
    """The limits on groups of their jobs, besides those in the jobs' own ``caps``."""


class Running(NamedTuple):
    """A running attempt, as the scheduler sees it."""

    request: Request
    allocation: Allocation
    ends_by: float
    user: str = ""
    groups: tuple[int | str, ...] = ()
    booked: tuple[Request, Allocation] | None = None
    """What it booked, if it waits for room and has lent most of that to others. Its owner's jobs get none of it."""


@dataclass(frozen=True)
class Decisions:
    """The result of one scheduling pass: the jobs to start, and why the others wait."""

    starts: list[tuple[Status, Allocation]] = field(default_factory=list)
    waits: dict[Key, Wait] = field(default_factory=dict)
    """Why each lane waits, by the key of the first job that is left in it."""


def ends_by(job: Status, started: float) -> float:
    """When a job that starts then will have been killed, at the latest."""
    return Deadline(started, job.booking.time, job.grace).kill_at


def why_too_large(request: Request, capacity: Capacity) -> str | None:
    """Why a request could not be met even on an idle machine with all its cards in service."""
    if request.gpus > len(capacity.cards):
        return f"asks for {plural(request.gpus, 'GPU')}, and the spool has {len(capacity.cards) or 'none'}"
    if request.gpu_mem and sum(card.size >= request.gpu_mem for card in capacity.cards) < request.gpus:
        sizes = [format_size(card.size) if card.size else "unknown" for card in capacity.cards]
        asked = "a little over " * any(
            card.size < request.gpu_mem and size == format_size(request.gpu_mem)
            for card, size in zip(capacity.cards, sizes, strict=True)
        )
        advice = "" if all(card.size for card in capacity.cards) else "; the setting capacity.gpu_mem can give it"
        return (
            f"asks for {asked}{request.cards_in_words}, "
            f"and the memory of the spool's cards is {', '.join(sizes)}{advice}"
        )
    if request.cpus > capacity.cpus:
        return f"asks for {plural(request.cpus, 'CPU')}, and the spool has {capacity.cpus}"
    if request.mem and request.mem > capacity.mem:
        return f"asks for {format_size(request.mem)} of memory, and the spool has {format_size(capacity.mem)}"
    return None


class _Free(NamedTuple):
    """The resources that are not booked at some moment."""

    cpus: int
    mem: int
    room_without_cpus: int
    cards: Mapping[int, int | None]
    """The usable cards that no job has to itself: None if idle, else the bytes that are not booked."""
    usable: Mapping[int, Card]

    def less(self, request: Request, cards: Iterable[int]) -> "_Free":
        left = dict(self.cards) if request.gpus else self.cards
        for index in cards:
            assert isinstance(left, dict)
            if index in left and request.gpu_mem:
                left[index] = self._room_on(index, left) - request.gpu_mem
            else:
                left.pop(index, None)
        room = self.room_without_cpus - (not request.cpus)
        return _Free(self.cpus - request.cpus, self.mem - (request.mem or 0), room, left, self.usable)

    def _room_on(self, index: int, cards: Mapping[int, int | None]) -> int:
        return self.usable[index].size - self.usable[index].outside_mem if (room := cards[index]) is None else room

    def _fits_alone(self, index: int, gpu_mem: int) -> bool:
        """Whether an idle card takes the request in spite of what little a desktop uses, which may never end."""
        card = self.usable[index]
        return self.cards[index] is None and gpu_mem <= card.size and card.outside_mem <= card.size * _LITTLE

    def pick_cards(self, request: Request) -> tuple[int, ...] | None:
        """Chooses the cards for a request, or returns None if too few are free.

        Jobs that share cards are packed onto the fullest ones that have room, which keeps whole cards free.
        """
        if not request.gpus:
            return ()
        if request.gpu_mem:
            rooms = ((room is None, self._room_on(index, self.cards), index) for index, room in self.cards.items())
            fitting = [
                index
                for _, room, index in sorted(rooms)
                if room >= request.gpu_mem or self._fits_alone(index, request.gpu_mem)
            ]
        else:
            fitting = sorted(index for index, room in self.cards.items() if room is None)
        return tuple(sorted(fitting[: request.gpus])) if len(fitting) >= request.gpus else None

    def lacks(self, request: Request) -> list[ReasonCode]:
        shortages = {
            ReasonCode.GPUS: self.pick_cards(request) is None,
            ReasonCode.MEM: request.mem and request.mem > self.mem,
            ReasonCode.CPUS: request.cpus and request.cpus > self.cpus,
            ReasonCode.JOB_LIMIT: not request.cpus and self.room_without_cpus <= 0,
        }
        return [resource for resource, is_short in shortages.items() if is_short]


def _free(capacity: Capacity, running: Iterable[Running]) -> _Free:
    usable = {card.index: card for card in capacity.cards if not why_unavailable(card)}
    free = _Free(capacity.cpus, capacity.mem, MAX_WITHOUT_CPUS, dict.fromkeys(usable), usable)
    for job in running:
        free = free.less(job.request, job.allocation.gpus)
    return free


def lacks_cards(request: Request, capacity: Capacity, running: Iterable[Running]) -> bool:
    return _free(capacity, running).pick_cards(request) is None


class _Reservation:
    """A waiting job's hold on resources: when it can start at the latest, and what will be free then."""

    def __init__(self, job: Status, only_cards: bool, capacity: Capacity, running: Sequence[Running]) -> None:
        self.job = job
        self._needs = (
            {ReasonCode.GPUS}
            if only_cards
            else {ReasonCode.GPUS, ReasonCode.MEM, ReasonCode.CPUS, ReasonCode.JOB_LIMIT}
        )
        # Going back from the end of time, find the last running job that it must wait for.
        self._at, self._free = math.inf, _free(capacity, ())
        for end, ending in _by_end(running):
            before = self._free
            for other in ending:
                before = before.less(other.request, other.allocation.gpus)
            if self._needs.intersection(before.lacks(job.booking)):
                # Jobs with no limit may hold on for ever, so what they hold cannot be counted on.
                self._at, self._free = end, before if end == math.inf else self._free
                break
            self._free = before

    def is_delayed_by(self, job: Running, free: _Free, only_cards: bool) -> bool:
        """Whether starting this job now could put off the start of the reserved one."""
        after = free.less(job.request, job.allocation.gpus)
        if free.pick_cards(self.job.booking) and not after.pick_cards(self.job.booking):
            return True
        if self._has_ended(job):
            return False
        takes = {ReasonCode.GPUS: job.request.gpus, ReasonCode.MEM: job.request.mem, ReasonCode.CPUS: job.request.cpus}
        takes[ReasonCode.JOB_LIMIT] = not job.request.cpus
        lacking = self._free.less(job.request, job.allocation.gpus).lacks(self.job.booking)
        return any(
            takes[resource]
            for resource in self._needs.intersection(lacking)
            if resource == ReasonCode.GPUS or not only_cards
        )

    def count_start(self, job: Running) -> None:
        if not self._has_ended(job):
            self._free = self._free.less(job.request, job.allocation.gpus)

    def _has_ended(self, job: Running) -> bool:
        return job.ends_by <= self._at and job.ends_by < math.inf


class _Turn:
    """One user's state during a pass: the first job of each of their lanes, and what their running jobs hold."""

    def __init__(self, user: UserState, running: Iterable[Running], capacity: Capacity) -> None:
        self.user = user
        self.heads: list[tuple[int, Key, Status, Iterator[Status]]] = []
        self._capacity = capacity
        self._use = user.use
        self._cpus = self._mem = self._without_cpus = 0
        self.running_in: defaultdict[int | str, int] = defaultdict(int)
        self._cards: set[int] = set()
        self._at_cap: set[str] = set()
        self._lends = False
        for job in running:
            self.count_start(job)

    def rank(self) -> tuple[float, Key]:
        return self._use / self.user.caps.weight, self.heads[0][1]

    def line_up(self, job: Status, lane: Iterator[Status]) -> None:
        heapq.heappush(self.heads, (-job.priority, job.key, job, lane))

    def count_start(self, job: Running) -> None:
        self._use += self._capacity.cost(job.request) * LOOK_AHEAD
        for group in job.groups:
            self.running_in[group] += 1
        request, allocation = job.booked or (job.request, job.allocation)
        self._lends = self._lends or bool(job.booked)
        self._cpus += request.cpus
        self._without_cpus += not request.cpus
        self._mem += request.mem or 0
        self._cards.update(allocation.gpus)

    def limit_of_group(self, job: Status) -> Wait | None:
        if not job.groups:
            return None
        if full := [cap for group, cap in job.caps.items() if self.running_in[group] >= cap]:
            return Wait(ReasonCode.AT_ONCE, f"waiting at its limit of {full[0]} at once")
        for group in job.groups:
            if (limit := self.user.group_limits.get(group)) and self.running_in[group] >= limit.most:
                return limit.wait
        return None

    def obstacle(self, request: Request, cards: tuple[int, ...] | None) -> Wait | None:
        """Why the user may not start this request: they are barred, or it would exceed one of their caps.

        Once a job has met a cap, the user's later jobs stay behind it, or they could starve it.
        """
        if self.user.barred:
            return Wait(ReasonCode.ACCOUNT, self.user.barred)
        if self._lends and (
            self._cpus + request.cpus > self._capacity.cpus or self._mem + (request.mem or 0) > self._capacity.mem
        ):  # or one job after another would end up waiting, each with its result in memory
            return Wait(ReasonCode.DISK, "waiting behind its owner's jobs that have no room for their results")
        caps = self.user.caps
        held = len(self._cards.union(cards)) if cards else len(self._cards) + request.gpus
        for name, asked, total, cap in (
            ("GPU", request.gpus, held, caps.gpus),
            ("memory", request.mem, self._mem + (request.mem or 0), caps.mem),
            ("CPU", request.cpus, self._cpus + request.cpus, caps.cpus),
            ("CPU-less job", not request.cpus, self._without_cpus + 1, self.user.most_without_cpus),
        ):
            if asked and cap is not None and (total > cap or name in self._at_cap):
                self._at_cap.add(name)
                return Wait(ReasonCode.USER_CAP, f"waiting at its owner's cap of {_amount(cap, name)}")
        return None


def _amount(count: int, resource: str) -> str:
    return f"{format_size(count)} of memory" if resource == "memory" else plural(count, resource)


def over_cap(request: Request, caps: UserLimits) -> str | None:
    for name, asked, cap in (
        ("GPU", request.gpus, caps.gpus),
        ("memory", request.mem, caps.mem),
        ("CPU", request.cpus, caps.cpus),
    ):
        if asked and cap is not None and asked > cap:
            return f"asks for {_amount(asked, name)}, and its owner's cap is {_amount(cap, name)}"
    return None


def _by_end(running: Iterable[Running]) -> list[tuple[float, list[Running]]]:
    """Groups running jobs by when they will have ended, with the latest first."""
    groups: dict[float, list[Running]] = {}
    for job in running:
        groups.setdefault(job.ends_by, []).append(job)
    return sorted(groups.items(), reverse=True)


def schedule(
    lanes: Iterable[Iterable[Status]],
    running: Sequence[Running],
    capacity: Capacity,
    now: float,
    users: Callable[[str], UserState] = lambda _: UserState(),
    window: Window | None = None,
) -> Decisions:
    """Makes one pass over the queue, and returns what to start and why the rest wait.

    A lane is jobs of one user, one priority and one request, in order of arrival. A limited sweep has its own.

    What stops a lane's first job stops the rest, so the cost is by lanes and starts, however long the queue.
    """
    running = list(running)
    free = _free(capacity, running)
    loads = dict.fromkeys(capacity.cores, 0)
    for core in (core for job in running for core in job.allocation.cpus if core in loads):
        loads[core] += 1
    reservations: dict[tuple[ReasonCode, bool], _Reservation] = {}
    decisions = Decisions()
    turns: dict[str, _Turn] = {}
    for lane in map(iter, lanes):
        if first := next(lane, None):
            if first.user not in turns:
                turns[first.user] = _Turn(
                    users(first.user), [job for job in running if job.user == first.user], capacity
                )
            turns[first.user].line_up(first, lane)
    while turn := min((turn for turn in turns.values() if turn.heads), key=_Turn.rank, default=None):
        _, key, job, lane = heapq.heappop(turn.heads)
        request = job.booking
        if wait := turn.limit_of_group(job):
            decisions.waits[key] = wait
            continue
        if reason := why_too_large(request, capacity) or over_cap(
            request, turn.user.caps
        ):  # a limit was lowered after the job was accepted
            decisions.waits[key] = Wait(ReasonCode.TOO_LARGE, reason)
            continue
        if window and now < window.end and ends_by(job, now) > window.start:
            decisions.waits[key] = window.wait
            continue
        if wait := turn.obstacle(request, free.pick_cards(request)):
            decisions.waits[key] = wait
            continue
        lacking = free.lacks(request)
        cores = () if lacking else tuple(sorted(sorted(loads, key=loads.__getitem__)[: request.cpus]))
        started = Running(
            request, Allocation(cores, free.pick_cards(request) or ()), ends_by(job, now), job.user, job.groups
        )
        # A job whose cards are kept for another is waiting for those, whatever else it lacks.
        rivals = reservations.values() if started.allocation.gpus or not lacking else ()
        if ahead := next((held.job for held in rivals if held.is_delayed_by(started, free, bool(lacking))), None):
            why = "it could run too long" if request.time else "it has no time limit"
            why = "the free cards are kept for it" if request.gpus and free.pick_cards(ahead.booking) else why
            decisions.waits[key] = Wait(
                ReasonCode.RESERVED, f"waiting behind job {ahead.key}, which it might delay: {why}"
            )
            continue
        if lacking:
            decisions.waits[key] = _shortage(lacking[0], request, capacity)
            # There is no point in keeping cards for a job that needs more than are in service.
            kind, has_rivals = (lacking[0], bool(request.gpus)), any(other.heads for other in turns.values())
            if has_rivals and kind not in reservations and not _free(capacity, ()).lacks(request):
                reservations[kind] = _Reservation(job, lacking[0] == ReasonCode.GPUS, capacity, running)
            continue
        decisions.starts.append((job, started.allocation))
        running.append(started)
        turn.count_start(started)
        free = free.less(request, started.allocation.gpus)
        for core in cores:
            loads[core] += 1
        for reservation in reservations.values():
            reservation.count_start(started)
        if next_job := next(lane, None):
            turn.line_up(next_job, lane)
    return decisions


def why_unavailable(card: Card) -> str | None:
    """Why the scheduler gives this card to no job, or None if it is available."""
    if card.pause is not None:
        return f"GPU {card.index} is paused" + (card.pause and f": {card.pause}")
    if card.trouble:
        return f"GPU {card.index} is out of service: {card.trouble}"
    return card.holder and f"GPU {card.index} is held by {card.holder}"


def _outside_use(card: Card) -> str | None:
    """It is rounded up to a power of two, or the reason of every waiting job would be rewritten at each look."""
    if not card.outside_mem:
        return None
    return (
        f"up to {format_size(1 << (card.outside_mem - 1).bit_length())} of GPU {card.index} is used outside the queue"
    )


def _shortage(resource: ReasonCode, request: Request, capacity: Capacity) -> Wait:
    if resource == ReasonCode.GPUS:
        causes = (why_unavailable(card) or (request.gpu_mem and _outside_use(card)) for card in capacity.cards)
        return Wait(resource, "; ".join([f"waiting for {request.cards_in_words}", *map(str, filter(None, causes))]))
    if resource == ReasonCode.MEM:
        return Wait(resource, f"waiting for {format_size(request.mem or 0)} of memory")
    if resource == ReasonCode.CPUS:
        return Wait(resource, f"waiting for {plural(request.cpus, 'CPU')}")
    return Wait(resource, f"waiting at the limit of {MAX_WITHOUT_CPUS} running jobs that book no CPU")
