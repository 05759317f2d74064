"""Which idle jobs must end for a waiting one to start."""

import pytest

from simulation import queued
from spooler.daemon.scheduling.bookings import Capacity, Running
from spooler.daemon.scheduling.in_the_way import in_the_way
from spooler.daemon.scheduling.scheduler import schedule
from spooler.daemon.scheduling.turn import UserState
from spooler.host.gpus import Card
from spooler.model.settings import UserLimits
from spooler.model.status import Allocation, Request
from spooler.model.target import Key

MACHINE = Capacity(4, (0, 1, 2, 3), 100, tuple(Card(index, size_setting=10) for index in range(3)))
WHOLE = {1: (0, None), 2: (1, None), 3: (2, None)}
SHARED = {1: (0, 3), 2: (0, 3), 3: (0, 3), 4: (1, None)}


def chosen(running, idle, waiting, caps=UserLimits(), machine=MACHINE):  # noqa: B008
    """``running`` gives each job's card and gpu_mem, and ``waiting`` each job's request."""
    jobs = {
        Key.of(job): Running.of(
            queued(1, Request(gpus=1, gpu_mem=size))._replace(user="other"), Allocation(gpus=(card,)), 0
        )
        for job, (card, size) in running.items()
    }
    lanes = [[queued(number, Request(**asks))] for number, asks in waiting.items()]

    def decide(running):
        return schedule(lanes, running, machine, 0, lambda _: UserState(caps=caps))

    return {
        key.plain(): waiter.id for key, waiter in in_the_way(list(map(Key.of, idle)), jobs, machine, decide).items()
    }


@pytest.mark.parametrize(
    ("running", "idle", "waiting", "expected"),
    [
        (WHOLE, [2, 1], {9: {"gpus": 1}}, {2: 9}),
        (WHOLE, [2, 1], {9: {"gpus": 2}}, {1: 9, 2: 9}),
        (WHOLE, [2, 1], {8: {"gpus": 1}, 9: {"gpus": 1}}, {1: 8, 2: 9}),
        (WHOLE, [2, 1], {9: {"gpus": 3}}, {}),  # it needs the busy job's card too
        (WHOLE, [2], {9: {"gpus": 1, "cpus": 3}}, {}),  # and this one its CPU
        (WHOLE, [2, 1], {9: {"cpus": 2}}, {}),
        ({1: (0, None)}, [1], {9: {"gpus": 1, "cpus": 4}}, {}),  # it waits for CPUs, beside free cards
        ({1: (0, None)}, [1], {9: {"gpus": 1}}, {}),
        ({"9.0": (0, None), 2: (1, None), 3: (2, None)}, ["9.0"], {9: {"gpus": 1}}, {}),
    ],
)
def test_only_the_fewest_whose_end_lets_a_job_have_their_cards(running, idle, waiting, expected):
    assert chosen(running, idle, waiting) == expected


def test_shared_card_is_cleared_only_as_far_as_needed():
    two = MACHINE._replace(cpus=8, cards=MACHINE.cards[:2])
    assert chosen(SHARED, [1, 2], {9: {"gpus": 1, "gpu_mem": 4}}, machine=two) == {1: 9}
    assert chosen(SHARED, [1, 2], {9: {"gpus": 1}}, machine=two) == {}


def test_job_at_its_owners_cap_waits_for_nobodys_card():
    assert chosen(WHOLE, [1], {9: {"gpus": 1}}, UserLimits(gpus=0)) == {}
