"""Chooses the preemptible jobs that give way to an ordinary one. It is pure, like the scheduler.

The scheduler plans ordinary jobs as if no preemptible one were running, and asks here what that takes in fact.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from spooler.daemon.scheduling.bookings import Free, Running
from spooler.model.status import Request

_DYING_TAKES = 5.0


def gives_way_until(job: Running) -> float:
    """Until when a running job can be counted on to give way. After that it has not died when it should have."""
    return min(job.stops_by, job.ends_by) + _DYING_TAKES if job.job.preemptible and not job.booked else -math.inf


class Room(NamedTuple):
    """Where an ordinary job fits."""

    cards: tuple[int, ...]
    is_free_now: bool = True
    victims: tuple[Running, ...] = ()
    """The jobs that must be told to stop for it. It may also wait for some that have been told already."""


class Preemption:
    """Keeps track, during one pass, of what is free now and of what will be once the victims have gone."""

    def __init__(self, planned: Free, giving_way: Sequence[Running]) -> None:
        """``planned`` is what would be free without the jobs that give way."""
        self._planned = planned
        self._now = planned.less_all(giving_way)
        self._staying = sorted(
            (job for job in giving_way if job.stops_by == math.inf),
            key=lambda job: (job.started, job.job.key),
            reverse=True,
        )
        """The youngest comes first."""
        self._later = planned.less_all(self._staying)

    @property
    def idle(self) -> Free:
        """What nobody holds, and no ordinary job is about to take."""
        return self._now.within(self._later)

    def room_for(self, request: Request) -> Room:
        """The room for a request that fits what is planned."""
        if not (idle := self.idle).lacks(request):
            return Room(idle.pick_cards(request) or ())
        victims = self._fewest_and_youngest(request)
        return Room(self._without(victims).pick_cards(request) or (), False, tuple(self._staying[n] for n in victims))

    def take(self, request: Request, room: Room) -> None:
        self._planned = self._planned.less(request, room.cards)
        if room.is_free_now:
            self._now = self._now.less(request, room.cards)
        if room.victims:
            self._staying = [job for job in self._staying if not any(job is victim for victim in room.victims)]
            self._later = self._planned.less_all(self._staying)
        else:
            self._later = self._later.less(request, room.cards)

    def _without(self, victims: Iterable[int]) -> Free:
        """What is free once these have gone. A victim is given by its place in ``_staying``."""
        gone = set(victims)
        return self._planned.less_all((job for place, job in enumerate(self._staying) if place not in gone))

    def _fewest_and_youngest(self, request: Request) -> list[int]:
        """Tries to do with jobs younger than the oldest victim, for as long as that takes no more of them."""
        victims = self._few_among(len(self._staying), request)
        while victims and not self._without(range(victims[-1])).lacks(request):
            if len(younger := self._few_among(victims[-1], request)) > len(victims):
                break
            victims = younger
        return victims

    def _few_among(self, youngest: int, request: Request) -> list[int]:
        """Victims among that many of the youngest. It is a covering problem, so this starts from the largest."""
        victims = self._victims_for_cards(request, youngest)
        victims += self._victims_for_the_rest(request, youngest, victims)
        # From the oldest victim on: spare it if that is possible, or else take a younger job in its place.
        for place in sorted(victims, reverse=True):
            others = [other for other in victims if other != place]
            younger = _first_of_each_size(self._staying, (other for other in range(place) if other not in victims))
            for instead in ([], *([other] for other in younger)):
                if not self._without(others + instead).lacks(request):
                    victims = others + instead
                    break
        return sorted(victims)

    def _victims_for_cards(self, request: Request, youngest: int) -> list[int]:
        victims: list[int] = []
        while (missing := request.gpus - self._fitting_cards(request, victims)) > 0:
            choices = []
            for card in self._planned.cards:
                if more := self._victims_on(card, request, youngest, victims):
                    gain = self._fitting_cards(request, victims + more) - request.gpus + missing
                    choices.append((len(more) / min(gain, missing), max(more), more))
            victims += min(choices)[-1]
        return victims

    def _victims_on(self, card: int, request: Request, youngest: int, victims: list[int]) -> list[int]:
        """The further victims that make one more card fit, or none if this card fits already or never will."""
        on_card = [n for n, job in enumerate(self._staying) if card in job.allocation.gpus and n not in victims]
        on_card.sort(key=lambda place: (place >= youngest, -(self._staying[place].request.gpu_mem or 0)))
        for count in range(sum(place < youngest for place in on_card) + 1):
            if _fits(self._planned.less_all(self._staying[place] for place in on_card[count:]), card, request):
                return on_card[:count]
        return []

    def _fitting_cards(self, request: Request, victims: list[int]) -> int:
        free = self._without(victims)
        return sum(_fits(free, card, request) for card in free.cards)

    def _victims_for_the_rest(self, request: Request, youngest: int, chosen: list[int]) -> list[int]:
        free, victims = self._without(chosen), []
        short = [asked and asked - left for asked, left in zip(_amounts(request), _left(free), strict=True)]
        others = [place for place in range(youngest) if place not in chosen]

        def gain(place: int) -> float:
            held = _amounts(self._staying[place].request)
            return sum(min(has, needed) / needed for has, needed in zip(held, short, strict=True) if needed > 0)

        while max(short) > 0:
            victims.append(best := max(_first_of_each_size(self._staying, others), key=gain))
            others.remove(best)
            short = [needed - has for needed, has in zip(short, _amounts(self._staying[best].request), strict=True)]
        return victims


def _fits(free: Free, card: int, request: Request) -> bool:
    alone = free._replace(cards={card: free.cards[card]} if card in free.cards else {})
    return alone.pick_cards(request._replace(gpus=1)) is not None


def _amounts(request: Request) -> tuple[int, int, int]:
    return request.cpus, request.mem or 0, int(not request.cpus)


def _left(free: Free) -> tuple[int, int, int]:
    return free.cpus, free.mem, free.room_without_cpus


def _first_of_each_size(jobs: Sequence[Running], places: Iterable[int]) -> list[int]:
    firsts: dict[tuple[Request, tuple[int, ...]], int] = {}
    for place in places:
        firsts.setdefault((jobs[place].request._replace(time=None), jobs[place].allocation.gpus), place)
    return list(firsts.values())
