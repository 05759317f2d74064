"""10,000 mixed jobs on a simulated server, with and without predictions: python benchmarks/scheduling.py"""

import math
import random
import statistics

from simulation import Arrival, Replay, queued
from spooler.daemon.scheduling.bookings import Capacity
from spooler.host.gpus import Card
from spooler.model.settings import Settings
from spooler.model.status import Request
from spooler.model.units import format_duration

G, HOUR = 1 << 30, 3600
JOBS = 10_000
MACHINE = Capacity(64, tuple(range(64)), 512 * G, tuple(Card(index, mem=80 * G) for index in range(8)))
LIMITS = [hours * HOUR for hours in (0.25, 0.5, 1, 2, 4, 8, 12, 24, 48, 96)]

# name: (share of the jobs, median run time, the requests to choose from)
KINDS = {
    "small": (0.62, 0.2 * HOUR, [{"cpus": cpus, "mem": 4 * G * cpus} for cpus in (1, 1, 2, 4)]),
    "medium": (0.14, 1 * HOUR, [{"cpus": 8, "mem": 32 * G}, {"cpus": 16, "mem": 128 * G}]),
    "wide": (0.02, 1 * HOUR, [{"cpus": 32, "mem": 256 * G}, {"cpus": 64, "mem": 256 * G}]),
    "1 GPU": (0.13, 1.5 * HOUR, [{"cpus": 4, "mem": 32 * G, "gpus": 1}]),
    "shared GPU": (0.07, 0.5 * HOUR, [{"cpus": 2, "mem": 8 * G, "gpus": 1, "gpu_mem": 20 * G}]),
    "4-8 GPUs": (0.02, 2 * HOUR, [{"cpus": 4 * gpus, "mem": 32 * G * gpus, "gpus": gpus} for gpus in (4, 4, 8)]),
}


def workload(load: float, with_limit: float) -> tuple[list[Arrival], dict[int, str]]:
    """Poisson arrivals that ask for ``load`` of the CPUs. A limit is the round figure above 1 to 3 times the need."""
    chance = random.Random(1)
    kinds = dict(enumerate(chance.choices(list(KINDS), [kind[0] for kind in KINDS.values()], k=JOBS), 1))
    jobs = []
    for job_id, kind in kinds.items():
        _, median, requests = KINDS[kind]
        runs_for = min(chance.lognormvariate(math.log(median), 1), 24 * HOUR)
        guess = runs_for * chance.uniform(1, 3)
        limit = next(limit for limit in LIMITS if limit >= guess) if chance.random() < with_limit else None
        job = queued(job_id, Request(**chance.choice(requests), time=limit), grace=30)
        jobs.append((job._replace(name=kind), runs_for))
    gap = sum(job.request.cpus * runs_for for job, runs_for in jobs) / (load * MACHINE.cpus * JOBS)
    now = 0.0
    return [Arrival(now := now + chance.expovariate(1 / gap), *job) for job in jobs], kinds


def row(load: float, with_limit: float, predict: bool) -> str:
    arrivals, kinds = workload(load, with_limit)
    times = Replay(arrivals, MACHINE, Settings(scheduling_predict=predict)).starts()
    starts = [(times[arrival.job.id], arrival) for arrival in arrivals]
    span = max(now + arrival.runs_for for now, arrival in starts)
    requests = [(arrival.job.request, arrival.runs_for) for arrival in arrivals]
    cpus = sum(request.cpus * seconds for request, seconds in requests) / span / MACHINE.cpus
    cards = (
        sum(request.gpus * (request.gpu_mem or 80 * G) / (80 * G) * seconds for request, seconds in requests) / span / 8
    )
    waits = [now - arrival.at for now, arrival in starts]
    wide = [now - arrival.at for now, arrival in starts if kinds[arrival.job.id] in ("wide", "4-8 GPUs")]
    times = (statistics.median(waits), statistics.mean(waits), statistics.mean(wide), max(waits))
    name = "predictions" if predict else "limits alone"
    cells = (f"{load:.0%}", f"{with_limit:.0%}", name, f"{cpus:.0%}", f"{cards:.0%}", *map(format_duration, times))
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Load | With `time` | Policy | CPUs busy | GPUs busy | Median wait | Mean | Mean if wide | Longest |")
    print("|---" * 9 + "|")
    for load, with_limit in ((0.6, 0.8), (0.8, 1.0), (0.8, 0.8), (0.8, 0.0)):
        for predict in (True, False):
            print(row(load, with_limit, predict), flush=True)
