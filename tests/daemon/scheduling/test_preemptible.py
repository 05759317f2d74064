"""Which preemptible jobs start, and which give way: first on a simulated clock, then through a daemon."""

import json
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import Gate, until
from simulation import Arrival, Replay, queued
from spooler.daemon.scheduling.bookings import Capacity, Running, free_of
from spooler.daemon.scheduling.fair_share import FairShare
from spooler.daemon.scheduling.scheduler import schedule
from spooler.daemon.scheduling.turn import UserState
from spooler.daemon.scheduling.waits import Wait, Window
from spooler.host.gpus import Card
from spooler.model.settings import Settings, UserLimits
from spooler.model.status import Allocation, Request

MACHINE = Capacity(8, tuple(range(8)), 100, tuple(Card(index, size_setting=10) for index in range(3)))


def holding(number, cards=(), preemptible=True, **asks):
    """A running job. One with a higher number is younger."""
    job = queued(number, Request(gpus=len(cards), **asks), grace=30)._replace(preemptible=preemptible)
    return Running.of(job, Allocation(gpus=cards), number)


def decide(running, *requests):
    lanes = [[queued(number, Request(**asks))] for number, asks in enumerate(requests, 100)]
    return schedule(lanes, running, MACHINE, 50)


def victims(running, *requests):
    return sorted(key.id for claim in decide(running, *requests).claims for key in claim.victims)


@pytest.mark.parametrize(
    ("running", "asks", "expected"),
    [
        ([holding(n, cpus=2) for n in (1, 2, 3, 4)], {"cpus": 3}, [3, 4]),
        ([holding(1, cpus=4), *(holding(n, cpus=2) for n in (2, 3))], {"cpus": 4}, [1]),
        ([holding(1, cpus=3), holding(2, cpus=2), holding(3, cpus=2), holding(4)], {"cpus": 4}, [2, 3]),
        ([holding(1, mem=60), holding(2)], {"mem": 50}, [1]),
        ([holding(1, (0,)), holding(2, (1,)), holding(3, (2,)), holding(4)], {"gpus": 1}, [3]),
        ([holding(1, (0, 1)), holding(2, (2,))], {"gpus": 2}, [1]),
        ([holding(1, (0, 1)), holding(2, (2,), gpu_mem=3), holding(3, (2,), gpu_mem=3)], {"gpus": 1}, [1]),
        ([holding(1, (0, 1), None), *(holding(n, (2,), gpu_mem=3) for n in (2, 3, 4))], {"gpus": 1, "gpu_mem": 4}, [4]),
        ([holding(1, (0,)), holding(2, cpus=2)], {"gpus": 2, "cpus": 5}, []),
        ([holding(1, preemptible=None, cpus=4), holding(2, cpus=4)], {"cpus": 5}, []),
    ],
)
def test_the_fewest_and_youngest_give_way_and_only_if_that_starts_the_job(running, asks, expected):
    assert victims(running, asks) == expected


@given(st.lists(st.integers(1, 3), min_size=1, max_size=6).filter(lambda sizes: sum(sizes) <= 8), st.integers(1, 8))
def test_no_smaller_set_of_victims_would_do(sizes, cpus):
    chosen = victims([holding(number, cpus=size) for number, size in enumerate(sizes)], {"cpus": cpus})
    short = cpus - (8 - sum(sizes))
    assert sum(sizes[number] for number in chosen) >= short
    assert not chosen or all(sum(fewer) < short for fewer in combinations(sizes, len(chosen) - 1))


def test_nobody_else_is_stopped_while_a_victim_saves_unless_it_does_not_die():
    saving, other = holding(1, cpus=4)._replace(stops_by=60), holding(2, cpus=4)
    assert [claim.victims for claim in decide([saving, other], {"cpus": 4}).claims] == [()]
    assert victims([saving._replace(stops_by=10), other], {"cpus": 4}) == [2]


def test_what_is_idle_is_kept_for_the_job_that_waits_for_a_victim():
    lanes = [[queued(9, Request(cpus=8))], [queued(10, Request())._replace(preemptible=True)]]
    assert schedule(lanes, [holding(1, cpus=4)._replace(stops_by=60)], MACHINE, 50).starts == []


def test_job_that_is_past_its_limit_is_waited_for_and_no_other_is_stopped():
    assert victims([holding(1, cpus=4, time=40), holding(2, cpus=4)], {"cpus": 4}) == []


def test_job_that_another_was_stopped_for_keeps_its_turn():
    first, later = queued(100, Request(cpus=4)), queued(101, Request(cpus=8), priority=9)
    claimed = schedule([[first]], [holding(1, cpus=4), holding(2, cpus=4)], MACHINE, 50).claimed
    decisions = schedule([[first], [later]], [holding(1, cpus=4)], MACHINE, 51, claimed=claimed)
    assert ([job for job, _ in decisions.starts], decisions.claims) == ([first], [])


def test_job_that_waits_for_a_victims_card_takes_one_that_falls_idle():
    job, saving = queued(100, Request(gpus=1)), holding(1, (0,))._replace(stops_by=60)
    ((_, allocation),) = schedule([[job]], [saving], MACHINE, 50, claimed={job.key: Allocation(gpus=(0,))}).starts
    assert allocation.gpus == (1,)


def test_owner_at_their_cap_of_cards_gets_the_rest_of_their_own_card_back():
    running = [holding(1, (0,), None, gpu_mem=4), holding(2, (0,), gpu_mem=6)]
    lanes, capped = [[queued(100, Request(gpus=1, gpu_mem=4))]], UserState(caps=UserLimits(gpus=1))
    (claim,) = schedule(lanes, running, MACHINE, 50, lambda _: capped).claims
    assert (claim.allocation.gpus, claim.victims) == ((0,), (running[1].job.key,))


def test_preemptible_jobs_do_not_get_around_the_cap_on_jobs_that_book_no_cpu():
    lane = [queued(number, Request(cpus=0))._replace(preemptible=True) for number in range(10, 20)]
    user, running = UserState(most_without_cpus=3), [holding(number, cpus=0) for number in range(3)]
    assert len(schedule([lane], running[:1], MACHINE, 50, lambda _: user).starts) == 2
    assert schedule([[queued(9, Request(cpus=0))]], running, MACHINE, 50, lambda _: user).starts


def test_fewest_are_chosen_among_hundreds_of_different_sizes():
    running = [holding(number, cpus=0, mem=number) for number in range(1, 251)]
    machine = MACHINE._replace(mem=sum(range(251)))
    (claim,) = schedule([[queued(999, Request(mem=sum(range(101, 251))))]], running, machine, 300).claims
    assert sorted(key.id for key in claim.victims) == list(range(101, 251))


def test_job_on_dask_cannot_be_preemptible(spool):
    refused = spool.run("job", "#!/bin/sh\n#SPOOL --preemptible --dask tcp://127.0.0.1:1\n")
    assert "preemptible does not work with dask" in refused["reason"]


@pytest.mark.parametrize(("limit", "claims"), [(70, 1), (71, 0)])
def test_nobody_is_stopped_for_a_job_that_the_grace_could_push_into_a_maintenance_window(limit, claims):
    window = Window(150, 200, Wait("maintenance", "it waits"))
    decisions = schedule([[queued(9, Request(time=limit))]], [holding(1, cpus=8)], MACHINE, 50, window=window)
    assert len(decisions.claims) == claims


def test_preemptible_job_costs_a_tenth():
    shares = [FairShare({}, 0), FairShare({}, 0)]
    for one, preemptible in zip(shares, (True, None), strict=True):
        one.advance(100, [holding(1, preemptible=preemptible)], MACHINE, 1000)
    assert shares[0].use["user"] == pytest.approx(shares[1].use["user"] / 10)


@st.composite
def workloads(draw, with_cards=True):
    arrivals, now = [], 0
    for number in range(1, draw(st.integers(1, 25)) + 1):
        now += draw(st.integers(0, 6))
        runs_for, gpus = draw(st.integers(1, 30)), draw(st.sampled_from([0, 0, 1, 2] if with_cards else [0]))
        gpu_mem = draw(st.none() | st.integers(1, 10)) if gpus else None
        time, mem = draw(st.none() | st.integers(runs_for, 60)), draw(st.none() | st.integers(1, 100))
        job = queued(number, Request(draw(st.integers(0, 6)), mem, gpus, time, gpu_mem))
        preemptible = draw(st.sampled_from([None, True]))
        arrivals.append(Arrival(now, job._replace(preemptible=preemptible, name="ab"[not preemptible]), runs_for))
    return arrivals


@given(workloads())
def test_only_preemptible_jobs_are_stopped_nothing_is_overbooked_and_all_end(arrivals):
    simulation = Replay(arrivals, MACHINE, Settings(users=UserLimits(cpus=6))).simulation
    ended = []
    for step in simulation.steps():
        ended += [job.job.id for job in step.ended]
        running = list(simulation.running.values())
        assert all(job.job.preemptible for job in step.preempted)
        assert not step.preempted or any(not job.job.preemptible for job in step.started)
        free = free_of(MACHINE, running)
        assert min(free.cpus, free.mem) >= 0
        assert sum(job.request.cpus for job in running if not job.job.preemptible) <= 6
        for card in MACHINE.cards:
            assert sum(job.request.gpu_mem or 10 for job in running if card.index in job.allocation.gpus) <= 10
        waiting = (job for lane in simulation.lanes for job in lane)
        assert all(free.lacks(job.request) for job in waiting if job.preemptible)
    assert sorted(ended) == [arrival.job.id for arrival in arrivals]


@given(workloads(with_cards=False))
def test_ordinary_jobs_start_just_as_they_would_with_no_preemptible_ones(arrivals):
    ordinary, by_limits = [one for one in arrivals if not one.job.preemptible], Settings(scheduling_predict=False)
    assert (
        Replay(ordinary, MACHINE, by_limits).starts().items() <= Replay(arrivals, MACHINE, by_limits).starts().items()
    )


@pytest.mark.xdist_group("shared")
def test_preemptible_jobs_go_beyond_their_owners_cap_and_the_youngest_gives_way(shared, tmp_path):
    shared.configure(cpus=3, rest="[users]\ncpus = 1").start()
    alice, bob = map(shared.user, ("alice", "bob"))
    idle, urgent = Gate(alice.home / "idle"), Gate(bob.home / "urgent")
    older = alice.submit("--preemptible", "--cpus", 2, "--command", f"echo $$; {idle.wait}")
    alice.pids(older)
    younger = alice.submit("--preemptible", "--command", f"echo $$; {idle.wait}")
    alice.pids(younger)
    bob.when(bob.submit("--command", urgent.wait), state="running")
    alice.when(younger, state="queued", attempt=2, reason_code="cpus")
    urgent.open()
    alice.when(younger, state="running", attempt=2)
    idle.open()
    assert [alice.final(job)["attempt"] for job in (older, younger)] == [1, 2]
    (status,) = json.loads(alice.ctl("status", younger, "--json").stdout)
    assert [attempt["reason_code"] for attempt in status["attempts"]] == ["preempted", "exit_code"]


def test_job_says_that_it_waits_for_a_victim_and_starts_after_a_crash_of_the_daemon(spool, gate, tmp_path):
    saving = Gate(tmp_path / "saved")
    script = f'trap "{saving.wait}; exit 0" TERM; echo $$; {gate.wait}'
    victim = spool.submit("--preemptible", "--", "bash", "-c", script)
    spool.pids(victim)
    urgent = spool.submit("--cpus", 2, "--", "true")
    spool.when(urgent, reason_code="preempting")
    filler = spool.submit("--preemptible", "--", "true")
    spool.crash()
    spool.start().when(victim, state="running", reason_code="preempted")
    saving.open()
    assert spool.final(urgent)["ended"] <= spool.final(filler)["started"]
    gate.open()
    assert (spool.final(victim)["state"], spool.final(victim)["attempt"]) == ("completed", 2)


def test_preemptible_job_gives_up_its_card(idle, driver, gate):
    spool = idle.start()
    cards = len(spool.ask("load")["cards"])
    victim = spool.submit("--preemptible", "--gpus", cards, "--cpus", 1, "--command", f"echo $$; {gate.wait}")
    spool.pids(victim)
    assert spool.final(spool.submit("--gpus", 1, "--cpus", 1, "--", "true"))["state"] == "completed"
    spool.when(victim, state="running", attempt=2)


def test_later_job_does_not_take_the_room_that_a_task_was_stopped_to_make(spool, gate, tmp_path):
    saving = Gate(tmp_path / "saved")
    script = f'trap "{saving.wait}; exit 0" TERM; echo $$; {gate.wait}'
    sweep = spool.submit("--preemptible", "--array", "1-2", "--", "bash", "-c", script)
    until(lambda: all(spool.stdout(task) for task in spool.tasks(sweep)))
    first = spool.submit("--command", gate.wait)
    spool.when(first, reason_code="preempting")
    wide = spool.submit("--cpus", 2, "--priority", 9, "--", "true")
    spool.when(wide, reason_code="cpus")
    saving.open()
    spool.when(first, state="running")
    gate.open()
    assert spool.final(sweep)["state"] == "completed"
    assert spool.final(wide)["started"] > spool.final(first)["started"]
