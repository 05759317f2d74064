"""Planning with predicted run times, and ageing, on a simulated clock."""

import gzip
import json
import subprocess
import sys
from itertools import cycle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simulation
from simulation import Arrival, Replay, queued
from spooler.daemon.scheduling.bookings import Capacity
from spooler.daemon.scheduling.outlook import AGES_AFTER
from spooler.daemon.scheduling.predictor import Predictor
from spooler.daemon.scheduling.reservation import OVERDUE_AFTER
from spooler.daemon.scheduling.scheduler import lane_of
from spooler.model.settings import Settings
from spooler.model.status import Request

MACHINE = Capacity(4, (0, 1, 2, 3), 100)
HOUR, DAY = 3600, 86400


def job(name="job", user="user", number=1, priority=0, **asks):
    return queued(number, Request(**asks), priority)._replace(name=name, user=user)


def starts(*jobs, history=(), capacity=MACHINE, predict=True):
    """When each job starts, from (arrival, run time, job). ``history`` has (job, run time)."""
    arrivals = [Arrival(at, one._replace(id=number), runs) for number, (at, runs, one) in enumerate(jobs, 1)]
    replay = Replay(arrivals, capacity, Settings(scheduling_predict=predict))
    for ended in history:
        replay.predictor.learn(*ended)
    times = replay.starts()
    return [times[number] for number in range(1, len(jobs) + 1)]


def test_prediction_is_from_the_owners_most_alike_jobs_and_within_the_limit():
    predictor = Predictor()
    for seconds in (1000, 10, 30):
        predictor.learn(job("run-1"), seconds)
    predictor.learn(job("run-1", cpus=4), 500)
    assert predictor.predict(job("run-1")) == (20, 10, 1000)
    assert predictor.run_time(job("run-1", cpus=4)) == 500
    assert predictor.run_time(job("run-22")) == 265
    assert predictor.run_time(job("run-22", time=60)) == 60
    assert predictor.run_time(job("train")) is None
    assert predictor.run_time(job("run-1", user="other")) is None


def test_task_is_predicted_from_its_own_sweep():
    predictor = Predictor()
    predictor.learn(job(number=1)._replace(task=0), 100)
    predictor.learn(job(number=2)._replace(task=0), 5)
    assert predictor.run_time(job(number=1)._replace(task=7)) == 100


def test_one_users_many_names_push_out_only_their_own():
    predictor = Predictor()
    for user in ("a", "b"):
        predictor.learn(job("first", user), 5)
    for number in range(1000):
        predictor.learn(job(f"other-{number}", "a"), 5)
    assert [predictor.run_time(job("first", user)) for user in ("a", "b")] == [None, 5]


BLOCKED = (0, 1000, job("long", cpus=2)), (1, 10, job("wide", cpus=4))


def test_job_with_no_limit_fills_a_gap_only_if_its_like_have_been_short():
    history = [(job("long", cpus=2), 1000), (job("short"), 50), (job("slow"), 5000)]
    later = (2, 50, job("short", mem=1)), (2, 50, job("slow", mem=2)), (2, 50, job("unknown", mem=3))
    assert starts(*BLOCKED, *later, history=history) == [0, 1000, 2, 1010, 1010]
    assert starts(*BLOCKED, *later, history=history, predict=False) == [0, 1000, 1010, 1010, 1010]


def test_gap_grows_as_the_running_job_outlives_its_prediction():
    history = [(job("long", cpus=2), 10), (job("short"), 100)]
    _, wide, short = starts(*BLOCKED, (2, 100, job("short")), history=history)
    assert 10 < short < 200
    assert wide == 1000


def test_shortest_fills_the_gap_first_but_not_ahead_of_a_higher_priority():
    blocked = (0, 1000, job(cpus=3, time=1000)), (1, 10, job(cpus=4, priority=9))
    assert starts(*blocked, (2, 500, job(time=500)), (2, 100, job(time=100)))[2:] == [102, 2]
    assert starts(*blocked, (2, 500, job(time=500, priority=1)), (2, 100, job(time=100)))[2:] == [2, 502]


def test_flood_of_short_jobs_does_not_keep_a_longer_one_out_of_a_long_gap():
    blocked = (0, DAY, job(cpus=3, time=DAY)), (1, 10, job(cpus=4, priority=9))
    assert starts(*blocked, (2, 600, job(time=600)), *[(2, 60, job(time=60))] * 2000)[2] < 1200


def test_heavy_users_job_is_not_starved_by_a_stream_of_newcomers():
    stream = [(at, 2 * HOUR, job(user=f"new{at}", cpus=4)) for at in range(1, 10 * DAY, HOUR)]
    heavy = job(user="heavy", cpus=4)
    assert starts((0, HOUR, heavy), (0, HOUR, heavy), *stream)[1] < AGES_AFTER + 4 * HOUR
    assert starts((0, HOUR, heavy), (0, HOUR, heavy), *stream, predict=False)[1] > 10 * DAY


@pytest.mark.parametrize("runs_for", [HOUR, DAY, 3 * DAY])
@pytest.mark.parametrize("has_run_before", [False, True])
def test_aged_flood_does_not_go_ahead_of_a_newcomer_or_a_light_user(runs_for, has_run_before):
    flood = [(HOUR, runs_for, job(user="flood", cpus=4))] * (20 * DAY // runs_for)
    before = [(0, HOUR, job(user="new", cpus=4))] if has_run_before else []
    arrives = 7 * DAY + 60
    assert starts((arrives, 60, job(user="new", cpus=4)), *before, *flood)[0] < arrives + runs_for


@st.composite
def jobs_of_a_lab(draw):
    """(time until the next, run time, job). The names tell nothing of the run times, so predictions are wrong."""
    runs_for = draw(st.sampled_from([60, HOUR, 10 * HOUR, DAY]))
    asks = {"cpus": draw(st.integers(1, 4)), "time": draw(st.sampled_from([None, None, runs_for, 2 * DAY]))}
    one = job(draw(st.sampled_from("xy")), draw(st.sampled_from("abc")), priority=draw(st.integers(0, 1)), **asks)
    return draw(st.sampled_from([2 * HOUR, 5 * HOUR])), runs_for, one


def lab_arrivals(pattern, until):
    now = 0
    for gap, runs_for, one in cycle(pattern):
        if (now := now + gap) > until:
            return
        yield now, runs_for, one


@settings(max_examples=40)
@given(st.lists(jobs_of_a_lab(), min_size=1, max_size=8))
def test_no_stream_of_wrong_predictions_starves_a_wide_job(pattern):
    """Each other user's aged job may go first, and each of those may wait for the longest job."""
    wide = job(user="wide", cpus=4)
    waited = starts((0, 5 * DAY, wide), (1, 60, wide), *lab_arrivals(pattern, 30 * DAY))[1]
    assert waited < 5 * DAY + OVERDUE_AFTER + 8 * DAY


def test_overdue_job_is_no_longer_passed_on_predictions():
    """Each job of the stream comes with a history that says it is short."""
    names = [f"{letter}{other}" for letter in "abcdefghij" for other in "abcdefghij"]
    stream = [(number * 5 * HOUR, 12 * HOUR, job(name, name)) for number, name in enumerate(names)]
    history = [(one, 1) for _, _, one in stream]
    wide = starts((1, 60, job(cpus=4)), *stream, history=history)[0]
    assert OVERDUE_AFTER < wide < OVERDUE_AFTER + 2 * DAY


@settings(max_examples=40)
@given(st.lists(jobs_of_a_lab(), min_size=1, max_size=8))
def test_jobs_with_the_same_request_and_priority_keep_their_order(pattern):
    jobs, latest = list(lab_arrivals(pattern, 8 * DAY)), {}
    for (_, _, one), start in zip(jobs, starts(*jobs), strict=True):
        assert start >= latest.get(lane_of(one), 0)
        latest[lane_of(one)] = start


def replay(tmp_path, text, *words):
    (trace := tmp_path / "trace").write_bytes(text.encode() if isinstance(text, str) else text)
    script = simulation.__file__.replace("simulation.py", "replay.py")
    return subprocess.run([sys.executable, script, trace, *words, "--json"], capture_output=True, text=True)


def test_replay_reads_swf_and_leaves_out_what_cannot_run(tmp_path):
    rows = (0, 100, 4, 4, 200), (10, 500, 4, -1, 20), (20, -1, 1, 1, 10), (30, 5, 9, 9, 10), (40, 5, 4, 4, -1)
    text = "; a comment\n" + "".join(
        f"1 {at} 0 {ran} {given} -1 -1 {asked} {limit} -1 1 7 1 -1 -1 -1 -1 -1\n"
        for at, ran, given, asked, limit in rows
    )
    assert json.loads(replay(tmp_path, text, "--cpus", "4").stdout) == {
        "jobs": 3,
        "too_large": 1,
        "mean_wait": pytest.approx((0 + 90 + 80) / 3),
        "longest_wait": 90,
        "slowdown": pytest.approx((1 + 110 / 20 + 85 / 10) / 3),
    }
    assert "line 1 is not a job" in replay(tmp_path, "a,b\n", "--cpus", "4").stderr


def test_replay_reads_the_busiest_pool_of_a_helios_file(tmp_path):
    text = "# a comment\nuser,tenant,submit_time,num_chips,duration_s\nu,a,0,2,100\nu,b,0,2,9\nv,a,10000000,1,5\n"
    figures = json.loads(replay(tmp_path, text, "--gpus", "2").stdout)
    assert (figures["jobs"], figures["longest_wait"]) == (2, 90)


def test_replay_takes_odd_swf_files_and_refuses_senseless_ones(tmp_path):
    def line(at=0, ran=10, status=1):
        return f"1 {at} 0 {ran} 1 -1 -1 -1 -1 -1 {status} -1 -1 -1 -1 -1 -1 -1 ; a remark\r\n"

    text = "\ufeff; a comment\r\n" + line(5) + line(-1) + line(status=2) + line(ran=0) + line()
    for content in (text.encode(), gzip.compress(text.encode())):
        figures = json.loads(replay(tmp_path, content, "--cpus", "1").stdout)
        assert (figures["jobs"], figures["longest_wait"]) == (3, 5)
    for content in (line(ran="inf"), line("nan"), gzip.compress(text.encode())[:-9]):
        assert replay(tmp_path, content, "--cpus", "1").stderr.startswith("cannot read")
    assert "at least 1" in replay(tmp_path, text, "--gpus", "0").stderr
