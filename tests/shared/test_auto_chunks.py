"""A sweep with ``chunksize="auto"`` beside another user's jobs."""

import json
import subprocess

import pytest

from harness import until
from lab import identity

pytestmark = pytest.mark.xdist_group("shared")

SWEEP = """
import os, spooler, time
def call(number):
    time.sleep(0 if os.path.exists("hurry") else 0.01)
    return number, os.getuid()
values = spooler.Spool().map(call, range(20_000), chunksize="auto")
print(list(values) == [(number, os.getuid()) for number in range(20_000)])
"""


def test_sweep_that_fills_the_machine_gives_another_user_a_turn(shared):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    run = {"env": alice.env, "cwd": alice.home, "stdout": subprocess.PIPE, "text": True, **identity("alice")}
    with subprocess.Popen([shared.python, "-c", SWEEP], **run) as client:
        try:
            until(lambda: any(job.get("tasks", {}).get("running") == 2 for job in shared.jobs()))
            assert bob.final(bob.submit("--", "true"))["state"] == "completed"
            assert bob.status(1)["growing"]
        finally:
            (alice.home / "hurry").touch()
        assert client.stdout.read() == "True\n"
    assert alice.final(1)["state"] == "completed"
    assert len(json.loads(alice.ctl("result", 1, "--json").stdout)) == 20_000
