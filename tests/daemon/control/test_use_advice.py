"""What to ask for next time: it has a margin, and comes only from what can be trusted."""

import re
import sys

import pytest

from gpu_lab import job, until_sampled
from harness import write
from spooler.daemon.control.use_advice import Run, advise
from spooler.model.status import Request

M, G, HOUR = 1 << 20, 1 << 30, 3600
ALL = ("cpus", "mem", "time")
LAVISH = Request(8, 32 * G, 0, 12 * HOUR)
IMPATIENT = """if True:
    import sys
    from spooler.daemon.__main__ import main
    from spooler.daemon.control import use_advice
    use_advice.SHORTEST_RUN = 0
    sys.exit(main(sys.argv[1], detach=False))
"""


@pytest.mark.parametrize(
    ("booked", "asked", "runs", "flags"),
    [
        (LAVISH, ALL, [Run(840, 840, 1.2 * G)], "--cpus 2 --mem 2G --time 40m"),
        (LAVISH, ["mem"], [Run(840, 840, 1.2 * G)], "--mem 2G"),
        (LAVISH, ALL, [Run(59, 59, G)], ""),
        (LAVISH, ALL, [Run(4 * HOUR, 12 * HOUR, 11 * G)], ""),
        (LAVISH, ALL, [Run(100, None, None)], "--time 10m"),
        (LAVISH, ALL, [Run(10, 60, G), Run(100, 1, 5 * G), Run(HOUR, 1, M)], "--mem 8G --time 2h"),
        (LAVISH, ["mem"], [Run(100, 1, G), Run(100, 1, None)], ""),
        (Request(8, None, 0, HOUR), ALL, [Run(2400, 2400, G)], ""),  # on 2 CPUs, bursts could take it to its limit
        (Request(1, 600 * M), ALL, [Run(100, 1, M)], ""),
        (Request(4, gpus=1), [], [Run(100, 50, G, 0.0, 0)], "--gpus 0"),
        (Request(4, gpus=1), [], [Run(100, 50, G, 0.9, 0)], ""),
        (Request(4, gpus=1), [], [Run(100, 50, G, None, None)], ""),
        (Request(4, gpus=1), [], [Run(100, 50, G, 0.9, 2 * G)], ""),
        (Request(4, None, 2, HOUR), ["time"], [Run(100, 300, G, 0.1, 2 * G)], "--cpus 4 --gpus 2 --gpu-mem 3G"),
        (Request(4, None, 1, HOUR), [], [Run(3300, 50, G, 0.25, 2 * G)], ""),  # sharing could take it to its limit
        (Request(4, None, 1, HOUR), [], [Run(2300, 1500, G, 0.0, 0)], "--cpus 4 --gpus 0"),  # and so could one CPU
        (Request(1, gpus=1, gpu_mem=20 * G), [], [Run(100, 50, G, 0.9, 4 * G)], "--gpu-mem 6G"),
    ],
)
def test_advice_has_a_margin_over_the_hungriest_run(booked, asked, runs, flags):
    assert " ".join(advise(booked, asked, runs, card_size=24 * G).flags) == flags


def test_advised_time_leaves_room_for_the_signal():
    assert advise(LAVISH, ["time"], [Run(100, 1, M)], signal="USR1@1800s").flags == ["--time 40m"]


def test_wait_and_status_give_flags_that_work_but_none_for_the_spools_defaults_or_a_retry(idle):
    spool = idle.configure(rest='[users]\ndefault_time = "12h"').start(command=(sys.executable, "-c", IMPATIENT))
    hog = sys.executable, "-c", "import time; data = b'x' * ({task}00 << 20); time.sleep(0.5)"
    said = spool.ctl("submit", "--wait", "--mem", "2G", "--array", "0,2", "--", *hog).stderr
    assert re.search(r"used at most 2\d\d(\.\d)?M of 2G of memory in any task; next time ask for `--mem 512M`", said)
    assert "--mem 512M`" in spool.ctl("status", 1).stdout.splitlines()[-1]
    assert not spool.ctl("submit", "--wait", "--mem", "512M", "--array", "0,2", "--", *hog).stderr
    spool.ctl("retry", "1.2")
    assert not spool.ctl("wait", 1).stderr
    spool.ctl("run", "--mem", "2G", "--", "true", input="")
    assert "next time" not in spool.ctl("status", spool.final(3)["id"]).stdout
    write(spool.scratch / "box.sh", "false && docker run image\ntrue")
    for words in (["box.sh"], ["--", "bash", "box.sh"]):
        assert "next time" not in spool.ctl("submit", "--wait", "--mem", "2G", *words).stderr


def test_job_that_barely_used_its_card_is_told_to_share_it(driver, idle, gate):
    driver.set(busy=[(0, 10)])
    spool = idle.start(command=(sys.executable, "-c", IMPATIENT))
    (pid,) = spool.pids(job(spool, "a", "--gpus 1 --cpus 1", gate.wait))
    driver.set(processes=[(0, pid, 2 * G)], busy=[(0, 10)])
    until_sampled(spool, 1, gpu_mem=2 * G, gpu_busy=0.1)
    gate.open()
    assert spool.ctl("wait", 1).stderr.endswith("2G of its memory; next time ask for `--gpu-mem 3G`\n")


def test_short_job_gets_none(spool):
    assert not spool.ctl("submit", "--wait", "--mem", "2G", "--time", "12h", "--", "true").stderr
