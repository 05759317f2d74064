"""One measurement, in a process of its own: python benchmarks/measures.py NAME prints a JSON value.

Rates are jobs a second on two slots, from the first submit to the last result, after one job has warmed each system up.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

SPOOLCTL = str(Path(sys.executable).with_name("spoolctl"))
JOBS, TASKS, CALLS, CHUNK = 2000, 5000, 100_000, 500


def nothing(x):
    return x


def with_numpy(x):
    import numpy

    return int(numpy.int64(x))


def rate(count, work):
    began = time.perf_counter()
    results = work(range(count))
    seconds = time.perf_counter() - began
    assert results is None or results == list(range(count))
    return count / seconds


def milliseconds(count, once):
    times = []
    for _ in range(count):
        began = time.perf_counter()
        once()
        times.append((time.perf_counter() - began) * 1000)
    return times


def process(*command, count=20):
    return statistics.median(
        milliseconds(count, lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))
    )


@contextlib.contextmanager
def spool(settings=""):
    """With the default durability and limits."""
    import spooler

    root = Path(os.environ["SPOOL_DIR"])
    root.mkdir(exist_ok=True)
    (root / "spooler.toml").write_text(f"[capacity]\ncpus = 2\n{settings}")
    subprocess.run([SPOOLCTL, "start"], stdout=subprocess.DEVNULL, check=True)
    try:
        executor = spooler.Spool()
        list(executor.map(time.sleep, [0.1, 0.1]))
        yield executor
    finally:
        subprocess.run([SPOOLCTL, "stop"], stdout=subprocess.DEVNULL, check=True)


@contextlib.contextmanager
def dask():
    from distributed import Client, LocalCluster

    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**settings, silence_logs=50) as cluster, Client(cluster) as client:
        client.gather(client.map(time.sleep, [0.1, 0.1], pure=False))
        yield client


def run_jobs(executor, xs):
    return [job.result() for job in [executor.submit(nothing, x) for x in xs]]


def run_sweep(executor, xs):
    return [value for _, value in executor.sweep(nothing, x=xs).result()]


def run_array(_, xs):
    job = subprocess.check_output([SPOOLCTL, "submit", "--array", f"0-{len(xs) - 1}", "--", "/bin/true"])
    subprocess.run([SPOOLCTL, "wait", job.strip()], check=True)


def run_preloaded(executor, xs):
    return list(executor.options(preload="numpy").map(with_numpy, xs))


def spooler_jobs():
    with spool() as executor:
        return rate(JOBS, partial(run_jobs, executor))


def dask_jobs():
    with dask() as client:
        return rate(JOBS, lambda xs: client.gather([client.submit(nothing, x, pure=False) for x in xs]))


def spooler_sweep():
    with spool() as executor:
        return rate(TASKS, partial(run_sweep, executor))


def dask_sweep():
    with dask() as client:
        return rate(TASKS, lambda xs: client.gather(client.map(nothing, xs, pure=False)))


def spooler_map():
    with spool() as executor:
        return rate(CALLS, lambda xs: list(executor.map(nothing, xs, chunksize=CHUNK)))


def dask_map():
    def batched(xs):
        chunks = [list(xs[start : start + CHUNK]) for start in range(0, len(xs), CHUNK)]
        held = client.map(
            lambda chunk: list(map(nothing, json.loads(chunk))), list(map(json.dumps, chunks)), pure=False
        )
        return [value for chunk in client.gather(held) for value in chunk]

    with dask() as client:  # as text, or Dask would search each list for futures
        return rate(CALLS, batched)


def spooler_array():
    with spool() as executor:
        run_array(executor, range(2))
        return rate(TASKS, partial(run_array, executor))


def _hyperqueue(count, add):
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    def run(xs):
        job = Job()
        for x in xs:
            add(job, x)
        client.wait_for_jobs([client.submit(job)])

    with LocalCluster(worker_config=WorkerConfig(cores=2)) as cluster:
        client = cluster.client()
        run(range(2))
        return rate(count, run)


def hyperqueue_jobs():
    """Fewer, since each takes a tenth of a second."""
    return _hyperqueue(60, lambda job, x: job.function(nothing, args=(x,)))


def hyperqueue_array():
    return _hyperqueue(TASKS, lambda job, _: job.program(["/bin/true"]))


def tsp_array():
    """It has no arrays, so a shell loop submits. Each queued job is a waiting process."""
    env = os.environ | {"TS_SOCKET": "tsp.socket", "TS_SLOTS": "2", "TMPDIR": os.getcwd()}

    def run(xs):
        line = f"for _ in $(seq {len(xs)}); do tsp /bin/true; done >/dev/null; tsp -w"
        subprocess.run(["sh", "-ec", line], env=env, check=True)

    try:
        run(range(2))
        return rate(TASKS, run)
    finally:
        subprocess.run(["tsp", "-K"], env=env)


def _trips(submit):
    """In a loop, where Spooler's submit does not wait for the acceptance; and alone, after a pause, where it does."""

    def after(pause):
        time.sleep(pause)
        return milliseconds(1, lambda: submit().result())[0]

    loop, alone = [after(0.01) for _ in range(300)], [after(0.3) for _ in range(40)]
    return {
        "median": statistics.median(loop),
        "p99": statistics.quantiles(loop, n=100)[98],
        "alone": statistics.median(alone),
    }


def spooler_trip():
    with spool() as executor:
        return _trips(lambda: executor.submit(nothing, 1))


def dask_trip():
    with dask() as client:
        return _trips(lambda: client.submit(nothing, 1, pure=False))


def spooler_preload():
    with spool() as executor:
        return rate(1000, partial(run_preloaded, executor))


def spooler_no_preload():
    with spool() as executor:
        return rate(100, lambda xs: list(executor.map(with_numpy, xs)))


def commands():
    """Paused, so that the jobs do not compete with the next submit."""
    Path("empty.py").write_text("import typer\n\ntyper.run(lambda: None)\n")
    with spool():
        subprocess.run([SPOOLCTL, "pause"], stdout=subprocess.DEVNULL, check=True)
        return {
            "python": process(sys.executable, "-c", "pass"),
            "submit": process(SPOOLCTL, "submit", "--", "true"),
            "typer": process(sys.executable, "empty.py"),
            "status": process(SPOOLCTL, "status"),
        }


def main(measures):
    """The folder is left for compare.py to delete at the end: for minutes after a deletion, ext4 makes files slowly."""
    os.chdir(folder := tempfile.mkdtemp(prefix="bench-"))
    os.environ["SPOOL_DIR"] = f"{folder}/spool"
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(json.dumps(measures[sys.argv[1]]()))


if __name__ == "__main__":
    main(globals())
