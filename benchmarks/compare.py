"""Spooler beside its peers, as the tables of docs/reference/performance.md: make bench, or make bench ONLY="speed"."""

import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil

ROUNDS = 3
SPEEDS = """spooler_jobs dask_jobs hyperqueue_jobs spooler_sweep dask_sweep spooler_map dask_map spooler_array
hyperqueue_array tsp_array spooler_trip dask_trip spooler_preload spooler_no_preload commands
floor_jobs floor_sweep floor_array floor_preload""".split()  # noqa: SIM905

# HyperQueue listens on every address, so it gets a network that has only loopback.
_LOOPBACK_UP = """import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
socket.sethostname("localhost")
os.execv(sys.argv[1], sys.argv[1:])"""
_ALONE = ["unshare", "--map-root-user", "--net", "--uts", sys.executable, "-c", _LOOPBACK_UP]


def measure(script, name):
    command = [*_ALONE * name.startswith("hyperqueue"), sys.executable, Path(__file__).with_name(script), name]
    subprocess.run(["sync"], check=True)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    print(name, line := done.stdout.splitlines()[-1], file=sys.stderr)
    return json.loads(line)


@cache
def speeds():
    """Each round takes every measure in turn, so that a slow minute hits all alike."""
    rounds = [
        {name: measure("floors.py" if "floor" in name else "measures.py", name) for name in SPEEDS}
        for _ in range(ROUNDS)
    ]

    def median(found):
        is_table = isinstance(found[0], dict)
        return {key: median([one[key] for one in found]) for key in found[0]} if is_table else statistics.median(found)

    return median(rounds)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.01 else "0"


def verdict(value, goal):
    is_met = value >= float(goal[2:]) if goal[0] == "≥" else value <= float(goal[2:])
    return goal + ("" if is_met else ", **missed**")


def speed():
    found = speeds()
    trip, commands = found["spooler_trip"], found["commands"]
    print("| Work | Spooler | Beside | | Ratio | Goal |\n|---|---|---|---|---|---|")
    for work, ours, other, theirs, goal in (
        ("2,000 function jobs, a second", found["spooler_jobs"], "Dask", found["dask_jobs"], "≥ 0.5"),
        ("", found["spooler_jobs"], "HyperQueue", found["hyperqueue_jobs"], "≥ 20"),
        ("", found["spooler_jobs"], "the floor", found["floor_jobs"], None),
        ("a sweep of 5,000 functions, a second", found["spooler_sweep"], "Dask", found["dask_sweep"], "≥ 0.8"),
        ("", found["spooler_sweep"], "the floor", found["floor_sweep"], None),
        ("`map` of 100,000 in chunks of 500, a second", found["spooler_map"], "Dask", found["dask_sweep"], "≥ 25"),
        ("", found["spooler_map"], "Dask, same chunks", found["dask_map"], None),
        ("5,000 `/bin/true`, a second", found["spooler_array"], "HyperQueue", found["hyperqueue_array"], "≥ 1.5"),
        ("", found["spooler_array"], "task-spooler", found["tsp_array"], "≥ 0.7"),
        ("", found["spooler_array"], "the floor", found["floor_array"], None),
        ("round trip after a pause, median, ms", trip["alone"], "Dask", found["dask_trip"]["alone"], "≤ 2"),
        ("round trips 10 ms apart, median, ms", trip["median"], "Dask", found["dask_trip"]["median"], "≤ 2"),
        ("round trips 10 ms apart, 99th percentile, ms", trip["p99"], "a limit", 50, "≤ 1"),
        ("numpy preloaded, a second", found["spooler_preload"], "not preloaded", found["spooler_no_preload"], "≥ 10"),
        ("", found["spooler_preload"], "the floor", found["floor_preload"], None),
        ("`spoolctl submit`, ms", commands["submit"], "`python -c pass`", commands["python"], "≤ 5"),
        ("`spoolctl status`, ms", commands["status"], "an empty typer command", commands["typer"], "≤ 1.3"),
    ):
        cells = work, number(ours), other, number(theirs), number(ours / theirs), goal and verdict(ours / theirs, goal)
        print("|", " | ".join(cell or "" for cell in cells), "|")


def cost():
    parts = "The job's process", "Launcher", "Daemon", "Client", "Idle", "Rest", "All", "Page faults"
    print(f"| For each, in ms | {' | '.join(parts)} |\n{'|---' * (len(parts) + 1)}|")
    for work, name in (
        ("a task that runs `/bin/true`", "array"),
        ("a task that calls a function", "sweep"),
        ("the same, with numpy preloaded", "preloaded"),
        ("a separate function job", "jobs"),
    ):
        *times, faults = measure("costs.py", name)
        print(f"| {work} | {' | '.join(f'{time:.1f}' for time in times)} | {number(faults)} |")


def size():
    names = ("long_queue", "million_tasks", "asleep", "idle", "gigabyte")
    queue, million, asleep, idle, large = (measure("sizes.py", name) for name in names)
    print("| Case | What | Measured | Goal |\n|---|---|---|---|")
    for case, what, value, goal in (
        ("100,000 queued, 1,000,000 ended", "submit, against an empty spool's", queue["submit"], "≤ 1.5"),
        ("", "dispatch, likewise", queue["dispatch"], "≤ 1.5"),
        ("", "`spoolctl status`, likewise", queue["status"], "≤ 1.5"),
        ("", "from `spoolctl start` to a new job's result, s", queue["restart"], "≤ 3"),
        ("", "the daemon, MB", queue["memory"], "≤ 150"),
        ("a sweep of 1,000,000 numbers", "until accepted, s", million["seconds"], "≤ 5"),
        ("", "task folders", million["folders"], "≤ 0"),
        ("256 jobs asleep", "daemon and launchers, % of a core", asleep["cpu"], "≤ 5"),
        ("", "their memory (PSS), MB", asleep["memory"], None),
        ("idle", "the daemon, % of a core", idle["cpu"], "≤ 0.2"),
        ("", "the daemon, MB", idle["memory"], "≤ 50"),
        ("", "launchers after two minutes", idle["launchers"], "≤ 0"),
        ("a 1 GB array there and back", "extra copies in the submitter", max(large["submit"], large["result"]), "≤ 1"),
        ("", "extra copies in the job", large["job"], "≤ 1"),
        ("", "what the daemon read or grew by, MB", large["daemon"], "≤ 1"),
    ):
        print(f"| {case} | {what} | {number(value)} | {verdict(value, goal) if goal else ''} |")


if __name__ == "__main__":
    if not shutil.which("tsp"):
        sys.exit("task-spooler's tsp is not on PATH; make bench fetches it where there is apt")
    tsp = subprocess.run(["tsp", "-V"], capture_output=True, text=True).stdout.split(" - ")[0]
    peers = ", ".join(f"{name} {version(name)}" for name in ("distributed", "hyperqueue", "numpy"))
    print(f"Python {platform.python_version()}, Linux {platform.release()}, {peers}, {tsp}\n")
    with tempfile.TemporaryDirectory(prefix="spooler-bench-") as os.environ["TMPDIR"]:
        for table in sys.argv[1:] or ("speed", "cost", "size"):
            before = psutil.cpu_times()
            {"speed": speed, "cost": cost, "size": size}[table]()
            kinds = "steal", "user", "nice", "system", "irq", "softirq"
            stolen, *busy = (getattr(psutil.cpu_times(), kind) - getattr(before, kind) for kind in kinds)
            print(f"\nThe machine's host took {stolen / (stolen + sum(busy)):.0%} of the busy time.\n", flush=True)
