import os
import signal
import subprocess
import tempfile

import pytest

from harness import SPOOLCTL, until
from spooler.executor.system import log_rotation


@pytest.fixture(params=[None, "/dev/shm"], ids=["temporary folder", "tmpfs"])
def log(request):
    with tempfile.TemporaryDirectory(dir=request.param) as folder:
        yield os.path.join(folder, "stdout.log")


def test_reader_keeps_its_place_through_rotations_and_knows_what_was_dropped(log):
    data, seen = os.urandom(250_000), b""
    with open(log, "ab", buffering=0) as job:
        for start in range(0, len(data), 50_000):
            job.write(data[start : start + 50_000])
            log_rotation.rotate(log, 40_000)
            while piece := log_rotation.read(log, len(seen), 7000)[1]:
                seen += piece
    assert seen == data
    start, piece = log_rotation.read(log, 0, 10)
    assert (start, piece) == (log_rotation.dropped(log), data[start : start + 10])
    assert 150_000 < start <= 210_000
    assert os.path.getsize(log) <= 4096


def test_writer_that_keeps_its_own_position_loses_none_of_its_newest_output(log):
    data = b"".join(b"%07d\n" % number for number in range(40_000))
    with open(log, "wb", buffering=0) as job:
        for start in range(0, len(data), 8000):
            job.write(data[start : start + 8000])
            if log_rotation.size(log) > 40_000:
                log_rotation.rotate(log, 40_000)
    start, kept = log_rotation.dropped(log), b""
    while piece := log_rotation.read(log, start + len(kept), 7000)[1]:
        kept += piece
    assert len(kept) > 36_000
    assert data.endswith(kept)
    assert start == pytest.approx(len(data) - len(kept), abs=8192)


def test_output_is_rotated_after_the_launcher_has_died(idle, gate):
    spool = idle.configure(limits='output = "64K"').start()
    os.kill(spool.pids(spool.drop("a.sh", f"echo $PPID; {gate.wait}; seq 100000 >&2; sleep 600"))[0], signal.SIGKILL)
    gate.open()
    until((spool.folder(1) / "stderr.log.1").exists)
    assert spool.status(1)["state"] == "running"


def test_output_past_the_limit_is_rotated_with_no_daemon_and_the_job_goes_on(idle, gate):
    spool = idle.configure(limits='output = "64K"').start()
    folder = spool.folder(
        spool.when(spool.drop("a.sh", f"echo 0; {gate.wait}; seq 1000000; sleep 600"), state="running")
    )
    spool.pids(1)
    spool.crash()
    gate.open()
    until(lambda: (folder / "stdout.log.1").exists() and (folder / "stdout.log").stat().st_size <= 65536)
    until(lambda: spool.ctl("logs", 1).stdout.endswith("\n1000000\n"))
    spool.start().kill(1)
    assert "of its output were rotated away" in spool.final(1)["notes"][0]
    assert sum(path.stat().st_size for path in folder.glob("stdout*")) <= 4 * 65536
    done = spool.ctl("logs", 1)
    assert "of stdout.log were rotated away here" in done.stderr
    assert done.stdout.endswith("999999\n1000000\n")


def test_follower_misses_nothing_of_a_log_that_is_rotated_under_it(idle):
    spool = idle.configure(limits='output = "64K"').start()
    step = "seq ${n}00000 ${n}12000; until [ -e $n ] && [ $(wc -c < stdout.log) -lt 65536 ]; do sleep 0.02; done"
    spool.pids(spool.drop("a.sh", f"for n in 1 2 3; do {step}; done"))
    with subprocess.Popen([SPOOLCTL, "logs", "-f", "1"], env=spool.env, stdout=subprocess.PIPE, text=True) as follower:
        for n in (1, 2, 3):
            assert [int(follower.stdout.readline()) for _ in range(12001)] == list(
                range(n * 100000, n * 100000 + 12001)
            )
            (spool.folder(1) / str(n)).touch()
        assert follower.stdout.read() == ""
