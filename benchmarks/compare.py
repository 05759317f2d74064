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


def speed():
    found = speeds()
    trip, commands = found["spooler_trip"], found["commands"]
    print("| Work | Spooler | Beside | Its figure | Ratio |\n|---|---|---|---|---|")
    for work, ours, other, theirs in (
        ("2,000 function jobs, a second", found["spooler_jobs"], "Dask", found["dask_jobs"]),
        ("", found["spooler_jobs"], "HyperQueue", found["hyperqueue_jobs"]),
        ("", found["spooler_jobs"], "the floor", found["floor_jobs"]),
        ("a sweep of 5,000 functions, a second", found["spooler_sweep"], "Dask", found["dask_sweep"]),
        ("", found["spooler_sweep"], "the floor", found["floor_sweep"]),
        ("`map` of 100,000 in chunks of 500, a second", found["spooler_map"], "Dask", found["dask_sweep"]),
        ("", found["spooler_map"], "Dask, same chunks", found["dask_map"]),
        ("5,000 `/bin/true`, a second", found["spooler_array"], "HyperQueue", found["hyperqueue_array"]),
        ("", found["spooler_array"], "task-spooler", found["tsp_array"]),
        ("", found["spooler_array"], "the floor", found["floor_array"]),
        ("round trip after a pause, median, ms", trip["alone"], "Dask", found["dask_trip"]["alone"]),
        ("round trips 10 ms apart, median, ms", trip["median"], "Dask", found["dask_trip"]["median"]),
        ("round trips 10 ms apart, 99th percentile, ms", trip["p99"], "", None),
        ("numpy preloaded, a second", found["spooler_preload"], "not preloaded", found["spooler_no_preload"]),
        ("", found["spooler_preload"], "the floor", found["floor_preload"]),
        ("`spoolctl submit`, ms", commands["submit"], "`python -c pass`", commands["python"]),
        ("`spoolctl status`, ms", commands["status"], "an empty typer command", commands["typer"]),
    ):
        beside = (other, number(theirs), number(ours / theirs)) if other else ("", "", "")
        print("|", " | ".join((work, number(ours), *beside)), "|")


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
    print("| Case | What | Measured |\n|---|---|---|")
    for case, what, value in (
        ("100,000 queued, 1,000,000 ended", "submit, against an empty spool's", queue["submit"]),
        ("", "dispatch, likewise", queue["dispatch"]),
        ("", "`spoolctl status`, likewise", queue["status"]),
        ("", "from `spoolctl start` to a new job's result, s", queue["restart"]),
        ("", "the daemon, MB", queue["memory"]),
        ("a sweep of 1,000,000 numbers", "until accepted, s", million["seconds"]),
        ("", "task folders", million["folders"]),
        ("256 jobs asleep", "daemon and launchers, % of a core", asleep["cpu"]),
        ("", "their memory (PSS), MB", asleep["memory"]),
        ("idle", "the daemon, % of a core", idle["cpu"]),
        ("", "the daemon, MB", idle["memory"]),
        ("", "launchers after two minutes", idle["launchers"]),
        ("a 1 GB array there and back", "extra copies in the submitter", max(large["submit"], large["result"])),
        ("", "extra copies in the job", large["job"]),
        ("", "what the daemon read or grew by, MB", large["daemon"]),
    ):
        print(f"| {case} | {what} | {number(value)} |")


def delay():
    if os.geteuid():
        print("The delays between users are left out, since a shared spool needs root.")
        return
    print("| One user does | It takes, s | The other's slowest request, s |\n|---|---|---|")
    for work, took, worst in measure("delays.py", "delays"):
        print(f"| {work} | {number(took)} | {worst:.3f} |")


if __name__ == "__main__":
    if not shutil.which("tsp"):
        sys.exit("task-spooler's tsp is not on PATH; make bench fetches it where there is apt")
    tsp = subprocess.run(["tsp", "-V"], capture_output=True, text=True).stdout.split(" - ")[0]
    peers = ", ".join(f"{name} {version(name)}" for name in ("distributed", "hyperqueue", "numpy"))
    print(f"Python {platform.python_version()}, Linux {platform.release()}, {peers}, {tsp}\n")
    os.environ["XDG_CONFIG_HOME"] = "/nonexistent"  # so that the jobs get nothing from the user's defaults.toml
    with tempfile.TemporaryDirectory(prefix="spooler-bench-") as os.environ["TMPDIR"]:
        for table in sys.argv[1:] or ("speed", "cost", "size", "delay"):
            before = psutil.cpu_times()
            {"speed": speed, "cost": cost, "size": size, "delay": delay}[table]()
            kinds = "steal", "user", "nice", "system", "irq", "softirq"
            stolen, *busy = (getattr(psutil.cpu_times(), kind) - getattr(before, kind) for kind in kinds)
            print(f"\nThe machine's host took {stolen / (stolen + sum(busy)):.0%} of the busy time.\n", flush=True)
