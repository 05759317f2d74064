"""``chunksize="auto"`` beside Dask and beside fixed sizes: python benchmarks/chunks.py prints a table.

Each ``map`` runs on two slots, and is timed from its submit to its last value. The cases take turns, so that a busy
machine slows them alike, and each figure is a median. Dask's rate needs ``distributed``.
"""

import os
import random
import statistics
import sys
import tempfile
import time

from measures import CALLS, TASKS, dask, nothing, rate, spool

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 3
SIZES = 5, 10, 20, 50, 100, 200, 500, 1000
FAST, SLOW = [0.001] * 1960, [0.1] * 40
MIXED = random.Random(0).sample(FAST + SLOW, len(FAST + SLOW))
ORDERS = {"at random": MIXED, "first": SLOW + FAST, "last": FAST + SLOW}


def work(seconds):
    """Uses so much processor time, since a call that slept would leave its core to Spooler's own work."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return seconds


def seconds_for(executor, times, chunksize):
    began = time.perf_counter()
    assert list(executor.map(work, times, chunksize=chunksize)) == times
    return time.perf_counter() - began


def trivial(executor):
    def both():
        ours = rate(CALLS, lambda xs: list(executor.map(nothing, xs, chunksize="auto")))
        with dask() as client:
            return ours, rate(TASKS, lambda xs: client.gather(client.map(nothing, xs, pure=False)))

    ours, theirs = map(statistics.median, zip(*(both() for _ in range(ROUNDS)), strict=True))
    return (
        "100,000 trivial calls, a second",
        f"{ours:,.0f}",
        "Dask, unbatched",
        f"{theirs:,.0f}",
        f"{ours / theirs:.0f}",
    )


def uneven(executor, order):
    rounds = [[seconds_for(executor, ORDERS[order], size) for size in ("auto", *SIZES)] for _ in range(ROUNDS)]
    ours, *fixed = map(statistics.median, zip(*rounds, strict=True))
    best, size = min(zip(fixed, SIZES, strict=True))
    name = f"{len(FAST):,} calls of 1 ms, and {len(SLOW)} of 100 ms {order}, s"
    return name, f"{ours:.2f}", f"the best size, {size}", f"{best:.2f}", f"{ours / best:.2f}"


def show(row):
    print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["SPOOL_DIR"] = f"{scratch}/spool"
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        with spool() as executor:
            show(("Work", '`"auto"`', "Beside", "Its figure", "Ratio"))
            show(["---"] * 5)
            show(trivial(executor))
            for order in ORDERS:
                show(uneven(executor, order))
