"""Decides which jobs start now, and why the others wait. It is pure: there is no I/O, and the time is an argument.

Users are served in the order of ``order.py``, and each user's jobs by priority, then in order of arrival.

The first job to lack a resource gets a reservation: the time by which the running jobs will have freed enough for it.
A later job may start only if it will have ended by then, or takes nothing that the reserved job needs. Of the jobs that
end in time, the shortest goes first.

A job that lacks GPUs reserves only GPUs, so CPU jobs pass it. But once its cards are free they stay free, or short GPU
jobs and long CPU jobs could take turns to keep it out for ever.

All of that is planned as if no preemptible job existed. Those get what is left, and give it back when it is needed.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from spooler.daemon.scheduling.bookings import Capacity, Running, ends_by, free_of, why_too_large
from spooler.daemon.scheduling.order import Order
from spooler.daemon.scheduling.outlook import Outlook
from spooler.daemon.scheduling.preemption import Preemption, Room, gives_way_until
from spooler.daemon.scheduling.reservation import Reservation
from spooler.daemon.scheduling.turn import Head, Turn, UserState, over_cap
from spooler.daemon.scheduling.waits import Wait, Window, shortage
from spooler.model.states import ReasonCode
from spooler.model.status import Allocation, Status
from spooler.model.target import Key


class Claim(NamedTuple):
    """An ordinary job that starts once preemptible ones have gone, and those of them that have yet to be told."""

    job: Status
    allocation: Allocation
    victims: tuple[Key, ...]


@dataclass
class Decisions:
    """The result of one scheduling pass: the jobs to start, and why the others wait."""

    starts: list[tuple[Status, Allocation]] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    waits: dict[Key, Wait] = field(default_factory=dict)
    """Why each lane waits, by the key of the first job that is left in it."""
    valid_until: float = math.inf
    """When another pass could decide otherwise, though no job has come or gone."""

    @property
    def claimed(self) -> dict[Key, Allocation]:
        return {claim.job.key: claim.allocation for claim in self.claims}


def schedule(
    lanes: Iterable[Iterable[Status]],
    running: Sequence[Running],
    capacity: Capacity,
    now: float,
    users: Callable[[str], UserState] = lambda _: UserState(),
    window: Window | None = None,
    outlook: Outlook | None = None,
    claimed: Mapping[Key, Allocation] = {},
) -> Decisions:
    """Makes one pass over the queue, and returns what to start and why the rest wait.

    A lane is jobs of one user with the same ``lane_of``, in order of arrival.

    What stops a lane's first job stops the rest, so the cost is by lanes and starts, however long the queue.

    ``claimed`` is the last pass's claims. They stand, or jobs would be pre-empted for one that then loses its turn.
    """
    return _Pass(running, capacity, now, users, window, outlook).run(lanes, claimed)


def lane_of(job: Status) -> tuple[object, ...]:
    """What the jobs of one lane have in common. The user's name comes first."""
    return job.user, job.priority, job.request, job.grace, job.groups, job.preemptible


class _Pass:
    """The state of one call of ``schedule``."""

    def __init__(
        self,
        running: Sequence[Running],
        capacity: Capacity,
        now: float,
        users: Callable[[str], UserState],
        window: Window | None,
        outlook: Outlook | None,
    ) -> None:
        self._capacity, self._now, self._users, self._window, self._outlook = capacity, now, users, window, outlook
        self._decisions = Decisions()
        self._all_running = running
        self._giving_way = [job for job in running if job.job.preemptible and now < gives_way_until(job)]
        self._planned = [job for job in running if not job.job.preemptible or now >= gives_way_until(job)]
        self._free = free_of(capacity, self._planned)
        self._preemption = Preemption(self._free, self._giving_way, now) if self._giving_way else None
        self._reservations: dict[tuple[ReasonCode, bool], Reservation] = {}
        self._turns: dict[str, Turn] = {}
        self._run_times: dict[Key, float | None] = {}
        self._decided: set[Key] = set()
        self._by_length: list[tuple[float, Key, Turn, Head]] | None = None
        """The lanes' first jobs, shortest first, less those that were found unable to start in this pass."""
        self._order: Order

    def run(self, lanes: Iterable[Iterable[Status]], claimed: Mapping[Key, Allocation]) -> Decisions:
        held_by = defaultdict(list)
        for job in self._all_running:
            held_by[job.job.user].append(job)
        preemptible: list[tuple[Status, Iterator[Status]]] = []
        for lane in map(iter, lanes):
            if first := next(lane, None):
                if first.user not in self._turns:
                    self._turns[first.user] = Turn(self._users(first.user), held_by[first.user], self._capacity)
                if first.preemptible:
                    preemptible.append((first, lane))
                else:
                    self._turns[first.user].line_up(first, lane)
        if claimed:
            self._renew(claimed)
        self._serve(self._outlook)
        if preemptible:
            if self._preemption:
                self._free, self._preemption = self._preemption.idle, None
            self._reservations.clear()
            for first, lane in preemptible:
                self._turns[first.user].line_up(first, lane)
            self._serve(None)
        return self._decisions

    def _renew(self, claimed: Mapping[Key, Allocation]) -> None:
        """Takes the jobs that have claimed room ahead of all others, as long as they still fit and may start."""
        heads = {head.key: head for turn in self._turns.values() for head in turn.heads}
        unclaimed = set(self._free.cards).difference(*(allocation.gpus for allocation in claimed.values()))
        for key, allocation in claimed.items():
            if not (head := heads.get(key)):
                continue
            job, turn, free = head.job, self._turns[head.job.user], self._free.among(allocation.gpus)
            room = Room(free.pick_cards(job.booking) or ())
            if free.lacks(job.booking) or self._obstacle(turn, job, room, is_its_turn=False):
                continue
            if not (found := self._real_room(turn, job, room, unclaimed.union(room.cards))).is_free_now:
                found = self._real_room(turn, job, room, room.cards)
            if next_head := self._take(turn, head, found):
                heads[next_head.key] = next_head

    def _serve(self, outlook: Outlook | None) -> None:
        """Takes the lanes that are lined up until each is empty or waits."""
        self._order = order = Order(self._turns.values(), self._capacity, self._now, outlook)
        ranks = {turn: order.rank(turn) for turn in self._turns.values() if turn.heads}
        while ranks:
            turn = min(ranks, key=ranks.__getitem__)
            head = turn.heads[0]
            if isinstance(found := self._consider(turn, head.job), Room):
                turn, head, found = self._shorter_than(turn, found) or (turn, head, found)
                found = self._real_room(turn, head.job, found, self._free.cards)
                graces = [victim.job.grace for victim in found.victims]
                found = self._kept_out_by_window(head.job, self._now + max(graces, default=0)) or found
            if isinstance(found, Wait):
                self._remove(turn, head)
                self._decisions.waits[head.key] = found
            else:
                self._take(turn, head, found)
            if turn.heads:
                ranks[turn] = order.rank(turn)
            else:
                del ranks[turn]

    def _consider(self, turn: Turn, job: Status) -> Wait | Room:
        """Where the job whose turn it is can start, or why it waits. If it lacks something, it may reserve that."""
        request = job.booking
        lacking = self._free.lacks(request)
        room = self._planned_room(job)
        if wait := self._obstacle(turn, job, room, is_its_turn=True):
            return wait
        # A job whose cards are kept for another is waiting for those, whatever else it lacks.
        if (room.cards or not lacking) and (held := self._delayed_by(job, room, only_cards=bool(lacking))):
            self._decisions.valid_until = min(self._decisions.valid_until, held.valid_until)
            return self._behind(held, job)
        if not lacking:
            return room
        kind = lacking[0], bool(request.gpus)
        if not job.preemptible and kind not in self._reservations and self._is_worth_reserving_for(job):
            only_cards = lacking[0] == ReasonCode.GPUS
            self._reservations[kind] = Reservation(
                job, only_cards, self._capacity, self._planned, self._now, self._outlook
            )
        return shortage(lacking[0], request, self._capacity)

    def _is_worth_reserving_for(self, job: Status) -> bool:
        """It is not if nobody could pass the job, or if it needs more cards than are in service."""
        has_rivals = sum(len(turn.heads) for turn in self._turns.values()) > 1
        return has_rivals and not free_of(self._capacity, ()).lacks(job.booking)

    def _planned_room(self, job: Status) -> Room:
        return Room(self._free.pick_cards(job.booking) or ())

    def _real_room(self, turn: Turn, job: Status, planned: Room, among: Collection[int]) -> Room:
        """The job takes other cards than those planned if that spares preemptible jobs, and it is allowed them."""
        if not self._preemption:
            return planned
        room = self._preemption.room_for(job.booking, among)
        if room.cards != planned.cards and (
            turn.obstacle(job, room.cards, is_its_turn=False) or self._delayed_by(job, room)
        ):
            return self._preemption.room_for(job.booking, planned.cards)
        return room

    def _obstacle(self, turn: Turn, job: Status, room: Room, is_its_turn: bool) -> Wait | None:
        """What would keep the job from starting even on an idle machine."""
        if wait := turn.limit_of_group(job):
            return wait
        if reason := why_too_large(job.booking, self._capacity) or over_cap(job, turn.user.caps):
            return Wait(ReasonCode.TOO_LARGE, reason)  # a limit was lowered after the job was accepted
        return self._kept_out_by_window(job, self._now) or turn.obstacle(job, room.cards, is_its_turn)

    def _kept_out_by_window(self, job: Status, start: float) -> Wait | None:
        window = self._window
        return window.wait if window and self._now < window.end and ends_by(job, start) > window.start else None

    def _run_time(self, job: Status) -> float | None:
        if job.key not in self._run_times:
            self._run_times[job.key] = self._outlook.run_time(job) if self._outlook else None
        return self._run_times[job.key]

    def _as_running(self, job: Status, room: Room) -> Running:
        run_time = self._run_time(job) if self._reservations else None  # a later reservation predicts it for itself
        return Running.of(job, Allocation(gpus=room.cards), self._now, run_time)

    def _delayed_by(self, job: Status, room: Room, only_cards: bool = False) -> Reservation | None:
        if not self._reservations:
            return None
        started = self._as_running(job, room)
        return next(
            (one for one in self._reservations.values() if one.is_delayed_by(started, self._free, only_cards)), None
        )

    def _behind(self, held: Reservation, job: Status) -> Wait:
        if job.booking.gpus and self._free.pick_cards(held.job.booking):
            why = "the free cards are kept for it"
        elif job.booking.time:
            why = "it could run too long"
        elif held.trusts_predictions and self._run_time(job):
            why = "it has no time limit, and jobs like it have run too long"
        else:
            why = "it has no time limit"
        return Wait(ReasonCode.RESERVED, f"waiting behind job {held.job.key}, which it might delay: {why}")

    def _shorter_than(self, turn: Turn, room: Room) -> tuple[Turn, Head, Room] | None:
        """If the user's next job starts only since it ends before a reservation, the shortest job that could as well.

        A newcomer's job is not passed like this, nor is one that has waited longer than it will run.
        """
        job = turn.heads[0].job
        if not self._reservations or not self._outlook or self._order.is_newcomer(turn):
            return None
        length = self._length(job)
        if not self._fills_a_gap(job, room) or self._now - self._outlook.queued_at(job) > length:
            return None
        if self._by_length is None:
            heads = ((other, head) for other in self._turns.values() for head in other.heads)
            self._by_length = sorted((self._length(head.job), head.key, other, head) for other, head in heads)
        place = 0
        while place < len(self._by_length) and self._by_length[place][0] < length:
            _, key, other, head = self._by_length[place]
            first = other.heads[0] if key not in self._decided else None
            if not first or not self._could_start(other, head.job):
                del self._by_length[place]
            elif (
                head.minus_priority == first.minus_priority
                and self._fills_a_gap(head.job, room := self._planned_room(head.job))
                and not other.obstacle(first.job, self._free.pick_cards(first.job.booking), is_its_turn=False)
            ):
                return other, head, room
            else:
                place += 1
        return None

    def _could_start(self, turn: Turn, job: Status) -> bool:
        """Whether the job could start out of its turn."""
        if self._free.lacks(job.booking):
            return False
        room = self._planned_room(job)
        return not (self._obstacle(turn, job, room, is_its_turn=False) or self._delayed_by(job, room))

    def _length(self, job: Status) -> float:
        return self._run_time(job) or job.booking.time or math.inf

    def _fills_a_gap(self, job: Status, room: Room) -> bool:
        started = self._as_running(job, room)
        return any(held.needs_what_it_takes(started) for held in self._reservations.values())

    def _take(self, turn: Turn, head: Head, room: Room) -> Head | None:
        """Starts a job, or keeps its room for it while preemptible jobs stop. Returns the next job of its lane."""
        job, started = head.job, self._as_running(head.job, room)
        if room.is_free_now:
            self._decisions.starts.append((job, Allocation(self._take_cores(job.booking.cpus), room.cards)))
        else:
            victims = tuple(victim.job.key for victim in room.victims)
            self._decisions.claims.append(Claim(job, started.allocation, victims))
            self._decisions.waits[job.key] = Wait(ReasonCode.PREEMPTING, "waiting for preemptible jobs to stop")
            stuck_at = min(map(gives_way_until, self._giving_way))
            self._decisions.valid_until = min(self._decisions.valid_until, stuck_at)
        if self._preemption:
            self._preemption.take(job.booking, room)
        self._planned.append(started)
        self._free = self._free.less(job.booking, room.cards)
        for reservation in self._reservations.values():
            reservation.count_start(started)
        turn.count_start(started)
        self._remove(turn, head)
        if not (next_job := next(head.lane, None)):
            return None
        head = turn.line_up(next_job, head.lane)
        if self._by_length is not None and self._reservations:
            bisect.insort(self._by_length, (self._length(next_job), head.key, turn, head))
        return head

    def _remove(self, turn: Turn, head: Head) -> None:
        turn.remove(head)
        self._decided.add(head.key)

    def _take_cores(self, count: int) -> tuple[int, ...]:
        """The cores that the fewest jobs are pinned to."""
        loads = self._core_loads
        cores = tuple(sorted(sorted(loads, key=loads.__getitem__)[:count]))
        for core in cores:
            loads[core] += 1
        return cores

    @cached_property
    def _core_loads(self) -> dict[int, int]:
        loads = dict.fromkeys(self._capacity.cores, 0)
        for core in (core for job in self._all_running for core in job.allocation.cpus if core in loads):
            loads[core] += 1
        return loads
