"""The spool at its largest and at rest: python benchmarks/sizes.py NAME prints a JSON object."""

import contextlib
import json
import os
import sqlite3
import statistics
import subprocess
import time
from pathlib import Path

import psutil
from measures import SPOOLCTL, main, milliseconds, nothing, process, rate, spool

from spooler.model.layout import find_spool
from spooler.model.status import Status

QUEUED, HISTORY = 100_000, 1_000_000
MB = 1e6


def ctl(*words):
    return subprocess.check_output([SPOOLCTL, *map(str, words)], text=True)


def daemon():
    return psutil.Process(int(find_spool(None).lock.read_text()))


def launchers():
    """With those that a template has forked. They are found only while it lives, which is a minute after its last."""
    templates = [child for child in daemon().children() if child.name() == "spool-template"]
    children = (child for parent in (daemon(), *templates) for child in parent.children())
    return [child for child in children if child.name() == "spool-launcher"]


def percent_of_a_core(processes, seconds):
    def used():
        files = (file for each in processes for file in Path(f"/proc/{each.pid}/task").glob("*/schedstat"))
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds * 100


def long_queue():
    """The rows are copies of two real jobs', put straight into the ledger. The queued ones wait for the only GPU."""

    def costs():
        ctl("pause")
        submit = statistics.median(
            milliseconds(300, lambda: jobs.append(executor.submit(nothing, len(jobs))) or jobs[-1].id)
        )
        ctl("resume")
        dispatch = 1000 / rate(300, lambda _: [job.result() for job in jobs])
        jobs.clear()
        return {"submit": submit, "dispatch": dispatch, "status": process(SPOOLCTL, "status")}

    jobs = []
    with spool("gpus = [0]") as executor:
        holder, waiting = (executor.options(gpus=1, cpus=0).submit(time.sleep, 3600) for _ in range(2))
        done = executor.submit(nothing, 1)
        done.result()
        empty = costs()
        ctl("stop")
        with contextlib.closing(sqlite3.connect(find_spool(None).ledger)) as ledger, ledger:
            copy_job(ledger, done.id, HISTORY)
            copy_job(ledger, waiting.id, QUEUED)
        os.sync()
        (restart,) = milliseconds(1, lambda: (ctl("start"), executor.submit(nothing, 1).result()))
        restart_cpu = sum(daemon().cpu_times()[:2])
        full = costs()
        memory = daemon().memory_info().rss / MB
        ctl("pause")
        holder.kill()
    ratios = {name: full[name] / empty[name] for name in full}
    return {"restart": restart / 1000, "restart_cpu": restart_cpu, "memory": memory} | ratios


def copy_job(ledger, model, count, name="job"):
    """Returns an iterator over the copies' statuses."""
    (last,) = ledger.execute("SELECT max(id) FROM jobs").fetchone()
    query = "SELECT status, environment, plan FROM jobs JOIN plans ON job = id WHERE id = ?"
    text, *spec = ledger.execute(query, (model,)).fetchone()
    status, ids = Status.unpack(json.loads(text)), range(last + 1, last + 1 + count)
    sync_state = int(not status.state.is_final)  # as once its status.json has been synced

    def copy(job_id):
        return status._replace(id=job_id, name=f"{name}-{job_id}", drop=f"ticket-{job_id:016x}")

    def row(job_id):
        job = copy(job_id)
        return job_id, sync_state, job.state, job.pack(), job.user, job.name.encode(), job.drop.encode()

    ledger.executemany("INSERT INTO jobs VALUES (?, ?, ?, 1, ?, NULL, ?, ?, ?)", map(row, ids))
    ledger.executemany("INSERT INTO plans VALUES (?, ?, ?)", ((job_id, *spec) for job_id in ids))
    return map(copy, ids)


def million_tasks():
    with spool() as executor:
        ctl("pause")
        numbers, sweeps = list(range(1_000_000)), []
        (took,) = milliseconds(1, lambda: sweeps.append(executor.sweep(nothing, x=numbers)))
        assert sweeps[0].status()["tasks"] == {"queued": len(numbers)}
        return {"seconds": took / 1000, "folders": len(list(sweeps[0].dir.glob("tasks/*/*")))}


def asleep():
    def has_sleep(launcher):
        return any(job.name() == "sleep" for job in launcher.children())

    with spool() as executor:
        sweep = executor.options(cpus=0, command=["sleep", "600"], array="0-255").submit()
        while sweep.status()["tasks"] != {"running": 256}:
            time.sleep(0.5)
        while len(busy := [each for each in launchers() if has_sleep(each)]) < 256:
            time.sleep(0.5)
        time.sleep(35)
        ours = [daemon(), *busy]
        found = {"cpu": percent_of_a_core(ours, 30), "memory": sum(p.memory_full_info().pss for p in ours) / MB}
        sweep.kill()
        while not sweep.done():
            time.sleep(0.1)
        return found


def idle():
    with spool():
        time.sleep(65)
        cpu = percent_of_a_core([daemon()], 60)
        return {"cpu": cpu, "memory": daemon().memory_info().rss / MB, "launchers": len(launchers())}


def gigabyte():
    """Memory is what each process's peak grew by, in copies of the array."""
    import numpy

    def peak(pid="self"):
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    with spool() as executor:
        array = numpy.ones(10**9 // 8)
        ours, theirs, read = peak(), peak(daemon().pid), daemon().io_counters().read_chars
        job = executor.submit(nothing, array)
        submit = (peak() - ours) / array.nbytes
        assert job.result()[-1] == 1
        return {
            "submit": submit,
            "job": job.status()["usage"]["peak_mem"] / array.nbytes - 1,
            "result": (peak() - ours) / array.nbytes - 1,
            "daemon": (peak(daemon().pid) - theirs + daemon().io_counters().read_chars - read) / MB,
        }


if __name__ == "__main__":
    main(globals())
