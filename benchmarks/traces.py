"""Reads workload traces: the Standard Workload Format, and the Helios excerpt of mini-compute-simulator."""

import csv
import gzip
import math
import zlib
from pathlib import Path

from simulation import Arrival, queued
from spooler.model.status import Request

_PARTS_OF_A_JOB = "2", "3", "4"
"""The statuses of SWF lines that repeat a part of a job which has a line of its own."""


def _lines(path: Path) -> list[str]:
    """The archives publish their traces compressed."""
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, zlib.error) as error:
        raise ValueError(error) from None
    return data.decode("utf-8-sig", errors="replace").splitlines()


def _number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def read_swf(path: Path, with_limits: bool) -> list[Arrival]:
    """A job with no submit time, run time or size is left out, and one that ran past its limit ends there."""
    jobs = []
    for number, line in enumerate(_lines(path), 1):
        if fields := line.partition(";")[0].split():
            try:
                at, runs_for, given, asked, limit = (_number(fields[index]) for index in (1, 3, 4, 7, 8))
                status, user = fields[10], fields[11]
            except (ValueError, IndexError):
                raise ValueError(f"line {number} is not a job in the Standard Workload Format") from None
            cpus = int(asked if asked > 0 else given)
            if at >= 0 and runs_for >= 0 and cpus > 0 and status not in _PARTS_OF_A_JOB:
                request = Request(cpus, time=limit if with_limits and limit > 0 else None)
                jobs.append((at, user, request, min(runs_for, request.time or runs_for)))
    return _numbered(jobs)


def read_helios(path: Path, pool: str | None) -> list[Arrival]:
    """The jobs of one pool, or else of the busiest. The file's limits only copy the run times, so none is taken."""
    lines = (line for line in _lines(path) if not line.startswith("#"))
    pools: dict[str, list] = {}
    try:
        for row in csv.DictReader(lines):
            request = Request(cpus=0, gpus=int(row["num_chips"]))
            job = _number(row["submit_time"]) / 1e6, row["user"], request, _number(row["duration_s"])
            pools.setdefault(row["tenant"], []).append(job)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"this is not a Helios trace ({error})") from None
    if pool and pool not in pools:
        raise ValueError(f"it has no pool {pool}, only {', '.join(pools)}")
    return _numbered(pools[pool] if pool else max(pools.values(), key=len, default=[]))


def _numbered(jobs: list[tuple[float, str, Request, float]]) -> list[Arrival]:
    """The traces have no names, so all of a user's jobs are like-named."""
    jobs = sorted(jobs, key=lambda job: job[0])
    return [
        Arrival(at, queued(number, request)._replace(user=user), runs_for)
        for number, (at, user, request, runs_for) in enumerate(jobs, 1)
    ]
