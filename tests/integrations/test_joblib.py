"""joblib's Parallel gives on the spool what it gives in a loop, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from harness import LIVE, until, write

pytest.importorskip("joblib")

START = """
import glob, multiprocessing, os, signal, sys, time
import joblib, numpy, pytest, spooler, spooler.integrations.joblib
from joblib import Parallel, delayed, parallel_config

def job(*_):
    return os.environ.get("SPOOL_JOB_ID")
"""


@pytest.fixture
def script(idle):
    (temporary := idle.scratch / "temporary").mkdir()
    idle.env["JOBLIB_TEMP_FOLDER"] = str(temporary)
    yield lambda code: write(idle.scratch / "main.py", START + textwrap.dedent(code))
    assert not list(temporary.iterdir())


def is_clean(spool):
    return not [job for job in spool.jobs() if job["state"] in LIVE] and not list(spool.outbox.glob("*@*"))


def test_importing_spooler_does_not_import_joblib(idle):
    idle.python("-c", "import spooler, sys; spooler.Spool; assert 'joblib' not in sys.modules")


def test_calls_run_in_few_jobs_in_order_and_their_output_is_shown(idle, script):
    (config := idle.home / ".config/spooler").mkdir(parents=True)
    write(config / "defaults.toml", f'hold = true\non_end = "touch {idle.scratch}/told"')
    code = """
        class Point(tuple): pass
        def work(number):
            if number == 7:
                print("seven"), print("warned", file=sys.stderr)
            return Point([number]), job()
        with parallel_config(backend="spooler"):
            points, jobs = zip(*Parallel()(delayed(work)(number) for number in range(3000)))
            assert Parallel()([]) == []
        assert points == tuple((number,) for number in range(3000)) and type(points[0]) is Point
        assert None not in jobs and 1 < len(set(jobs)) < 100, len(set(jobs))
    """
    done = idle.python(script(code))
    assert done.stdout == "seven\n" and done.stderr.endswith("warned\n")
    assert is_clean(idle) and not (idle.scratch / "told").exists()


def test_options_reach_the_jobs_and_nested_calls_stay_within_them(spool, script):
    code = """
        def look():
            status = spooler.Spool().job(job()).status()
            inner = Parallel(n_jobs=-1)(delayed(os.getpid)() for _ in range(3))
            workers = joblib.effective_n_jobs(-1)
            threads = os.environ["OMP_NUM_THREADS"]
            return status["name"], status["request"]["mem"], threads, workers, inner == [os.getpid()] * 3
        with parallel_config(backend="spooler", mem="500M"):
            assert Parallel()([delayed(look)()]) == [("look", 500 << 20, "1", 1, True)]
        with parallel_config(backend="spooler", cpus=2, name="all", inner_max_num_threads=3):
            name, _, threads, *_ = Parallel(n_jobs=-1)([delayed(look)()])[0]
            assert (name, threads) == ("all", "3")
            with pytest.warns(UserWarning, match="in this process, without cpus, name"):
                assert Parallel(n_jobs=1)([delayed(job)()]) == [None]
        for wrong, message in [({"memory": "1G"}, "mem"), ({"on_end": "true"}, "whole script")]:
            with pytest.raises(spooler.SpoolError, match=message):
                parallel_config(backend="spooler", **wrong)
        with pytest.raises(spooler.SpoolError, match="CPU"), parallel_config(backend="spooler", cpus=99):
            Parallel()([delayed(job)()])
    """
    spool.python(script(code))


def test_n_jobs_limits_how_many_run_at_once(idle, script):
    code = """
        def pool():
            return spooler.Spool().job(job()).status().get("pool", {}).get("at_once")
        assert [Parallel(n, "spooler")([delayed(pool)()])[0] for n in (3, -1, -3)] == [3, None, 2]
    """
    idle.configure(cpus=4).start().python(script(code))


def test_large_values_are_written_once_and_are_as_in_a_loop(spool, script):
    code = """
        X, texts = numpy.arange(500_000.0), [f"{n:0200}" for n in range(10_000)]
        out = numpy.memmap("out", float, "w+", shape=12)
        def work(number, data, texts, out):
            folder = os.environ["JOBLIB_TEMP_FOLDER"]
            files = {(f.name, f.stat().st_mtime_ns) for top in os.scandir(folder) for f in os.scandir(top)}
            out[number] = data["X"][number] + int(texts[number]) + X[1]
            data["X"][number] = -1
            size = sum(os.path.getsize(f"{os.environ['SPOOL_JOB_DIR']}/{name}") for name in ("function", "argument"))
            return type(data["X"]), size < 100_000, frozenset(files)
        tasks = (delayed(work)(number, {"X": X}, texts, out=out) for number in range(12))
        ((kind, is_small, files),) = set(Parallel(-1, "spooler", batch_size=1)(tasks))
        assert (kind, is_small, len(files)) == (numpy.ndarray, True, 3)
        assert out.tolist() == [2 * number + 1 for number in range(12)] and X[3] == 3

        def count_files(array):
            return sum(len(os.listdir(top)) for top in os.scandir(os.environ["JOBLIB_TEMP_FOLDER"]))
        assert max(Parallel(2, "spooler", batch_size=1)(delayed(count_files)(X + n) for n in range(16))) < 9
    """
    spool.python(script(code))


def test_errors_keep_their_types_and_end_the_other_jobs(spool, script):
    code = """
        import pickle, threading
        class Mine(Exception): pass
        def work(number):
            if number == 0:
                raise Mine("no")
            time.sleep(600)
        with Parallel(-1, "spooler") as parallel:
            with pytest.raises(Mine) as caught:
                parallel(delayed(work)(number) for number in range(50))
            assert "in work" in str(caught.value.__cause__)
            with pytest.raises(pickle.PicklingError, match="lock"):
                parallel(delayed(job)(threading.Lock() if number == 9 else 0) for number in range(20))
            with pytest.raises(ZeroDivisionError):
                parallel(delayed(job)(1 / (9 - number)) for number in range(20))
            with pytest.raises(SystemExit):
                parallel([delayed(sys.exit)(0)])
            assert parallel(delayed(abs)(-number) for number in range(3)) == [0, 1, 2]
        with pytest.raises(multiprocessing.TimeoutError):
            Parallel(-1, "spooler", timeout=0.1)([delayed(work)(1)])
        assert not glob.glob(os.environ["SPOOL_DIR"] + "/outbox/*")
        with pytest.raises(spooler.JobFailed):
            Parallel(-1, "spooler")([delayed(os._exit)(3)])
        with pytest.raises(spooler.JobTimeout), parallel_config(backend="spooler", time="0.2s"):
            Parallel()([delayed(work)(1)])
    """
    assert "Traceback" not in spool.python(script(code)).stderr
    assert len(list(spool.outbox.glob("*@*"))) == 2


def test_generators_yield_early_run_side_by_side_and_may_be_dropped(spool, script):
    code = """
        def work(number):
            time.sleep(600 if number == 1 else 0)
            return number
        with parallel_config(backend="spooler"):
            ordered = Parallel(return_as="generator")(delayed(work)(number) for number in (0, 1))
            assert next(ordered) == 0
            assert Parallel()(delayed(abs)(-number) for number in range(5)) == [0, 1, 2, 3, 4]
            del ordered
            left_open = Parallel(return_as="generator_unordered")(delayed(work)(number) for number in (1, 2))
            assert next(left_open) == 2
    """
    spool.python(script(code))
    assert is_clean(spool)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_job_outlives_its_caller(spool, script, how):
    code = """
        signal.signal(2, signal.default_int_handler)
        Parallel(-1, "spooler")(delayed(time.sleep)(600) for _ in range(50))
    """
    caller = subprocess.Popen([sys.executable, script(code)], env=spool.env, stderr=subprocess.DEVNULL)
    until(lambda: sorted(job["state"] for job in spool.jobs()) == ["queued"] * 2 + ["running"] * 2)
    os.kill(caller.pid, how)
    assert caller.wait() == -how
    assert how == signal.SIGKILL or is_clean(spool)
    until(lambda: not [job for job in spool.jobs() if job["state"] in LIVE])


IN_A_JOB = """
    while not os.path.exists("gate"):
        time.sleep(0.02)
    with parallel_config(backend="spooler", cpus=int(sys.argv[1])):
        found = Parallel()(delayed(lambda number: (number, job()))(number) for number in range(20))
    assert [number for number, _ in found] == list(range(20))
    print("here" if job() in {where for _, where in found} else "elsewhere")
"""


def test_jobs_that_fill_the_machine_run_their_own_batches(spool, script, gate):
    job = spool.submit("--array", "0-1", "--", sys.executable, script(IN_A_JOB), 1)
    until(lambda: [task["state"] for task in spool.tasks(job)] == ["running"] * 2)
    gate.open()
    assert spool.final(job)["state"] == "completed"
    assert "here\n" in [spool.stdout(task) for task in spool.tasks(job)]
    assert len(list(spool.outbox.glob("*@*"))) == 1


@pytest.mark.parametrize(("held", "needed", "said"), [(2, 1, "here"), (0, 2, "elsewhere"), (1, 2, "--cpus 0")])
def test_a_job_that_leaves_no_room_for_a_batch_does_not_hang(spool, script, gate, held, needed, said):
    gate.open()
    job = spool.final(spool.submit("--cpus", held, "--", sys.executable, script(IN_A_JOB), needed))
    assert said in (spool.stdout(job) if job["state"] == "completed" else spool.stderr(job).splitlines()[-1])


@pytest.mark.parametrize(("held", "said"), [(0, "give parallel_config a mem"), (1, "here")])
def test_a_job_with_no_limit_that_gets_its_owners_whole_cap_does_not_hang(idle, script, gate, held, said):
    spool = idle.configure(rest='[users]\nmem = "2G"').start()
    gate.open()
    job = spool.final(spool.submit("--cpus", held, "--", sys.executable, script(IN_A_JOB), 1))
    assert said in (spool.stdout(job) if job["state"] == "completed" else spool.stderr(job).splitlines()[-1])
