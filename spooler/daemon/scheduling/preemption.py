"""Chooses the preemptible jobs that give way to an ordinary one. It is pure, like the scheduler.

The scheduler plans ordinary jobs as if no preemptible one were running, and asks here what that takes in fact.
"""

import bisect
import heapq
import math
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from spooler.daemon.scheduling.bookings import Free, Running
from spooler.model.status import Request

_WHOLE_CARD = 1 << 62
"""What a job holds of a card that it does not share, which is more bytes than any card has."""

_Amounts = tuple[int, ...]
"""CPUs, memory and jobs without CPUs, followed by the bytes on each of some cards."""
_FIRST_CARD = 3


def gives_way_until(job: Running) -> float:
    """Until when a running job can be counted on to give way. After that it has not died when it should have."""
    return job.gone_by if job.job.preemptible and not job.booked else -math.inf


class Room(NamedTuple):
    """Where an ordinary job fits."""

    cards: tuple[int, ...]
    is_free_now: bool = True
    victims: tuple[Running, ...] = ()
    """The jobs that must be told to stop for it. It may also wait for some that have been told already."""


class Preemption:
    """Keeps track, during one pass, of what is free now and of what will be once the victims have gone."""

    def __init__(self, planned: Free, giving_way: Sequence[Running], now: float) -> None:
        """``planned`` is what would be free without the jobs that give way."""
        self._planned = planned
        self._now = planned.less_all(giving_way)
        self._staying = sorted(
            (job for job in giving_way if not job.is_stopping(now)),
            key=lambda job: (job.started, job.job.key),
            reverse=True,
        )
        """The youngest comes first."""
        self._later = planned.less_all(self._staying)

    @property
    def idle(self) -> Free:
        """What nobody holds, and no ordinary job is about to take."""
        return self._now.within(self._later)

    def room_for(self, request: Request, among: Collection[int]) -> Room:
        """The room, among these cards, for a request that fits what is planned."""
        if not (idle := self.idle.among(among)).lacks(request):
            return Room(idle.pick_cards(request) or ())
        if not (later := self._later.among(among)).lacks(request):
            return Room(later.pick_cards(request) or (), False)
        planned = self._planned.among(among)
        chosen = _Shortage(request, planned, later, self._staying).fewest_and_youngest()
        victims = tuple(self._staying[place] for place in chosen)
        cards = planned.less_all(self._all_but(victims)).pick_cards(request) if request.gpus else ()
        return Room(cards or (), False, victims)

    def take(self, request: Request, room: Room) -> None:
        self._planned = self._planned.less(request, room.cards)
        if room.is_free_now:
            self._now = self._now.less(request, room.cards)
        if room.victims:
            self._staying = self._all_but(room.victims)
            self._later = self._planned.less_all(self._staying)
        else:
            self._later = self._later.less(request, room.cards)

    def _all_but(self, victims: Iterable[Running]) -> list[Running]:
        gone = set(map(id, victims))
        return [job for job in self._staying if id(job) not in gone]


class _Shortage:
    """What a request lacks while the preemptible jobs stay, and what each of them holds of that.

    A job is given by its place among them, the youngest first. Finding the fewest is a covering problem, so this takes
    the largest first, which is exact if only one resource is short.
    """

    def __init__(self, request: Request, planned: Free, later: Free, staying: Sequence[Running]) -> None:
        self._gpus, self._staying = request.gpus, staying
        self._cards = [card for card in planned.cards if self._gpus and _fits(planned, card, request)]
        left = later.cpus, later.mem, later.room_without_cpus
        short = [asked and asked - free for asked, free in zip(_amounts(request), left, strict=True)]
        for card in self._cards:
            may_stay = max(0, planned.room_on(card) - request.gpu_mem) if request.gpu_mem else 0
            short.append(sum(_held_on(card, job) for job in staying) - may_stay)
        self._short = tuple(short)
        self._held: list[_Amounts] = []

    def fewest_and_youngest(self) -> list[int]:
        for place, job in enumerate(self._staying):
            self._held.append((*_amounts(job.request), *(_held_on(card, job) for card in self._cards)))
            if self._is_met(self._short_without([place])):
                return [place]
        victims = self._few_among(len(self._held))

        def is_as_good(youngest: int) -> bool:
            return self._is_met(self._short_without(range(youngest))) and len(self._few_among(youngest)) <= len(victims)

        if (youngest := bisect.bisect_left(range(victims[-1] + 1), True, key=is_as_good)) <= victims[-1]:
            victims = self._few_among(youngest)
        return self._made_younger(victims)

    def _short_without(self, victims: Iterable[int], short: _Amounts | None = None) -> _Amounts:
        short = short or self._short
        for place in victims:
            short = tuple(map(operator.sub, short, self._held[place]))
        return short

    def _with(self, place: int, short: _Amounts) -> _Amounts:
        return tuple(map(operator.add, short, self._held[place]))

    def _missing_cards(self, short: _Amounts) -> int:
        return self._gpus and self._gpus - sum(needed <= 0 for needed in short[_FIRST_CARD:])

    def _is_met(self, short: _Amounts) -> bool:
        return max(short[:_FIRST_CARD]) <= 0 and self._missing_cards(short) <= 0

    def _few_among(self, youngest: int) -> list[int]:
        """Victims among that many of the youngest, none of which could be spared."""
        victims = self._victims_for_cards(youngest)
        victims += self._victims_for_the_rest(youngest, victims)
        short = self._short_without(victims)
        for place in sorted(victims, reverse=True):
            if self._is_met(spared := self._with(place, short)):
                victims.remove(place)
                short = spared
        return sorted(victims)

    def _made_younger(self, victims: list[int]) -> list[int]:
        """From the oldest victim on, spares it if that is possible, or else takes a younger job in its place."""
        chosen, short = set(victims), self._short_without(victims)
        for place in reversed(victims):
            spared = self._with(place, short)
            for instead in ([], *([other] for other in range(place) if other not in chosen)):
                if self._is_met(after := self._short_without(instead, spared)):
                    chosen, short = chosen.difference([place]).union(instead), after
                    break
        return sorted(chosen)

    def _victims_for_cards(self, youngest: int) -> list[int]:
        victims: list[int] = []
        while (missing := self._missing_cards(short := self._short_without(victims))) > 0:
            choices, others = [], sorted(set(range(youngest)).difference(victims))
            for column in range(_FIRST_CARD, len(short)):
                if more := self._victims_on(column, short[column], others):
                    gain = missing - self._missing_cards(self._short_without(more, short))
                    choices.append((len(more) / min(gain, missing), max(more), more))
            victims += min(choices)[-1]
        return victims

    def _victims_on(self, column: int, needed: int, others: list[int]) -> list[int]:
        """The further victims that make one more card fit, or none if this card fits already or never will."""
        on_card = sorted((-self._held[place][column], place) for place in others if self._held[place][column])
        victims = []
        for minus_held, place in on_card:
            if needed > 0:
                victims.append(place)
                needed += minus_held
        return victims if needed <= 0 else []

    def _victims_for_the_rest(self, youngest: int, chosen: list[int]) -> list[int]:
        at_first = short = self._short_without(chosen)[:_FIRST_CARD]

        def entry(place: int) -> tuple[float, int]:
            parts = zip(self._held[place], short, at_first, strict=False)
            return -sum(min(held, needed) / whole for held, needed, whole in parts if needed > 0), place

        # A job's worth only falls as others are chosen, so only the best needs to be worked out again.
        victims, best_first = [], sorted(map(entry, set(range(youngest)).difference(chosen)))
        while max(short) > 0:
            if (present := entry(place := best_first[0][1])) == best_first[0]:
                victims.append(heapq.heappop(best_first)[1])
                short = self._short_without([place], short)
            else:
                heapq.heapreplace(best_first, present)
        return victims


def _fits(free: Free, card: int, request: Request) -> bool:
    return free.among([card]).pick_cards(request._replace(gpus=1)) is not None


def _held_on(card: int, job: Running) -> int:
    return (job.request.gpu_mem or _WHOLE_CARD) if card in job.allocation.gpus else 0


def _amounts(request: Request) -> tuple[int, int, int]:
    return request.cpus, request.mem or 0, int(not request.cpus)
