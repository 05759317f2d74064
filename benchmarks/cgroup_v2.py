"""Spooler beside the floor under systemd and cgroup v2: python benchmarks/cgroup_v2.py prints a table.

It runs in the guest of tests/system, whose processor is emulated. So only the ratios mean anything. A lease holds
only a few tasks at that speed, or none, so each kind is also measured with leases that last 20 times as long.
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from compare import number, show, show_headings

from spooler.daemon.running import leases
from system import image
from system.guest import Guest

PYTHON = "/opt/spooler/bin/python"
SLOWER = 20
WORK = ("an array of `/bin/true`", "array", 0.2), ("a sweep of functions", "sweep", 0.1)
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


def set_lease(guest, seconds):
    """Changes the constant in the guest's installed copy."""
    path = guest.run(f"{PYTHON} -c 'import {leases.__name__} as module; print(module.__file__)'").stdout.strip()
    guest.run(f"sed -i 's/^LASTS = .*/LASTS = {seconds}/' {path} && grep -qx 'LASTS = {seconds}' {path}")


def show_table(guest):
    print(f"Linux {guest.run('uname -r').stdout}")
    show_headings("Tasks a second", "Lease, s", "Personal", "Shared", "The floor", "Ratio, personal", "Ratio, shared")
    for seconds in (leases.LASTS * SLOWER, leases.LASTS):
        set_lease(guest, seconds)
        for work, name, scale in WORK:
            *ours, floor = one_round(guest, name, scale)
            show(work, *map(number, (seconds, *ours, floor, *(own / floor for own in ours))))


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
