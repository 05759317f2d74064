"""Spooler beside its peers, as the tables of docs/reference/performance.md: make bench, or make bench ONLY="speed"."""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import installations
import psutil
import real_slurm
from measures import CALLS, CHUNK, JOBS, LATE_WORK, SCALE, TASKS

ROUNDS = int(os.environ.get("BENCH_ROUNDS") or (3 if SCALE >= 1 else 1))
SPEEDS = """spooler_jobs dask_jobs hyperqueue_jobs spooler_sweep dask_sweep spooler_map spooler_auto_map dask_map
spooler_array hyperqueue_array tsp_array slurm_array spooler_trip dask_trip spooler_preload spooler_no_preload commands
floor_jobs floor_sweep floor_array floor_preload""".split()  # noqa: SIM905
_SCRIPTS = {"floor": "floors.py", "slurm": "real_slurm.py"}

# HyperQueue listens on every address, so it gets a network that has only loopback.
_LOOPBACK_UP = """import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
socket.sethostname("localhost")
os.execv(sys.argv[1], sys.argv[1:])"""
_ALONE = ["unshare", "--map-root-user", "--net", "--uts", sys.executable, "-c", _LOOPBACK_UP]


class Bench(NamedTuple):
    """What can be measured on this machine, and under which Pythons."""

    python: Path
    kinds: tuple[str, ...]
    """The kinds of spool: personal, and shared if there can be one."""
    has_slurm: bool
    commit: str
    python_of_commit: Path | None


def measure(python, script, name, kind="personal"):
    """Takes one measure in a process of its own. On a shared spool, the script can only be measures.py."""
    command = [*_ALONE * name.startswith("hyperqueue"), python, Path(__file__).with_name(script), name]
    if kind == "shared":
        command = [sys.executable, Path(__file__).with_name("shared.py"), name, python]
    subprocess.run(["sync"], check=True)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} ({kind}) failed:\n{done.stderr}")
    print(name, *[kind] * (kind == "shared"), line := done.stdout.splitlines()[-1], file=sys.stderr)
    return json.loads(line)


def speeds(bench):
    """Returns the figures for each kind of spool. The other tools' are among the personal ones.

    Each round takes every measure in turn, so that a slow minute hits all alike.
    """

    def one_round():
        found = {kind: {} for kind in bench.kinds}
        for name in SPEEDS:
            tool = name.partition("_")[0]
            if tool != "slurm" or bench.has_slurm:
                for kind in bench.kinds if tool in ("spooler", "commands") else ["personal"]:
                    found[kind][name] = measure(bench.python, _SCRIPTS.get(tool, "measures.py"), name, kind)
        return found

    def median(found):
        is_table = isinstance(found[0], dict)
        return {key: median([one[key] for one in found]) for key in found[0]} if is_table else statistics.median(found)

    return median([one_round() for _ in range(ROUNDS)])


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.01 else "0"


def show(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def show_headings(*headings):
    show(*headings)
    print("|---" * len(headings) + "|")


def speed(bench):
    found = speeds(bench)

    def figure(name, kind="personal"):
        """``name`` is a measure's, followed by a key if the measure has several figures."""
        name, _, key = name.partition(" ")
        value = found[kind].get(name) or found["personal"][name]
        return value[key] if key else value

    show_headings("Work", *map(str.title, bench.kinds), "Beside", "Its figure", *(f"Ratio, {k}" for k in bench.kinds))
    for work, ours, other, theirs in (
        (f"{JOBS:,} function jobs, a second", "spooler_jobs", "Dask", "dask_jobs"),
        ("", "spooler_jobs", "HyperQueue", "hyperqueue_jobs"),
        ("", "spooler_jobs", "the floor", "floor_jobs"),
        (f"a sweep of {TASKS:,} functions, a second", "spooler_sweep", "Dask", "dask_sweep"),
        ("", "spooler_sweep", "the floor", "floor_sweep"),
        (f"`map` of {CALLS:,} in chunks of {CHUNK}, a second", "spooler_map", "Dask", "dask_sweep"),
        ("", "spooler_map", "Dask, same chunks", "dask_map"),
        ('the same with `chunksize="auto"`', "spooler_auto_map", "Dask", "dask_sweep"),
        (f"{TASKS:,} `/bin/true`, a second", "spooler_array", "HyperQueue", "hyperqueue_array"),
        ("", "spooler_array", "task-spooler", "tsp_array"),
        *[("", "spooler_array", "Slurm", "slurm_array")] * bench.has_slurm,
        ("", "spooler_array", "the floor", "floor_array"),
        ("round trip after a pause, median, ms", "spooler_trip alone", "Dask", "dask_trip alone"),
        ("round trips 10 ms apart, median, ms", "spooler_trip median", "Dask", "dask_trip median"),
        ("round trips 10 ms apart, 99th percentile, ms", "spooler_trip p99", "Dask", "dask_trip p99"),
        ("numpy preloaded, a second", "spooler_preload", "not preloaded", "spooler_no_preload"),
        ("", "spooler_preload", "the floor", "floor_preload"),
        ("`spoolctl submit`, ms", "commands submit", "`python -c pass`", "commands python"),
        ("`spoolctl status`, ms", "commands status", "`python -c pass`", "commands python"),
    ):
        own = [number(figure(ours, kind)) for kind in bench.kinds]
        beside = " and ".join(dict.fromkeys(number(figure(theirs, kind)) for kind in bench.kinds))
        show(work, *own, other, beside, *(number(figure(ours, kind) / figure(theirs, kind)) for kind in bench.kinds))


def daemon(bench):
    pythons = [bench.python, *filter(None, [bench.python_of_commit])]
    earlier = [f"At {bench.commit}", "Ratio"] * bool(bench.python_of_commit)
    late = f"With the next {LATE_WORK:g} s"
    show_headings("The daemon's CPU for each, in ms", "Spool", "Until the last result", *earlier, late, *earlier)
    for work, name in (
        ("a task that runs `/bin/true`", "daemon_array"),
        ("a task that calls a function", "daemon_sweep"),
    ):
        for kind in bench.kinds:
            cells = []
            for now, *before in zip(*(measure(python, "measures.py", name, kind) for python in pythons), strict=True):
                cells += [now, *(value for then in before for value in (then, now / then))]
            show(work if kind == "personal" else "", kind, *map(number, cells))


def cost(bench):
    parts = "The job's process", "Launcher", "Daemon", "Client", "Idle", "Rest", "All", "Page faults"
    print(f"| For each, in ms | {' | '.join(parts)} |\n{'|---' * (len(parts) + 1)}|")
    for work, name in (
        ("a task that runs `/bin/true`", "array"),
        ("a task that calls a function", "sweep"),
        ("the same, with numpy preloaded", "preloaded"),
        ("a separate function job", "jobs"),
    ):
        *times, faults = measure(bench.python, "costs.py", name)
        print(f"| {work} | {' | '.join(f'{time:.1f}' for time in times)} | {number(faults)} |")


def size(bench):
    names = ("long_queue", "million_tasks", "asleep", "idle", "gigabyte")
    queue, million, asleep, idle, large = (measure(bench.python, "sizes.py", name) for name in names)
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


def delay(bench):
    if "shared" not in bench.kinds:
        print("The delays between users are left out, since they need a shared spool.")
        return
    print("| One user does | It takes, s | The other's slowest request, s |\n|---|---|---|")
    for work, took, worst in measure(sys.executable, "delays.py", "delays"):
        print(f"| {work} | {number(took)} | {worst:.3f} |")


TABLES = {"speed": speed, "daemon": daemon, "cost": cost, "size": size, "delay": delay}


def describe_peers():
    """Prints the other tools' versions, and returns whether Slurm can be measured."""
    if not shutil.which("tsp"):
        sys.exit("task-spooler's tsp is not on PATH; make bench fetches it where there is apt")
    peers = [f"{name} {version(name)}" for name in ("distributed", "hyperqueue")]
    print(*peers, subprocess.run(["tsp", "-V"], capture_output=True, text=True).stdout.split(" - ")[0], sep=", ")
    try:
        real_slurm.own_node()
        print(real_slurm.slurm("sbatch", "--version"))
    except real_slurm.NoSlurm as error:
        print(f"Slurm is left out, since {error}.")
        return False
    return True


def run(tables, commit):
    has_slurm = "speed" in tables and describe_peers()
    with installations.current() as (python, lack):
        earlier = installations.of_commit(commit, python) if commit and "daemon" in tables else None
        bench = Bench(python, ("personal",) if lack else ("personal", "shared"), has_slurm, commit, earlier)
        python_version = subprocess.check_output([python, "--version"], text=True).strip()
        print(f"{python_version}, Linux {platform.release()}, numpy {version('numpy')}")
        print(f"The shared spool is left out, since it {lack}.\n" if lack else "", flush=True)
        for table in tables:
            before = psutil.cpu_times()
            TABLES[table](bench)
            kinds = "steal", "user", "nice", "system", "irq", "softirq"
            stolen, *busy = (getattr(psutil.cpu_times(), kind) - getattr(before, kind) for kind in kinds)
            print(f"\nThe machine's host took {stolen / (stolen + sum(busy)):.0%} of the busy time.\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of {', '.join(TABLES)} (default: all)")
    parser.add_argument("--beside", metavar="COMMIT", default="", help="measure that commit's daemon too")
    given = parser.parse_args()
    if unknown := [table for table in given.tables if table not in TABLES]:
        parser.error(f"there is no table {unknown[0]}; choose from {', '.join(TABLES)}")
    os.environ["XDG_CONFIG_HOME"] = "/nonexistent"  # so that the jobs get nothing from the user's defaults.toml
    with tempfile.TemporaryDirectory(prefix="spooler-bench-") as scratch:
        tempfile.tempdir = os.environ["TMPDIR"] = scratch
        os.chmod(scratch, 0o711)  # a shared spool's users have their homes in it
        run(given.tables or list(TABLES), given.beside)
