"""How long a report of a year of 1,000,000 jobs takes: python benchmarks/usage_report.py usage_report prints JSON.

The attempts go straight into the usage history of the tests' shared spool, which has real uids, so it needs root.
"""

import contextlib
import random
import statistics
import sys
import time
from pathlib import Path

import psutil
from delays import probing
from measures import SCALE, main

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import lab
from spooler.client import usage
from spooler.client.spool_client import SpoolClient
from spooler.daemon.store.ledger import Ledger
from usage_lab import DAY, attempt, give_past

JOBS, USERS, NAMES = int(1_000_000 * SCALE), 20, 100
_LEASE, _LEASES = 200, 200


def year_of_jobs(now):
    """Each user and each of their names is equally likely at any time, which is the worst case for the sums."""
    draw = random.Random(1)
    for job in range(JOBS):
        seconds = round(min(draw.lognormvariate(5, 2), 7 * DAY), 3)
        started = now - 365 * DAY * (1 - job / JOBS) - seconds
        cards = [draw.randrange(8)] * (draw.random() < 0.2)
        user, name = f"user{draw.randrange(USERS)}", f"name{draw.randrange(NAMES)}"
        yield attempt(job + 10, started, seconds, user, name, 2, cards, wait=60, used=1.5, busy=0.6)


def recording(layout):
    """The CPU time that one task's row costs, in microseconds: alone in its commit, and in a lease."""
    tasks, costs = [attempt(1, time.time(), 0.001, used=1, task=task) for task in range(_LEASE)], []
    with contextlib.closing(Ledger(layout)) as ledger:
        for runs in ([[task] for task in tasks], [tasks]):
            ledger.file.connection.execute("BEGIN")
            began = time.process_time()
            for _ in range(_LEASES):
                ledger.usage.add(runs)
            costs.append((time.process_time() - began) / _LEASE / _LEASES * 1e6)
            ledger.file.connection.execute("ROLLBACK")
    return costs


def usage_report():
    """Gives each request's median seconds, the daemon's CPU seconds, and the longest request of another user."""
    with lab.public_python() as python, lab.shared_spool(python) as shared:
        bob, now = shared.start().user("bob"), time.time()
        probe = bob.submit("--begin", "+1d", "--", "true")
        shared.end()
        found = {"microseconds to record a task: alone, leased": recording(shared.layout)}
        give_past(shared.layout, year_of_jobs(now), is_filed=False)
        began = time.process_time()
        give_past(shared.layout, [])
        found["microseconds to file a job"] = (time.process_time() - began) / JOBS * 1e6
        found["bytes for a job"] = shared.layout.ledger.stat().st_size / JOBS
        daemon, client = psutil.Process(shared.start().pid()), SpoolClient(shared.layout, print)
        requests = {
            "nothing, for 1 s": lambda: time.sleep(1),
            "report": lambda: shared.ctl("report", "--since", "365d"),
            "report --by name": lambda: shared.ctl("report", "--since", "365d", "--by", "name"),
            "metrics": lambda: shared.ctl("metrics"),
            "a report for each day": lambda: usage.report(client, now - 365 * DAY, now, by_day=True),
            "a timeline of a tenth of the year": lambda: usage.timeline(client, now - 36.5 * DAY, now),
        }
        for name, request in requests.items():
            times, cpu = [], -sum(daemon.cpu_times()[:2])
            for _ in range(3):
                began = time.perf_counter()
                request()
                times.append(time.perf_counter() - began)
            cpu += sum(daemon.cpu_times()[:2])
            with probing(bob, probe) as worst:
                request()
            found[name] = [round(figure, 3) for figure in (statistics.median(times), cpu / 3, worst.value)]
        return found


if __name__ == "__main__":
    main(globals())
