"""The scheduler as a pure function, on a simulated clock."""

import math
from collections import Counter
from dataclasses import replace
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simulation import Arrival, Replay, queued
from spooler.daemon.scheduling.bookings import MAX_WITHOUT_CPUS, Capacity, Running, why_too_large
from spooler.daemon.scheduling.fair_share import FairShare
from spooler.daemon.scheduling.scheduler import schedule
from spooler.daemon.scheduling.turn import UserState
from spooler.host.gpus import Card
from spooler.model.settings import Settings, UserLimits
from spooler.model.status import Allocation, Request
from spooler.model.target import Key

MACHINE = Capacity(4, (0, 1, 2, 3), 100, (Card(0, size_setting=10), Card(1, size_setting=10)))


BY_LIMITS = Settings(scheduling_predict=False)
EITHER_RULE = st.sampled_from([BY_LIMITS, Settings()])


def simulate(arrivals, capacity, settings=BY_LIMITS):
    """Yields each start: its time, its job, and all that runs then."""
    replay = Replay(arrivals, capacity, settings)
    for step in replay.simulation.steps():
        for job in step.started:
            yield step.now, replay.arrivals[job.job.id], replay.simulation.running


def starts(*jobs, capacity=MACHINE):
    """When each job starts, from (arrival, run time, request)."""
    arrivals = [Arrival(at, queued(number, Request(**asks)), runs) for number, (at, runs, asks) in enumerate(jobs, 1)]
    times = {arrival.job.id: now for now, arrival, _ in simulate(arrivals, capacity)}
    return [times.get(number) for number in range(1, len(jobs) + 1)]


def test_only_what_cannot_delay_the_wide_job_fills_the_gap():
    first, wide = (0, 100, {"cpus": 2, "time": 100}), (1, 10, {"cpus": 4})
    assert starts(first, wide, (2, 5, {}), (2, 5, {"time": 99}), (2, 5, {"time": 98})) == [0, 100, 110, 110, 2]


def test_endless_job_may_take_what_the_wide_job_will_not_need():
    assert starts((0, 100, {"cpus": 2, "time": 100}), (1, 10, {"cpus": 3}), (2, 500, {}), (3, 500, {})) == [
        0,
        100,
        2,
        110,
    ]


def test_job_that_lacks_memory_keeps_only_what_it_needs():
    hog = {"mem": 80}
    assert starts((0, 100, hog), (1, 10, hog), (2, 500, {}), (2, 500, {}), (2, 500, {})) == [0, 100, 2, 2, 100]


def test_stream_of_small_jobs_starves_no_wide_one():
    for time in (None, 10):
        stream = [(at, 10, {"time": time}) for at in range(2, 1000, 3)]
        assert starts((0, 20, {}), (1, 10, {"cpus": 4}), *stream)[1] <= 30


def test_stream_of_shared_jobs_starves_no_job_that_needs_whole_cards():
    stream = [(at, 10, {"cpus": 0, "gpus": 1, "gpu_mem": 2}) for at in range(2, 1000, 3)]
    assert starts((0, 20, {"gpus": 1, "gpu_mem": 2}), (1, 10, {"gpus": 2}), *stream)[1] == 20


def test_cpu_jobs_pass_a_job_that_waits_for_a_gpu_but_do_not_starve_it():
    stream = [(at, 10, {}) for at in range(2, 1000, 4)]
    _, gpu_job, first_of_stream, *_ = starts((0, 100, {"gpus": 2}), (1, 10, {"gpus": 1, "cpus": 4}), *stream)
    assert first_of_stream == 2
    assert 100 <= gpu_job <= 110


def test_cpu_and_gpu_jobs_cannot_take_turns_to_keep_a_wide_gpu_job_out():
    stream = [
        (at, runs, asks) for at in range(2, 500, 3) for runs, asks in ((2, {"gpus": 1, "time": 3}), (8, {"time": 9}))
    ]
    assert starts((0, 8, {"time": 9}), (1, 5, {"gpus": 2, "cpus": 4}), *stream)[1] <= 20


def test_job_whose_card_is_kept_for_another_holds_up_no_cpu_job():
    waiting = (1, 5, {"gpus": 2}), (2, 5, {"gpus": 1, "cpus": 3})
    assert starts((0, 100, {"gpus": 1, "cpus": 2}), *waiting, (3, 500, {}))[3] == 3


def test_no_card_is_kept_for_a_job_that_needs_more_than_are_in_service():
    sick = MACHINE._replace(cards=(Card(0, trouble="lost"), Card(1)))
    assert starts((0, 10, {"gpus": 2}), (1, 10, {"gpus": 1}), capacity=sick) == [None, 1]


def lane(user, ids, priority=0, **asks):
    return [queued(number, Request(**asks), priority)._replace(user=user) for number in ids]


def order(lanes, capacity=MACHINE, **users):
    decisions = schedule(lanes, [], capacity, 0, lambda user: users.get(user, UserState()))
    return [job.id for job, _ in decisions.starts], {key.id: wait.reason for key, wait in decisions.waits.items()}


def test_newcomer_goes_ahead_of_a_thousand_whatever_their_priority():
    lanes = [lane("busy", range(1, 1001), priority=1000), lane("new", [1001], priority=-5)]
    assert order(lanes, busy=UserState(use=1))[0] == [1001, 1, 2, 3]


def test_users_of_equal_use_take_turns_and_a_gpu_weighs_more():
    assert order([lane("a", range(1, 9)), lane("b", range(11, 19))])[0] == [1, 11, 2, 12]
    lanes = [lane("a", range(1, 9), gpus=1), lane("b", range(11, 19))]
    assert order(lanes, MACHINE._replace(gpu_weight=4))[0] == [1, 11, 12, 13]


def test_user_at_a_cap_holds_up_their_own_later_jobs_and_nobody_elses():
    lanes = [lane("a", [1]), lane("a", [2], cpus=2), lane("a", [3], mem=1), lane("b", [4, 5], mem=30)]
    starts, waits = order(lanes, a=UserState(caps=UserLimits(cpus=2)), b=UserState(use=9e9, caps=UserLimits(mem=50)))
    assert starts == [1, 4]
    assert waits == {
        n: f"waiting at its owner's cap of {cap}" for n, cap in ((2, "2 CPUs"), (3, "2 CPUs"), (5, "50B of memory"))
    }


def test_cap_on_gpus_counts_a_shared_card_once():
    assert order([lane("a", range(1, 5), gpus=1, gpu_mem=4)], a=UserState(caps=UserLimits(gpus=1)))[0] == [1, 2]


def test_use_fades_by_half_and_does_not_depend_on_how_often_it_is_charged():
    once, often, running = (
        FairShare({"old": 80}, 0),
        FairShare({}, 0),
        [Running.of(*lane("a", [1], cpus=2), Allocation(), 0)],
    )
    once.advance(300, running, MACHINE, half_life=100)
    for now in range(1, 301):
        often.advance(now, running, MACHINE, half_life=100)
    assert once.use == {"old": pytest.approx(10), "a": pytest.approx(often.use["a"])}
    assert often.use["a"] == pytest.approx(2 * 100 / math.log(2) * (1 - 1 / 8))


def test_jobs_without_cpus_are_bounded_too():
    decisions = schedule([[queued(number, Request(cpus=0)) for number in range(1, 300)]], [], MACHINE, 0)
    assert len(decisions.starts) == MAX_WITHOUT_CPUS
    assert decisions.waits[Key(MAX_WITHOUT_CPUS + 1)].code == "job_limit"


def test_more_cpus_than_cores_are_spread_evenly():
    decisions = schedule([[queued(number, Request()) for number in range(1, 9)]], [], Capacity(6, (5, 7), 1), 0)
    assert Counter(allocation.cpus for _, allocation in decisions.starts) == {(5,): 3, (7,): 3}


@st.composite
def workloads(draw, exact=False):
    """``exact``: CPU jobs of one priority, which run for just their time."""
    arrivals, now = [], 0
    for number in range(1, draw(st.integers(1, 25)) + 1):
        now += draw(st.integers(0, 6))
        runs_for = draw(st.integers(1, 30))
        time = runs_for if exact else draw(st.none() | st.integers(runs_for, 60))
        gpus = 0 if exact else draw(st.sampled_from([0, 0, 1, 2]))
        gpu_mem = draw(st.none() | st.integers(1, 11)) if gpus else None
        request = Request(draw(st.integers(0, 4)), draw(st.none() | st.integers(1, 100)), gpus, time, gpu_mem)
        arrivals.append(Arrival(now, queued(number, request, 0 if exact else draw(st.integers(-1, 1))), runs_for))
    return arrivals


@given(workloads(), EITHER_RULE)
def test_nothing_is_booked_twice_or_beyond_capacity_and_all_that_fits_starts_once(arrivals, settings):
    started = []
    for now, arrival, running in simulate(arrivals, MACHINE, settings):
        started.append(arrival.job.id)
        assert now >= arrival.at
        jobs = running.values()
        assert all(
            (len(job.allocation.cpus), len(job.allocation.gpus)) == (job.request.cpus, job.request.gpus) for job in jobs
        )
        cores = [core for job in jobs for core in job.allocation.cpus]
        assert len(cores) == len(set(cores) & set(MACHINE.cores))
        assert sum(job.request.mem or 0 for job in jobs) <= MACHINE.mem
        for card in MACHINE.cards:
            assert (
                sum(job.request.gpu_mem or card.size for job in jobs if card.index in job.allocation.gpus) <= card.size
            )
    assert sorted(started) == [
        arrival.job.id for arrival in arrivals if not why_too_large(arrival.job.request, MACHINE)
    ]


@given(workloads(exact=True))
def test_with_true_limits_later_jobs_never_delay_the_first_that_waits(arrivals):
    def times(jobs):
        return {arrival.job.id: now for now, arrival, _ in simulate(jobs, MACHINE)}

    with_all = times(arrivals)
    if first := next((arrival.job.id for arrival in arrivals if with_all[arrival.job.id] > arrival.at), None):
        assert with_all[first] == times(arrivals[:first])[first]


@given(workloads(), st.integers(1, 4), st.integers(0, 2))
def test_no_endless_stream_of_later_jobs_starves_the_first_in_line(pattern, cpus, gpus):
    """It waits for what runs, then for what filled the gap, once for its cards and once for the rest."""
    wide = Arrival(40.5, queued(10_000, Request(cpus, 100, gpus), priority=9), 1)
    stream = [replace(a, at=at, job=a.job._replace(id=at + 1)) for at, a in zip(range(400), cycle(pattern))]
    assert next(now for now, arrival, _ in simulate([wide, *stream], MACHINE) if arrival is wide) < 40.5 + 4 * 60


@given(workloads())
def test_each_job_starts_or_has_a_reason(arrivals):
    decisions = schedule([[arrival.job] for arrival in arrivals], [], MACHINE, 0)
    assert sorted([*(job.id for job, _ in decisions.starts), *(key.id for key in decisions.waits)]) == [
        a.job.id for a in arrivals
    ]
    assert all(wait.reason.startswith(("waiting ", "asks for ")) for wait in decisions.waits.values())
