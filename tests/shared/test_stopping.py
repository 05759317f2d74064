"""Stopping, signalling and requeueing a job that runs under a real uid."""

import os
import signal
from pathlib import Path

import pytest

from harness import REPOSITORY, until, write

pytestmark = pytest.mark.xdist_group("shared")

TRAINER = Path(REPOSITORY, "tests/executor/system/trainer.py")


@pytest.mark.parametrize("supervisor", ["launcher", "daemon"])
def test_a_job_saves_at_its_time_limit_and_only_its_owner_sees_its_attempts(shared, supervisor):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    source = TRAINER.read_text()
    with alice.acting():
        write(alice.home / "trainer.py", source)
        write(alice.home / "may-save", "")
    line = f"echo $PPID; {shared.python} trainer.py stopping fork-loader | tee -a all.txt"
    job = alice.submit("--time", "1h", "--requeue", 1, "--command", line)
    until(lambda: "ready" in alice.stdout(job))
    if supervisor == "daemon":
        os.kill(*alice.pids(job), signal.SIGKILL)
        alice.when(job, reason_code="launcher_died")
    shared.ask("pause", reason="")
    alice.ctl("update", job, "--time", "1ms")
    status = alice.when(job, state="queued", attempt=2)
    assert (alice.home / "all.txt").read_text().split() == ["ready", "told", "saved"]
    assert [attempt["state"] for attempt in status["attempts"]] == ["timeout"]
    assert "attempts" not in bob.status(job) and "attempts" not in bob.ctl("status", job, "--json").stdout


def test_a_job_gets_its_signal_from_its_launcher(shared):
    alice = shared.start().user("alice")
    line = "trap 'echo signalled; exit' USR1; echo $$; sleep 600 & wait"
    alice.pids(job := alice.submit("--time", "2h", "--signal", "USR1@1h", "--command", line))
    alice.ctl("update", job, "--time", "1h")
    alice.final(job)
    assert alice.stdout(job).endswith("signalled\n")
