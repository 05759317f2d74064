"""Spooler beside the floor under systemd and cgroup v2: python benchmarks/cgroup_v2.py prints a table.

It runs in the guest of tests/system, whose processor is emulated. So only the ratios mean anything.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from system import image
from system.guest import Guest

PYTHON = "/opt/spooler/bin/python"
ROUNDS = 3
WORK = ("an array of `/bin/true`", "array", 0.2), ("a sweep of functions", "sweep", 0.06)
"""Each with its share of the usual number of tasks."""


def rate(guest, scale, *words):
    scope = f"BENCH_SCALE={scale} systemd-run --quiet --scope --property Delegate=yes"
    done = guest.run(f"cd /opt/source/benchmarks && {scope} {PYTHON} {' '.join(words)}", timeout=900)
    return json.loads(done.stdout.splitlines()[-1])


def one_round(guest, name, scale):
    return (
        rate(guest, scale, "measures.py", f"spooler_{name}"),
        rate(guest, scale, "shared.py", f"spooler_{name}", PYTHON),
        rate(guest, scale, "floors.py", f"floor_{name}"),
    )


def show_table(guest):
    print(f"Linux {guest.run('uname -r').stdout}")
    print("| Tasks a second | Personal | Shared | The floor | Ratio, personal | Ratio, shared |\n" + "|---" * 6 + "|")
    for work, name, scale in WORK:
        rounds = [one_round(guest, name, scale) for _ in range(ROUNDS)]
        *ours, floor = map(statistics.median, zip(*rounds, strict=True))
        cells = (*ours, floor, *(own / floor for own in ours))
        print(f"| {work} | {' | '.join(f'{cell:.3g}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    if lacking := image.lacks():
        sys.exit(lacking)
    with tempfile.TemporaryDirectory(prefix="spooler-disks-") as folder:
        guest = Guest(image.fresh_disks(Path(folder)), Path(folder) / "console.log")
        try:
            guest.boot()
            show_table(guest)
        finally:
            guest.power_off()
