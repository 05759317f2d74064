"""Where the two cores' time goes: python benchmarks/costs.py NAME prints a row of milliseconds for each task.

The row is the job's process, its launcher, the daemon, the client, idle, the rest and all; then the page faults of the
first two. The runner of a lease counts with the job's process. The rest is the kernel's own threads, other programs,
and what a virtual machine's host takes.
"""

import os
import time
from functools import partial
from pathlib import Path

import cloudpickle
import measures
import psutil
from measures import JOBS, main, run_array, run_jobs, run_preloaded, run_sweep, spool

from spooler.client.connection import send
from spooler.model import api
from spooler.model.layout import find_spool


def _faults(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[7]) + int(fields[8])


def _so_far(daemon):
    launchers = [child for child in daemon.children() if child.name() == "spool-launcher"]
    times, cores = [launcher.cpu_times() for launcher in launchers], sorted(os.sched_getaffinity(0))
    return (
        sum(each.children_user + each.children_system for each in times),
        sum(each.user + each.system for each in times),
        sum(daemon.cpu_times()[:2]),
        sum(os.times()[:4]),
        sum(core.idle + core.iowait for core in map(psutil.cpu_times(percpu=True).__getitem__, cores)),
        time.monotonic() * len(cores),
        sum(map(_faults, launchers)),
    )


def _cost(run):
    with spool() as executor:
        daemon = psutil.Process(send(find_spool(None), api.Ping()).pid)
        run(executor, range(10))
        before = _so_far(daemon)
        run(executor, range(JOBS))
        *parts, whole, faults = ((new - old) / JOBS for old, new in zip(before, _so_far(daemon), strict=True))
    return [*(seconds * 1000 for seconds in (*parts, whole - sum(parts), whole)), faults]


if __name__ == "__main__":
    cloudpickle.register_pickle_by_value(measures)  # as when it is the script, so that no job imports it
    runs = {"array": run_array, "sweep": run_sweep, "preloaded": run_preloaded, "jobs": run_jobs}
    main({name: partial(_cost, run) for name, run in runs.items()})
