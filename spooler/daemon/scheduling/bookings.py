"""What the spool has, what the running jobs have booked of it, and what is left. It is pure, like the scheduler."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from spooler.daemon.deadline import Deadline
from spooler.host.gpus import Card
from spooler.model.states import ReasonCode
from spooler.model.status import Allocation, Request, Status
from spooler.model.units import format_size, plural

MAX_WITHOUT_CPUS = 256
"""How many jobs with ``cpus = 0`` may run at once. Nothing else would bound them."""
LEAST_COST = 0.25
"""The CPUs that a job with ``cpus = 0`` is charged for. On a shared spool it is also throttled to that much."""
PREEMPTIBLE_COST = 0.1
"""The part of its booking that a preemptible job is charged for."""
_LITTLE = 1 / 16
"""The part of a card that outsiders may use without keeping its whole size from a job that has it alone."""
_DYING_TAKES = 5.0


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


class Running(NamedTuple):
    """A running attempt, as the scheduler sees it."""

    job: Status
    """The job as it was at its start, or at its last update."""
    request: Request
    allocation: Allocation
    started: float
    ends_by: float
    run_time: float | None = None
    """How long it was predicted to run when it started, if there was anything to go on."""
    stops_by: float = math.inf
    """When it should be gone, if it has been told to stop."""
    booked: tuple[Request, Allocation] | None = None
    """What it booked, if its work is done and it has lent most of that to others. Its owner's jobs get none of it."""

    @classmethod
    def of(cls, job: Status, allocation: Allocation, started: float, run_time: float | None = None) -> "Running":
        return cls(job, job.booking, allocation, started, ends_by(job, started), run_time)

    @property
    def user(self) -> str:
        return self.job.user

    @property
    def gone_by(self) -> float:
        """If it is still there after this time, it could not be killed."""
        return min(self.stops_by, self.ends_by) + _DYING_TAKES

    def is_stopping(self, now: float) -> bool:
        """Whether it has been told to stop, or has reached its time limit."""
        return self.stops_by < math.inf or now >= self.ends_by - self.job.grace

    def cost(self, capacity: Capacity) -> float:
        return capacity.cost(self.request) * (PREEMPTIBLE_COST if self.job.preemptible else 1)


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


def why_unavailable(card: Card) -> str | None:
    """Why the scheduler gives this card to no job, or None if it is available."""
    if card.pause is not None:
        return f"GPU {card.index} is paused" + (card.pause and f": {card.pause}")
    if card.trouble:
        return f"GPU {card.index} is out of service: {card.trouble}"
    return card.holder and f"GPU {card.index} is held by {card.holder}"


class Free(NamedTuple):
    """The resources that are not booked at some moment."""

    cpus: int
    mem: int
    room_without_cpus: int
    cards: Mapping[int, int | None]
    """The usable cards that no job has to itself: None if idle, else the bytes that are not booked."""
    usable: Mapping[int, Card]

    def less(self, request: Request, cards: Iterable[int]) -> "Free":
        left = self.cards
        if request.gpus:
            self._book_cards(left := dict(left), request, cards)
        room = self.room_without_cpus - (not request.cpus)
        return Free(self.cpus - request.cpus, self.mem - (request.mem or 0), room, left, self.usable)

    def less_all(self, jobs: Iterable[Running]) -> "Free":
        """The same as ``less`` for each job, in one step."""
        cpus, mem, room, cards = self.cpus, self.mem, self.room_without_cpus, dict(self.cards)
        for job in jobs:
            request = job.request
            cpus, mem, room = cpus - request.cpus, mem - (request.mem or 0), room - (not request.cpus)
            self._book_cards(cards, request, job.allocation.gpus)
        return Free(cpus, mem, room, cards, self.usable)

    def _book_cards(self, cards: dict[int, int | None], request: Request, given: Iterable[int]) -> None:
        for index in given:
            if index in cards and request.gpu_mem:
                cards[index] = self._room_on(index, cards) - request.gpu_mem
            else:
                cards.pop(index, None)

    def within(self, other: "Free") -> "Free":
        """What is free both in this and in the other."""
        cards = {
            index: min((room for room in (mine, other.cards[index]) if room is not None), default=None)
            for index, mine in self.cards.items()
            if index in other.cards
        }
        room = min(self.room_without_cpus, other.room_without_cpus)
        return Free(min(self.cpus, other.cpus), min(self.mem, other.mem), room, cards, self.usable)

    def among(self, cards: Collection[int]) -> "Free":
        """The same with no other cards than these."""
        return self._replace(cards={index: room for index, room in self.cards.items() if index in cards})

    def room_on(self, index: int) -> int:
        """The bytes that may still be booked on a card that no job has to itself."""
        return self._room_on(index, self.cards)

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


def free_of(capacity: Capacity, running: Iterable[Running]) -> Free:
    usable = {card.index: card for card in capacity.cards if not why_unavailable(card)}
    return Free(capacity.cpus, capacity.mem, MAX_WITHOUT_CPUS, dict.fromkeys(usable), usable).less_all(running)


def lacks_cards(request: Request, capacity: Capacity, running: Iterable[Running]) -> bool:
    return free_of(capacity, running).pick_cards(request) is None
