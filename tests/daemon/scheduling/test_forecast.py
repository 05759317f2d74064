"""Forecasts: first on a simulated clock, then as users see them."""

import json
import sys
import time

import pytest

from harness import Gate, until
from simulation import queued
from spooler.daemon.scheduling.bookings import Capacity, Running
from spooler.daemon.scheduling.forecast import Forecasting, Later, Times, Unknown
from spooler.daemon.scheduling.predictor import Prediction
from spooler.daemon.scheduling.simulation import Situation
from spooler.model.states import State
from spooler.model.status import Allocation, Request, seconds_of
from terminal import Terminal

HOUR = 3600


def forecast(job, running, lanes, prediction=None, later=(), now=0):
    situation = Situation(Capacity(1, (0,), 1), now, [Running.of(one, Allocation(), 0) for one in running])
    forecasting = Forecasting([job], situation, lanes, lambda _: prediction, later)
    for _ in forecasting.steps():
        pass
    return forecasting.of(job)


FIRST, SECOND, THIRD = (queued(number, Request()) for number in (1, 2, 3))
ABOUT_100 = Prediction(100, 90, 120)


def test_start_is_the_sum_of_the_predictions_ahead_and_lies_within_its_range():
    times = forecast(THIRD, [FIRST], [[SECOND, THIRD]], ABOUT_100, now=10)
    assert (times.start, times.end) == (200, 300)
    assert 10 < times.earliest < 180
    assert 240 < times.latest < 600


def test_with_no_history_it_goes_by_limits_and_with_no_limits_there_is_none():
    times = forecast(SECOND, [queued(1, Request(time=500))], [[SECOND]])
    assert (times.earliest, times.start, times.end) == (0, 500, None)
    assert forecast(SECOND, [FIRST], [[SECOND]]) == Times()


def test_job_that_outlives_its_prediction_raises_its_own_and_that_of_its_like():
    assert forecast(FIRST._replace(state=State.RUNNING), [FIRST], [], ABOUT_100, now=1000).end == 2000
    assert forecast(THIRD, [FIRST], [[SECOND, THIRD]], ABOUT_100, now=1000).start == 4000


def test_dependencies_and_begin_times_are_waited_for():
    later = [Later([SECOND], 500), Later([THIRD], 0, frozenset({SECOND.key}))]
    assert forecast(THIRD, [FIRST], [], ABOUT_100, later).start == 600


def test_only_so_much_of_an_endless_queue_is_read():
    endless = (queued(number, Request()) for number in range(2, 10**9))
    assert forecast(queued(10**9, Request()), [FIRST], [endless], ABOUT_100) == Times()


def test_large_sweep_that_is_yet_to_begin_joins_a_lane_whole():
    tasks, last = (SECOND._replace(task=number) for number in range(6400)), queued(4, Request())
    situation = Situation(Capacity(64, (), 1))
    lane = [queued(number, Request()) for number in range(5, 200)]
    forecasting = Forecasting([last], situation, [lane], lambda _: ABOUT_100, [Later(tasks, 1), Later([last], 1)])
    list(forecasting.steps())
    assert forecasting.of(last).start == 100 + 100 * 100


def test_limits_that_add_up_to_more_than_a_date_holds_give_no_forecast():
    jobs = [queued(number, Request(time=3e9)) for number in range(1, 200)]
    assert forecast(jobs[-1], [], [jobs]) == Times()


@pytest.mark.parametrize("held_up", [{"stops_by": 10}, {"booked": (Request(), Allocation())}])
def test_job_that_cannot_be_killed_or_has_no_room_to_end_is_not_about_to_end(held_up):
    running = FIRST._replace(state=State.RUNNING)
    situation = Situation(Capacity(1, (0,), 1), 50, [Running.of(running, Allocation(), 0)._replace(**held_up)])
    forecasting = Forecasting([running, SECOND], situation, [[SECOND]], lambda _: ABOUT_100)
    list(forecasting.steps())
    assert forecasting.of(running) == forecasting.of(SECOND) == Times()
    assert forecasting.why_unknown(SECOND) is Unknown.NO_END


def forecast_of(spool, job):
    return json.loads(spool.ctl("status", job, "--json").stdout)[0].get("forecast")


def from_now(stamp):
    return seconds_of(stamp) - time.time()


def test_status_submit_and_wait_say_when_a_job_will_start(spool, gate):
    first = spool.submit("--cpus", 2, "--time", "2h", "--command", gate.wait)
    spool.when(first, state="running")
    with Terminal(spool, "submit", "--", "true", columns=120) as terminal:
        assert "waiting for 1 CPU; likely to start in " in terminal.ended()
    times = forecast_of(spool, 2)
    assert from_now(times["start"]) == pytest.approx(2 * HOUR, abs=300)
    assert times["earliest"] <= times["start"] <= times["latest"]
    assert "left to its limit" in spool.ctl("status", first).stdout
    with Terminal(spool, "status") as terminal:
        assert "start in " in terminal.ended()
    with Terminal(spool, "wait", 2) as terminal:
        terminal.shows("likely to start in ")
    assert "forecast" not in spool.on_disk(spool.status(2))
    spool.ctl("pause")
    assert "no forecast: no job starts at present" in spool.ctl("status", 2).stdout
    spool.end()
    assert forecast_of(spool, 2) is None
    spool.start()


def test_with_nothing_to_go_on_it_says_so(spool, gate):
    spool.when(spool.submit("--cpus", 2, "--command", gate.wait), state="running")
    job = spool.submit("--", "true")
    assert "no forecast: nothing to go on" in spool.ctl("status", job).stdout
    assert "no likely end, since nothing like it has ended yet" in spool.ctl("status", 1).stdout
    assert forecast_of(spool, job) == dict.fromkeys(("start", "earliest", "latest", "end"))


def test_chain_of_dependent_jobs_and_a_sweep_get_forecasts(spool, gate):
    first = spool.submit("--time", "1h", "--command", gate.wait)
    sweep = spool.submit("--time", "1h", "--array", "1-4", "--after", first, "--", "true")
    last = spool.submit("--after", sweep, "--", "true")
    assert from_now(forecast_of(spool, sweep)["start"]) == pytest.approx(HOUR, abs=300)
    assert from_now(forecast_of(spool, f"{sweep}.4")["start"]) == pytest.approx(2 * HOUR, abs=300)
    assert from_now(forecast_of(spool, last)["start"]) == pytest.approx(3 * HOUR, abs=300)
    assert from_now(forecast_of(spool, spool.submit("--begin", "+9h", "--", "true"))["start"]) > 8 * HOUR


def test_jobs_that_will_join_the_queue_ahead_count_though_they_are_not_named(spool, gate):
    first = spool.submit("--cpus", 2, "--time", "1h", "--command", gate.wait)
    spool.submit("--cpus", 2, "--time", "3h", "--begin", "+30m", "--", "true")
    sweep = spool.submit("--cpus", 2, "--time", "1h", "--array", "1-2", "--begin", "+9h", "--", "true")
    spool.when(first, state="running")
    behind = spool.submit("--time", "1m", "--", "true")
    assert from_now(forecast_of(spool, behind)["start"]) == pytest.approx(4 * HOUR, abs=300)
    after_a_task = spool.submit("--after", f"{sweep}.1", "--", "true")
    assert from_now(forecast_of(spool, after_a_task)["start"]) == pytest.approx(11 * HOUR, abs=300)


def why_none(spool, job):
    return spool.ask("forecast", jobs=[str(job)])["forecasts"][0]["why_none"]


def test_it_names_the_true_cause_of_having_no_forecast(idle, driver, gate):
    spool = idle.start()
    held = spool.submit("--hold", "--time", "1h", "--", "true")
    last = spool.submit("--after", spool.submit("--after", held, "--", "true"), "--", "true")
    assert why_none(spool, last) == f"it comes after job {held}, which is held"
    spool.ctl("pause", "--gpu", 0)
    on_cards = spool.submit("--gpus", len(spool.ask("load")["cards"]), "--cpus", 1, "--", "true")
    assert why_none(spool, on_cards).startswith("it needs cards that are out of service")
    sweep = spool.submit("--array", "1-3%1", "--command", f'[ "$SPOOL_TASK_ID" = 1 ] || {gate.wait}')
    until(lambda: spool.tasks(sweep)[1]["state"] == "running")
    spool.ctl("hold", f"{sweep}.3")
    assert why_none(spool, sweep) == "some of its tasks are held"
    spool.ctl("pause", "--at", "+1h")
    assert "maintenance that has no set end" in why_none(spool, spool.submit("--time", "2h", "--", "true"))


def test_victim_is_not_said_to_end_when_it_gives_way(spool, gate, tmp_path):
    script = f'trap "{Gate(tmp_path / "saved").wait}" TERM; echo $$; {gate.wait}'
    victim = spool.submit("--preemptible", "--cpus", 2, "--time", "2h", "--grace", "9m", "--", "bash", "-c", script)
    spool.pids(victim)
    dependent, urgent = spool.submit("--after", victim, "--", "true"), spool.submit("--time", "1h", "--", "true")
    spool.when(victim, reason_code="preempted")
    assert why_none(spool, victim) == "it is giving way, and will be queued again"
    assert from_now(forecast_of(spool, urgent)["earliest"]) < 1
    assert from_now(forecast_of(spool, dependent)["start"]) > 3 * HOUR


def test_run_times_are_learnt_at_a_start_however_many_jobs_were_queued_since(idle):
    few = "from spooler.daemon.running import run_times; run_times._JOBS_READ = 2"
    spool = idle.start()
    spool.final(spool.submit("--name", "known", "--", "true"))
    later = [spool.submit("--name", "known", "--begin", "+1h", "--", "true") for _ in range(3)]
    spool.end()
    spool.start([sys.executable, "-c", f"{few}; import runpy; runpy.run_module('spooler.daemon', run_name='__main__')"])
    until(lambda: forecast_of(spool, later[0])["end"])


@pytest.mark.parametrize("predict", [True, False])
def test_run_times_are_learnt_through_a_crash_and_let_a_job_with_no_limit_fill_a_gap(idle, gate, tmp_path, predict):
    spool = idle.configure(rest=f"[scheduling]\npredict = {str(predict).lower()}").start()
    spool.final(spool.submit("--name", "quick-1", "--", "true"))
    spool.crash()
    spool.start().when(spool.submit("--name", "long", "--command", gate.wait), state="running")
    wide = spool.submit("--name", "wide", "--cpus", 2, "--", "true")
    slow = Gate(tmp_path / "slow")
    quick = spool.submit("--name", "quick-2", "--command", slow.wait)
    spool.when(quick, reason_code="running" if predict else "reserved")
    if predict:  # and it is not stopped when it outlives its prediction
        started = seconds_of(spool.status(quick)["started"])
        until(lambda: seconds_of(forecast_of(spool, quick)["end"]) > started + 4)
    slow.open()
    gate.open()
    assert [spool.final(job)["state"] for job in (wide, quick)] == ["completed"] * 2


@pytest.mark.xdist_group("shared")
def test_other_users_see_a_jobs_forecast(shared):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    alice.submit("--cpus", 2, "--time", "1h", "--command", Gate(alice.home / "gate").wait)
    assert from_now(forecast_of(bob, alice.submit("--", "true"))["start"]) == pytest.approx(HOUR, abs=300)
