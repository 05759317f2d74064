"""One measurement, in a process of its own: python benchmarks/measures.py NAME prints a JSON value.

Rates are jobs a second on two slots, from the first submit to the last result, after one job has warmed each system up.
"""

import contextlib
import json
import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

SPOOLCTL = str(Path(sys.executable).with_name("spoolctl"))
STARTED_SPOOL = "BENCH_STARTED_SPOOL"
"""The variable by which shared.py names the spool that it has started."""
SCALE = float(os.environ.get("BENCH_SCALE") or 1)
LATE_WORK = 35 * min(SCALE, 1)
"""Seconds after a sweep's end within which the daemon has synced its statuses."""


def scaled(count):
    return max(2, round(count * SCALE))


JOBS, TASKS, CALLS, CHUNK = scaled(2000), scaled(5000), scaled(100_000), 500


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
def _personal_daemon(settings):
    root = Path(os.environ["SPOOL_DIR"])
    root.mkdir(exist_ok=True)
    (root / "spooler.toml").write_text(f"[capacity]\ncpus = 2\n{settings}")
    subprocess.run([SPOOLCTL, "start"], stdout=subprocess.DEVNULL, check=True)
    try:
        yield
    finally:
        subprocess.run([SPOOLCTL, "stop"], stdout=subprocess.DEVNULL, check=True)


@contextlib.contextmanager
def spool(settings=""):
    """With the default durability and limits."""
    import spooler

    with contextlib.nullcontext() if STARTED_SPOOL in os.environ else _personal_daemon(settings):
        executor = spooler.Spool()
        list(executor.map(time.sleep, [0.1, 0.1]))
        yield executor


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


def spooler_auto_map():
    with spool() as executor:
        return rate(CALLS, lambda xs: list(executor.map(nothing, xs, chunksize="auto")))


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


def _daemon_cpu(run):
    """The daemon's milliseconds for each task: until the last result, and with the work that it puts off."""
    with spool() as executor:
        with socket.socket(socket.AF_UNIX) as connection:  # the kernel names the daemon of any release
            connection.connect(f"{os.environ['SPOOL_DIR']}/state/control.sock")
            pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        clock = ~pid << 3 | 2  # what clock_getcpuclockid gives, for the time of all its threads
        run(executor, range(10))
        before = time.clock_gettime(clock)
        run(executor, range(TASKS))
        at_end = time.clock_gettime(clock)
        time.sleep(LATE_WORK)
        return [(used - before) / TASKS * 1000 for used in (at_end, time.clock_gettime(clock))]


def daemon_array():
    return _daemon_cpu(run_array)


def daemon_sweep():
    return _daemon_cpu(run_sweep)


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
    return _hyperqueue(scaled(60), lambda job, x: job.function(nothing, args=(x,)))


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

    loop, alone = [after(0.01) for _ in range(scaled(300))], [after(0.3) for _ in range(scaled(40))]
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
        return rate(scaled(1000), partial(run_preloaded, executor))


def spooler_no_preload():
    with spool() as executor:
        return rate(scaled(100), lambda xs: list(executor.map(with_numpy, xs)))


def commands():
    """Paused, so that the jobs do not compete with the next submit. The commands take turns."""
    lines = {
        "python": [sys.executable, "-c", "pass"],
        "submit": [SPOOLCTL, "submit", "--", "true"],
        "status": [SPOOLCTL, "status"],
    }
    with spool():
        subprocess.run([SPOOLCTL, "pause"], stdout=subprocess.DEVNULL, check=True)
        rounds = [{name: process(*line, count=1) for name, line in lines.items()} for _ in range(scaled(20))]
    return {name: statistics.median(each[name] for each in rounds) for name in lines}


def keep_to_two_cores():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def main(measures):
    """The folder is left for compare.py to delete at the end: for minutes after a deletion, ext4 makes files slowly."""
    os.chdir(folder := tempfile.mkdtemp(prefix="bench-"))
    os.environ["SPOOL_DIR"] = os.environ.get(STARTED_SPOOL, f"{folder}/spool")
    keep_to_two_cores()
    print(json.dumps(measures[sys.argv[1]]()))


if __name__ == "__main__":
    main(globals())
