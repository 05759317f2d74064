"""$SLURM_TMPDIR is private, and goes with its attempt however that ends."""

import os
import signal
import sys
from pathlib import Path

import pytest

from harness import is_alive, until, write

FILL = 'cd "$SLURM_TMPDIR"; mkdir -p a/b; touch a/b/c; ln -s {kept} a/link; chmod 0 a/b a; cd /'


@pytest.fixture
def kept(tmp_path):
    path = write(tmp_path / "kept", {"data": "data"}) / "data"
    yield path.parent
    assert path.read_text() == "data"


def submit(spool, body):
    return spool.submit(write(spool.scratch / "job.sh", f"#!/bin/bash\n#SBATCH -c 1\n{body}\n"))


def running(spool, kept):
    job = submit(spool, f'{FILL.format(kept=kept)}; echo "$PPID $$ $SLURM_TMPDIR"; exec sleep 600')
    launcher, pid, folder = until(lambda: spool.ctl("logs", job).stdout.split())
    assert Path(folder).stat().st_mode & 0o777 == 0o700
    return job, int(launcher), int(pid), Path(folder)


def test_it_is_gone_when_the_job_has_been_killed(spool, kept):
    job, _, _, folder = running(spool, kept)
    spool.kill(job)
    assert (spool.final(job)["notes"], folder.exists()) == ([], False)


def test_it_is_gone_after_the_launcher_has_died(spool, kept):
    job, launcher, pid, folder = running(spool, kept)
    os.kill(launcher, signal.SIGKILL)
    spool.when(job, reason_code="launcher_died")
    assert folder.exists()
    os.kill(pid, signal.SIGKILL)
    assert (spool.final(job)["state"], folder.exists()) == ("lost", False)


def test_it_is_gone_after_a_reboot(idle, kept):
    spool = idle.configure(limits="cgroups = false").start()  # a real reboot would have removed the job's
    job, launcher, pid, folder = running(spool, kept)
    spool.crash()
    for process in (launcher, pid):
        os.kill(process, signal.SIGKILL)
    until(lambda: not is_alive(launcher) and not is_alive(pid))
    (record,) = spool.layout.records.iterdir()
    record.write_text(record.read_text().replace('"boot": "', '"boot": "earlier-'))
    spool.start()
    assert (spool.final(job)["reason_code"], folder.exists()) == ("reboot", False)


def test_a_daemon_that_starts_deletes_what_is_no_running_jobs(spool, kept):
    _, _, _, folder = running(spool, kept)
    spool.crash()
    for name in (f"{folder.name}0", "9.3-1"):
        write(spool.boxes.scratch / name, {"left": "by a daemon that died as it deleted this"})
    spool.start()
    until(lambda: os.listdir(spool.boxes.scratch) == [folder.name])
    assert os.listdir(folder) == ["a"]


SLOW_TO_DELETE = """
import os, runpy, time
unlink = os.unlink
os.unlink = lambda path, **at: (time.sleep(1) if str(path).startswith("slow") else None) or unlink(path, **at)
runpy.run_module("spooler.daemon", run_name="__main__")
"""


def test_a_long_deletion_holds_up_neither_the_jobs_end_nor_the_daemons_stop(idle):
    spool = idle.configure().start([sys.executable, "-c", SLOW_TO_DELETE])
    assert spool.final(submit(spool, 'touch "$SLURM_TMPDIR"/slow{1..600}'))["state"] == "completed"
    assert spool.final(submit(spool, "true"))["state"] == "completed"
    spool.end()
    assert os.listdir(spool.boxes.scratch) == ["1-1"]
    spool.start()
    until(lambda: not os.listdir(spool.boxes.scratch))


def test_a_link_in_its_place_is_not_followed(spool, kept):
    assert spool.final(submit(spool, f'rmdir "$SLURM_TMPDIR"; ln -s {kept} "$SLURM_TMPDIR"'))["state"] == "completed"
    assert os.listdir(spool.boxes.scratch) == []
    (kept / "2-1").mkdir()
    swapped = spool.final(submit(spool, f"rm -r {spool.boxes.scratch}; ln -s {kept} {spool.boxes.scratch}"))
    assert "is a link; remove it" in swapped["notes"][0]
    assert "is a link; remove it" in spool.final(submit(spool, "true"))["reason"]
    assert sorted(os.listdir(kept)) == ["2-1", "data"]
