"""How long each view of spoolctl web takes to open in Chromium: python benchmarks/web_page.py prints a table.

The spool has 8 stand-in GPUs, a long history, a long queue, a large sweep and a large log. Most of the jobs are copies
of real ones, put straight into the ledger.
"""

import contextlib
import os
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from measures import scaled
from sizes import copy_job, percent_of_a_core

from harness import Spool
from nvml import Driver, G, build_library
from page import Web, chromium
from usage_lab import DAY, attempt, give_past

JOBS, LOG_BYTES, RUNS = scaled(100_000), scaled(10**9), 3
LINE = "epoch 12  step 3400  loss 0.3127  accuracy 0.9114  lr 3.0e-04  41.2 it/s"
TRAIN = "from spooler import current\nfor step in range(1000): current.log_metrics(step=step, loss=1 / (step + 1))"

# Each view's URL, and what must be on the page for it to count as open.
VIEWS = {
    "Server": ("/?span=24h", ".bar.planned"),
    "Jobs": ("/jobs", "#history .row-link"),
    "Jobs, a name that none has": ("/jobs?name=nowhere", "#no-jobs"),
    "Job, with the log's end": ("/jobs/1", "[role=log] div"),
    "Sweep, progress": ("/jobs/2", "#progress"),
    "Sweep, with its table": ("/jobs/2", ".runs td"),
    "Sweep, with its curves": ("/jobs/2", ".chart .trace"),
    "Usage": ("/usage", ".usage td"),
    "Usage, with its charts": ("/usage", ".chart .trace"),
}


def fill(spool):
    spool.final(spool.submit("--", "sh", "-c", f"yes '{LINE}' | head -c {LOG_BYTES}"))
    spool.submit("--hold", "--array", f"1-{JOBS}", "--", sys.executable, "-c", TRAIN)
    spool.ctl("release", *(f"2.{task}" for task in range(1, 17)))
    spool.ctl("wait", *(f"2.{task}" for task in range(1, 17)))
    ended = spool.final(spool.submit("--gpus", 1, "--", "true"))
    for _ in range(9):
        waiting = spool.submit("--gpus", 1, "--time", "1h", "--", "sleep", 3600)
    spool.end()
    with contextlib.closing(sqlite3.connect(spool.layout.ledger)) as ledger, ledger:
        copy_job(ledger, ended["id"], JOBS)
        copy_job(ledger, waiting, JOBS)
    give_past(spool.layout, month_of_attempts(time.time()))
    os.sync()
    spool.start()


def month_of_attempts(now):
    """As if six users had kept all cards busy."""
    draw, length = random.Random(1), 30 * DAY / JOBS * 8
    for number in range(JOBS):
        started, user = now - 30 * DAY + number // 8 * length, f"user{draw.randrange(6)}"
        yield attempt(100 + number, started, length, user, cpus=4, cards=[number % 8], used=2, busy=0.7)


def cpu_seconds(pids):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def opened(spool, browser, path, selector):
    """Each run has a new spoolctl web and a new profile, so that nothing is in a cache of either."""
    with Web(spool) as web, browser.new_context() as profile:
        web.ask("/static/page.css")
        page, pids = profile.new_page(), (web.process.pid, spool.pid())
        began, cpu = time.perf_counter(), cpu_seconds(pids)
        page.goto(web.at(path), wait_until="commit")
        page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
        return time.perf_counter() - began, cpu_seconds(pids) - cpu


def left_open(spool, browser, path):
    with Web(spool) as web, browser.new_context() as profile:
        profile.new_page().goto(web.at(path))
        return percent_of_a_core([psutil.Process(spool.pid())], 20)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        spool, driver = Spool(Path(scratch, "spool"), Path(scratch)), Driver(Path(scratch, "driver"))
        driver.set(cards=[(80 * G, 0, 0)] * 8)
        spool.env |= {"LD_LIBRARY_PATH": str(build_library(spool.scratch)), "NVML_STAND_IN": str(driver.path)}
        try:
            fill(spool.configure(cpus=32, limits='output = "2G"').start())
            print("| View | Opens in, s | CPU of the page's server and the daemon, s |\n|---|---|---|")
            with chromium() as browser:
                for name, view in VIEWS.items():
                    runs = zip(*(opened(spool, browser, *view) for _ in range(RUNS)), strict=True)
                    print(f"| {name} |", " | ".join(f"{statistics.median(each):.2f}" for each in runs), "|", flush=True)
                for name in ("Server", "Jobs"):
                    share = left_open(spool, browser, VIEWS[name][0])
                    print(f"{name}, left open: the daemon takes {share:.1f}% of a core")
        finally:
            spool.ask("pause", reason="")
            spool.kill(*range(4, 12), grace=0)
            for job in range(4, 12):
                spool.final(job)
            spool.end()
