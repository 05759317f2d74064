"""What a git checkout adds to a submit, and a snapshot to a task: python benchmarks/checkouts.py prints a table.

The cases take turns, so that a busy machine slows them alike. Each figure is a median.
"""

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from measures import SPOOLCTL, nothing, spool

SIZES = {"no checkout": 0, "300 files": 300, "50,000 files": 50_000}


def checkout(files):
    """Files of 4K, fifty to a folder."""
    (root := Path(f"projects/of-{files}").absolute()).mkdir(parents=True)
    for number in range(files):
        (folder := root / str(number // 50)).mkdir(exist_ok=True)
        (folder / f"{number}.txt").write_text("text" * 1024)
    time.sleep(1)  # git reads a file again at each status if it is as new as the index
    git = "git -c user.name=Ada -c user.email=ada@example.org -c gc.auto=0"
    subprocess.run(f"{git} init -q; {git} add -A; {git} commit -qm First" if files else ":", shell=True, cwd=root)
    return root


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def by_turns(rounds, work, cases, scale):
    times = [[seconds(work, case) for case in cases] for _ in range(rounds)]
    return [round(statistics.median(column) * scale, 1) for column in zip(*times, strict=True)]


def ctl(*words, cwd=None):
    return subprocess.check_output([SPOOLCTL, *words], cwd=cwd, text=True).strip()


def measure(executor, roots):
    def submit_in_loop(root):
        with contextlib.chdir(root):
            for number in range(100):
                executor.options(hold=True).submit(nothing, number)

    def sweep(flags):
        ctl("wait", ctl("submit", *flags, "--array", "0-199", "--", "true", cwd=roots[1]))

    def submit(root, *flags):
        return ctl("submit", "--hold", *flags, "--", "true", cwd=root)

    def known(root):
        jobs = json.loads(ctl("status", "--json", *[submit(root) for _ in range(10)]))
        return f"{sum(job['git']['dirty'] is not None for job in jobs)} of 10"

    cases = [*([root] for root in roots), [roots[1], "--snapshot"]]
    *without, with_snapshot = by_turns(40, lambda case: submit(*case), cases, 1000)
    yield "`spoolctl submit`, ms", *without
    yield "of those, with `dirty` known", "", *map(known, roots[1:])
    yield "`spoolctl submit --snapshot`, ms", "", with_snapshot, ""
    yield "each submit of a Python loop, ms", *by_turns(7, submit_in_loop, roots, 10)
    ctl("kill", "--mine", "--yes")
    plain, copied = by_turns(3, sweep, [(), ("--snapshot",)], 1000 * 2 / 200)
    yield "each task of a sweep, ms of a slot", "", plain, ""
    yield "the same with `--snapshot`", "", copied, ""


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["SPOOL_DIR"] = f"{scratch}/spool"
        roots = list(map(checkout, SIZES.values()))
        os.sync()
        with spool() as executor:
            for row in (("Work", *SIZES), ["---"] * 4, *measure(executor, roots)):
                print("|", " | ".join(map(str, row)), "|")
