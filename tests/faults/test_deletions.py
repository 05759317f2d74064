"""Parts of the spool deleted under a running daemon."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from harness import bundle, until, write


def delete(folder):
    """As a user does, who repeats ``rm -r`` if the daemon has written there meanwhile."""
    inode = os.open(folder, os.O_PATH)
    until(lambda: shutil.rmtree(folder, ignore_errors=True) or not os.fstat(inode).st_nlink)
    os.close(inode)


@pytest.fixture
def busy(rig, promises, gate):
    """A job of each kind and state."""
    witness = promises.witness
    rig.configure(cpus=4).start().final(promises.script("ended"))
    promises.script("command", then=f"{gate.wait}; exit 7")
    promises.drop("function", bundle(witness.function("function", then=gate.function)))
    promises.script("retried", then=f"{gate.wait}; exit 7", options="--retries 1")
    until(lambda: len(witness.runs()) == 4)
    promises.script("sweep", then=gate.wait, options="--array 0-2")
    until(lambda: len(witness.runs()) == 5)
    rig.when(promises.script("queued"), reason_code="cpus")
    return rig


@pytest.mark.parametrize("what", ["outbox", "folders"])
def test_jobs_whose_folders_are_deleted_end_and_say_why(busy, promises, gate, what):
    daemon = busy.pid()
    promises.removed |= promises.acknowledged
    for folder in [busy.outbox] if what == "outbox" else map(busy.folder, busy.jobs()):
        delete(folder)
    gate.open()
    assert busy.final(promises.script("later"))["state"] == "completed"
    assert (busy.final("ended")["state"], busy.final("command")["exit_code"]) == ("completed", 7)
    for status in (*map(busy.final, ("function", "retried", "queued")), busy.tasks(busy.final("sweep")["id"])[-1]):
        assert status["state"] == "failed" and "folder is gone" in status["reason"], status
    for command in ("logs", "retry"):
        assert "is gone" in busy.ctl(command, "command", code=1).stderr
    busy.ctl("clean", "--yes", "ended")
    assert busy.pid() == daemon
    promises.check()


def test_inbox_deleted_with_drops_in_it_comes_back_and_is_watched_again(rig, promises):
    rig.configure(settle=3600).start()
    write(rig.inbox / "half", {"function": "x"})
    rig.when("half", state="incomplete")
    delete(rig.inbox)
    rig.hurry(rig.inbox.exists)
    assert rig.inbox.stat().st_mode & 0o777 == 0o700
    assert rig.jobs() == []
    rig.hurry(lambda: is_watched(rig))
    assert rig.final(promises.script("renamed-in"))["state"] == "completed"  # only an event spares it the hour
    promises.check()


def is_watched(rig):
    with contextlib.suppress(FileNotFoundError):  # a connection has closed
        descriptors = Path(f"/proc/{rig.pid()}/fdinfo").iterdir()
        return any(f" ino:{rig.inbox.stat().st_ino:x} " in path.read_text() for path in descriptors)


@pytest.mark.soak
@pytest.mark.parametrize("box", ["inbox", "outbox"])
def test_submit_right_after_a_box_is_deleted_runs(rig, promises, box):
    delete(rig.start().root / box)
    job = rig.ctl("submit", "--name", "job", "--", "sh", "-c", promises.witness.command("job")).stdout.strip()
    promises.acknowledged.add("job")
    rig.ctl("wait", job)
    promises.check()


@pytest.mark.soak
def test_jobs_whose_records_are_deleted_stay_booked_and_never_run_twice(busy, promises, gate):
    delete(busy.layout.records)
    busy.hurry(busy.layout.records.exists)
    assert busy.ask("load")["cpus"][0] == 4
    gate.open()
    jobs = {job["name"]: job["state"] for job in promises.check()}
    assert (jobs["command"], jobs["queued"]) == ("lost", "completed")


@pytest.mark.soak
def test_jobs_go_on_when_the_logs_are_deleted_and_a_reload_brings_them_back(busy, promises, gate):
    delete(busy.layout.logs)
    busy.reload()
    gate.open()
    assert busy.final("queued")["state"] == "completed"
    assert "(queued) completed" in busy.log()
    promises.check()
