"""Sweeps with ``chunksize="auto"``, whose tasks claim their calls as they run."""

import json
import os
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import CancelledError

import pytest

import spooler
from harness import text_of, until, write
from spooler.executor.system import claims


@pytest.fixture
def auto(executor):
    return executor.options(chunksize="auto", name="calls")


class Tally:
    """Counts how often each call is begun."""

    def __init__(self, path):
        self.path = path

    def counting(self, then=lambda number: number):
        path = str(self.path)

        def call(number):
            with open(path, "a") as file:
                file.write(f"{number}\n")
            return then(number)

        return call

    def counts(self):
        return Counter(map(int, text_of(self.path).split()))


@pytest.fixture
def tally(tmp_path):
    return Tally(tmp_path / "tally")


def held_from(first, gate):
    held = gate.function
    return lambda number: held(number) if number >= first else number


def values_of(sweep):
    pairs = sweep.result(return_exceptions=True)
    assert [inputs["number"] for inputs, _ in pairs] == list(range(len(pairs)))
    return [value if type(value) is int else type(value) for _, value in pairs]


def rows_of(spool, job, code=0):
    return json.loads(spool.ctl("result", job, "--json", code=code).stdout)


def rebuild(spool):
    spool.crash()
    for path in (spool.root / "state").glob("ledger.sqlite*"):
        path.unlink()
    spool.start()
    spool.ask("resume")


def test_short_calls_share_few_tasks_are_made_once_and_come_in_order(spool, executor, tally):
    count = 5000
    assert list(executor.map(tally.counting(), range(count), chunksize="auto")) == list(range(count))
    assert tally.counts() == Counter(range(count))
    status = spool.final(1)
    assert status["state"] == "completed" and "growing" not in status and status["tasks"]["completed"] < 100
    sweep = executor.job(1)
    assert values_of(sweep) == list(range(count))
    for task in sweep.tasks:
        assert [inputs["number"] for inputs in task.inputs] == task.result()
    assert [row["result"] for row in rows_of(spool, 1)] == list(range(count))
    assert executor.submit(lambda pairs: [value for _, value in pairs], sweep).result() == list(range(count))
    spool.end()
    assert values_of(executor.job(1)) == list(range(count))


@pytest.mark.parametrize("count", [1, 2, 3])
def test_few_calls_and_every_kind_of_input(auto, count):
    inputs = [(1, "a"), {"b": 2.0}, [None]][:count]
    assert list(auto.map(lambda *given: given, inputs, map(Counter, "xyz"))) == list(
        zip(inputs, map(Counter, "xyz"), strict=False)
    )
    pairs = auto.sweep(lambda a, b: a * b, a=range(count), b=[1, 10]).result()
    assert pairs == [({"a": a, "b": b}, a * b) for a in range(count) for b in (1, 10)]


def test_slow_calls_after_fast_ones_fill_every_slot_at_once(idle, gate, tally):
    executor = spooler.Spool(idle.configure(cpus=5).start().root, snapshot=False)
    sweep = executor.options(chunksize="auto").sweep(tally.counting(held_from(200, gate)), number=range(210))
    until(lambda: len(tally.counts()) == 205)
    status = idle.status(1)
    assert status["growing"] and (status["tasks"]["running"], status["tasks"]["queued"]) == (5, 1)
    assert "+ done" in (shown := idle.ctl("status", 1).stdout) and "205/210 begun" in shown
    assert json.loads(idle.ctl("status", 1, "--json").stdout)[0]["forecast"]["end"] is None
    rows = rows_of(idle, 1, code=1)
    assert [row["inputs"]["number"] for row in rows] == list(range(210))
    assert [row["state"] for row in rows[200:]] == ["running"] * 5 + ["queued"] * 5
    with pytest.raises(spooler.SpoolError, match="its tasks are not known yet"):
        assert sweep.tasks
    gate.open()
    assert values_of(sweep) == list(range(210)) and tally.counts() == Counter(range(210))


def taking(seconds):
    """A function whose calls move their process's clock on by ``seconds(calls that it has made before)``."""
    made = []

    def call(number):
        real, skipped = time.monotonic, seconds(len(made))
        time.monotonic = lambda: real() + skipped
        made.append(number)
        return number

    return call


def sizes_of(sweep):
    assert sweep.exception() is None
    return [len(task.inputs) for task in sweep.tasks if task.inputs]


@pytest.mark.parametrize(
    ("seconds", "sizes"),
    [
        (lambda made: 100, [2, 2, 2]),
        (lambda made: 700, [1] * 6),
        (lambda made: 1 if made else 100, [6]),
    ],
    ids=["slow", "very slow", "the first loads a model"],
)
def test_chunks_go_by_the_time_of_the_calls(auto, seconds, sizes):
    assert sizes_of(auto.options(array="%1").sweep(taking(seconds), number=range(6))) == sizes


@pytest.mark.parametrize("limit", [None, "10m"])
def test_slow_import_does_not_leave_each_task_one_call(auto, limit):
    class SlowToLoad:
        def __reduce__(self):
            return taking(lambda made: 100), (0,)

    assert sizes_of(
        auto.options(array="%1", time=limit).sweep(lambda number, _: 0, number=range(6), _=SlowToLoad())
    ) == [6]


@pytest.mark.parametrize("set_by", ["option", "spool", "update"])
def test_no_call_begins_after_a_tenth_of_the_time_limit(idle, set_by):
    idle.configure(rest='[users]\ndefault_time = "10m"' if set_by == "spool" else "").start()
    auto = spooler.Spool(idle.root, snapshot=False).options(chunksize="auto", array="%1", hold=True)
    sweep = auto.options(time="10m" if set_by == "option" else None).sweep(taking(lambda made: 61), number=range(3))
    if set_by == "update":
        idle.ask("update", jobs=[str(sweep.id)], options={"time": "10m"})
    idle.ctl("release", sweep.id)
    assert sizes_of(sweep) == [1, 1, 1]


def test_large_results_end_a_chunk(auto):
    sweep = auto.options(array="%1").sweep(lambda number: bytes(17 << 20), number=range(4))
    sweep.exception()
    assert max(len(task.inputs) for task in sweep.tasks) <= 2


def test_last_task_is_skipped_so_that_the_sweep_needs_no_further_slot(spool, auto, gate, tally):
    sweep = auto.options(cpus=2).sweep(tally.counting(held_from(4, gate)), number=range(5))
    until(lambda: len(tally.counts()) == 5)
    spool.ask("pause", reason="")
    gate.open()
    assert values_of(sweep) == list(range(5))
    last = spool.tasks(1)[-1]
    assert (last["state"], last["reason_code"], last["started"]) == ("completed", "no_calls_left", None)
    assert sweep.tasks[-1].result() == sweep.tasks[-1].inputs == []


def test_failed_and_crashed_calls_spare_the_others_and_a_retry_repeats_only_their_tasks(spool, auto, tally):
    def call(number):
        if number in (20, 40) and os.environ["SPOOL_ATTEMPT"] == "1":
            return os._exit(1) if number == 20 else 1 / 0
        return number

    sweep = auto.options(array="%1").sweep(tally.counting(call), number=range(60))
    values = values_of(sweep)
    crashed = [number for number, value in enumerate(values) if value is spooler.JobFailed]
    assert crashed[-1] == 20 and values[21:] == [*range(21, 40), ZeroDivisionError, *range(41, 60)]
    assert tally.counts() == Counter(range(60))
    again = [inputs["number"] for task in sweep.tasks if task.exception() for inputs in task.inputs]
    assert [row["state"] for row in rows_of(spool, 1, code=1)].count("failed") == len(crashed) + 1
    spool.ctl("retry", 1)
    assert values_of(auto.job(1)) == list(range(60))
    assert tally.counts() == Counter([*range(60), *again])
    assert list(auto.options(retries=1).map(lambda number: call(number * 20), range(2))) == [0, 20]


def test_map_yields_the_values_before_a_call_that_raises(auto):
    values = auto.map(lambda number: 60 // (5 - number), range(9))
    assert [next(values) for _ in range(5)] == [12, 15, 20, 30, 60]
    with pytest.raises(ZeroDivisionError):
        next(values)


@pytest.mark.parametrize("between", [lambda spool: None, lambda spool: spool.crash() or spool.start(), rebuild])
def test_killed_sweep_goes_on_at_a_retry(spool, auto, gate, tally, between):
    values = auto.map(tally.counting(held_from(0, gate)), range(50))
    until(lambda: len(tally.counts()) == 2)
    spool.kill(1, grace=0)
    with pytest.raises(CancelledError):
        next(values)
    assert spool.final(1)["tasks"] == {"cancelled": 3}
    until(lambda: spool.on_disk(spool.status(1))["state"] == "cancelled")
    between(spool)
    assert values_of(auto.job(1)) == [CancelledError] * 50
    assert [row["state"] for row in rows_of(spool, 1, code=1)] == ["cancelled"] * 50
    gate.open()
    spool.ctl("retry", 1)
    assert values_of(auto.job(1)) == list(range(50))
    assert tally.counts() == Counter([0, 1, *range(50)])


def test_killing_the_task_that_waits_loses_no_call(spool, auto, gate):
    values = auto.map(gate.function, range(9))
    spool.when(1, tasks={"running": 2, "queued": 1})
    spool.kill("1.2")
    gate.open()
    assert list(values) == list(range(9))


@pytest.mark.parametrize("status_is_lost", [False, True])
def test_sweep_outlives_its_submitter_and_the_ledger(spool, executor, gate, tally, status_is_lost):
    script = f"""
import os, signal, spooler, time
def call(number):
    with open({str(tally.path)!r}, "a") as file:
        file.write(f"{{number}}\\n")
    while number >= 100 and not os.path.exists({str(gate.path)!r}):
        time.sleep(0.02)
    return number
spooler.Spool().map(call, range(300), chunksize="auto")
os.kill(os.getpid(), signal.SIGKILL)
"""
    spool.python("-c", script, code=-signal.SIGKILL)
    until(lambda: len(tally.counts()) == 102 and spool.on_disk(spool.status(1))["tasks"] == spool.status(1)["tasks"])
    if status_is_lost:
        (spool.folder(1) / "status.json").unlink()
    rebuild(spool)
    gate.open()
    if status_is_lost:  # nothing tells whether the last task has run, as for any sweep
        assert spool.final(1)["tasks"]["lost"] == 1
        spool.ctl("retry", 1)
    assert values_of(executor.job("call")) == list(range(300)) and tally.counts() == Counter(range(300))
    before = spool.final(1)
    until(lambda: spool.on_disk(before)["state"] == "completed")
    rebuild(spool)
    assert {key: spool.status(1).get(key) for key in ("tasks", "growing")} == {
        "tasks": before["tasks"],
        "growing": None,
    }
    assert values_of(executor.job("call")) == list(range(300))


def test_sweep_that_cannot_start_gives_up_early_and_goes_on_at_a_retry(spool, auto, tmp_path):
    (cwd := tmp_path / "cwd").mkdir()
    values = auto.options(cwd=cwd, hold=True).map(lambda number: number, range(10_000))
    cwd.rmdir()
    spool.ctl("release", 1)
    with pytest.raises(spooler.JobFailed, match="cwd"):
        next(values)
    assert spool.final(1)["tasks"]["failed"] < 30
    assert set(values_of(auto.job(1))) == {spooler.JobFailed}
    cwd.mkdir()
    spool.ctl("retry", 1)
    assert values_of(auto.job(1)) == list(range(10_000))


def test_sweep_whose_tasks_die_as_they_load_gives_up_early_also_with_retries(idle):
    class Fatal:
        def __reduce__(self):
            return signal.raise_signal, (signal.SIGKILL,)

    executor = spooler.Spool(idle.configure(top="retry_backoff = 0").start().root, snapshot=False)
    sweep = executor.options(chunksize="auto", retries=1).sweep(lambda number, _: 0, number=range(5000), _=Fatal())
    status = idle.final(sweep.id)
    assert status["tasks"]["failed"] < 30 and "20 in a row failed before their first call" in status["reason"]
    assert values_of(sweep) == [spooler.JobFailed] * 5000


def test_calls_that_lack_a_module_do_not_stop_the_sweep(auto):
    slow = taking(lambda made: 700)

    def call(number):
        return __import__("not_installed") if slow(number) < 23 else number

    assert values_of(auto.sweep(call, number=range(30))) == [ModuleNotFoundError] * 23 + list(range(23, 30))


def test_unclaimed_call_does_not_get_the_exception_of_another(spool, auto):
    slow = taking(lambda made: 700)
    sweep = auto.options(hold=True, array="%1").sweep(lambda number: 1 // slow(1 - number), number=range(3))
    spool.kill(f"{sweep.id}.0")
    spool.ctl("release", 1)
    assert values_of(sweep) == [1, ZeroDivisionError, CancelledError]
    assert [row["state"] for row in rows_of(spool, 1, code=1)] == ["completed", "failed", "cancelled"]


def test_map_takes_the_values_of_a_task_that_had_no_call_until_it_was_retried(spool, auto):
    values = auto.options(hold=True, array="%1").map(taking(lambda made: 700), range(3))
    spool.kill(f"{auto.job('calls').id}.0")
    spool.ctl("release", 1)
    assert [next(values), next(values)] == [0, 1]
    spool.final(1)
    spool.ctl("retry", "1.0")
    assert list(values) == [2]


@pytest.mark.parametrize("left_as", [b"", bytes(4000)], ids=["cut short", "zeros"])
def test_calls_whose_claims_a_power_cut_took_are_not_made_again_unasked(spool, auto, gate, tally, left_as):
    count = 3000
    auto.options(array="%1").sweep(tally.counting(held_from(20, gate)), number=range(count))
    until(lambda: len(tally.counts()) == 21)
    spool.ask("hold", jobs=["1"])
    (running,) = (task["task"] for task in spool.tasks(1) if task["state"] == "running")
    first = auto.job(f"1.{running}").inputs[0]["number"]
    spool.kill(f"1.{running}", grace=0)
    auto.job(f"1.{running}")._await_end(None)
    with open(spool.folder(1) / claims.CLAIMS, "r+b") as file:
        file.write(b"an earlier boot")
        file.truncate(file.seek((first - 21) * 4, os.SEEK_END))
        file.write(left_as)
    gate.open()
    spool.ctl("release", 1)
    values = values_of(auto.job(1))
    assert set(values[first:21]) == {CancelledError} and values[-1] == count - 1
    assert max(tally.counts().values()) == 1
    spool.ctl("retry", 1)
    assert values_of(auto.job(1)) == list(range(count))


def test_sweep_that_is_restored_from_a_backup_gets_the_tasks_that_have_claimed_calls_since(spool, auto):
    def call(number):
        return bytes(33 << 20) if number < 2 and os.environ["SPOOL_JOB_ID"] == "1" else number

    assert auto.options(array="%1").sweep(call, number=range(4)).exception() is None
    behind = auto.options(array="%1", hold=True).sweep(call, number=range(4))
    shutil.copyfile(spool.folder(1) / claims.CLAIMS, spool.folder(2) / claims.CLAIMS)
    spool.ctl("release", 2)
    assert values_of(behind) == list(range(4))


def test_auto_can_be_a_default_and_mistakes_are_named(spool, executor, monkeypatch):
    for mistake, message in (
        (lambda: executor.map(abs, [1], chunksize="automatic"), 'neither "auto" nor a whole number'),
        (lambda: executor.options(chunksize="auto").submit(abs, 1), "chunksize is for map and sweep"),
        (lambda: executor.map(abs, range(10**7 + 1), chunksize="auto"), "takes at most 10000000 calls"),
        (lambda: executor.options(dask="127.0.0.1:1").map(abs, [1], chunksize="auto"), "with dask, give a number"),
    ):
        with pytest.raises(spooler.SpoolError, match=message):
            mistake()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(write(spool.home / "config", {"spooler": {}})))
    write(spool.home / "config/spooler/defaults.toml", 'chunksize = "auto"')
    assert list(executor.map(abs, range(2000))) == list(range(2000))
    assert sum(spool.final(executor.job("abs").id)["tasks"].values()) < 100
    assert executor.submit(abs, -1).result() == 1
