"""The wall clock stepped by a year, for the spool's processes alone."""

import re
import subprocess
from datetime import datetime

import pytest

from harness import SPOOLCTL, until, write

YEAR = 365 * 86400

with_and_without_a_restart = pytest.mark.parametrize(
    "restart", [pytest.param(False, id="running"), pytest.param(True, id="restarted", marks=pytest.mark.soak)]
)


@pytest.fixture(params=[YEAR, -YEAR], ids=["forward", "back"])
def step(request, rig, interposer):
    rig.interpose(interposer)
    return lambda: rig.board.step_clock(request.param, beside=rig.scratch / "tick")


def seconds(stamp):
    return datetime.fromisoformat(stamp).timestamp()


@with_and_without_a_restart
def test_limits_and_order_hold_across_a_step(rig, promises, gate, step, restart):
    rig.configure(cpus=2).start()
    promises.script("within", then=gate.wait, options="--time 1h")
    rig.when("within", state="running")
    promises.script("over", then="exec sleep 600", options="--time 1s --grace 0")
    until(lambda: promises.witness.has_run("within") and rig.status("over")["started"])
    rig.when(promises.script("before", options="--cpus 2"), state="queued")
    step()
    if restart:
        rig.crash()
        rig.start()
    rig.when(promises.script("after", options="--cpus 2"), state="queued")
    assert rig.final("over")["state"] == "timeout"
    assert rig.status("within")["state"] == "running"
    assert not re.search(r"\s-\d", rig.ctl("status").stdout)
    gate.open()
    jobs = promises.check()
    assert [job["state"] for job in jobs] == ["completed", "timeout", "completed", "completed"]
    assert [name for name, _, _ in promises.witness.runs()][-2:] == ["before", "after"]
    assert abs(seconds(jobs[3]["submitted"]) - seconds(jobs[0]["submitted"]) - rig.board.clock_step) < 3600


@pytest.mark.soak
@with_and_without_a_restart
def test_back_off_ends_on_time_or_after_a_restart_within_ten_minutes(rig, promises, step, restart):
    rig.configure(top='retry_backoff = "2m"').start()
    rig.when(promises.script("flaky", then='[ "$SPOOL_ATTEMPT" = 2 ]', options="--retries 1"), reason_code="backoff")
    step()
    if restart:
        rig.restart()
    assert rig.final(promises.script("other"))["state"] == "completed"
    assert restart or rig.status("flaky")["reason_code"] == "backoff"
    rig.skip(600 if restart else 120)
    assert rig.final("flaky")["state"] == "completed"
    promises.check()


def test_step_neither_hurries_nor_strands_a_copy(rig, promises, step):
    rig.configure(settle=600).start()
    write(rig.inbox / "copied", f"#!/bin/sh\n{promises.witness.command('copied')}")
    write(rig.inbox / "half", {"data": ""})
    rig.when("copied", reason="waiting until nothing in it has changed for 10m")
    write(rig.inbox / "half/more", "")  # the daemon first sees this after the step
    step()
    rig.skip(5)
    assert rig.final(promises.script("other"))["state"] == "completed"
    assert [rig.status(name)["state"] for name in ("copied", "half")] == ["incomplete"] * 2
    write(rig.inbox / "half/job.toml", f"command = '{promises.witness.command('half')}'")
    rig.skip(5)
    rig.when("half", reason="waiting until nothing in it has changed for 10m")
    rig.skip(600)
    assert [job["state"] for job in promises.check()] == ["completed"] * 3


def test_step_while_the_daemon_is_down_does_not_abandon_a_copy(rig, promises, step):
    rig.inbox.mkdir(0o700)
    write(rig.inbox / "half", {"data": ""})
    step()
    assert rig.start().final(promises.script("other"))["state"] == "completed"
    assert rig.status("half")["state"] == "incomplete"
    write(rig.inbox / "half/.job.toml", f"command = '{promises.witness.command('half')}'").rename(
        rig.inbox / "half/job.toml"
    )
    assert [job["state"] for job in promises.check()] == ["completed"] * 2


def test_client_that_waits_for_a_drop_is_not_misled_by_a_step(rig, promises, step):
    rig.configure(settle=600).start()
    write(rig.inbox / "copied", f"#!/bin/sh\n{promises.witness.command('copied')}")
    rig.when("copied", reason="waiting until nothing in it has changed for 10m")
    rig.end()
    with subprocess.Popen([SPOOLCTL, "wait", "copied"], env=rig.env, stderr=subprocess.PIPE, text=True) as client:
        assert "is not running" in client.stderr.readline()  # so it has found the drop
        step()
        rig.configure(settle=0).start()
        assert client.wait() == 0, client.stderr.read()
    promises.check()


def test_begin_and_a_maintenance_window_follow_the_wall_clock(rig, promises, interposer):
    rig.interpose(interposer).start().ask("pause_at", start="+1h", seconds=3600, reason="")
    rig.when(promises.script("later", options="--begin +1d --time 1m"), reason_code="begin")
    rig.when(promises.script("endless"), reason_code="maintenance")
    rig.skip(3 * 86400)  # which only the daemon's monotonic clock does
    assert rig.final(promises.script("short", options="--time 1m"))["state"] == "completed"
    assert [rig.status(name)["state"] for name in ("later", "endless")] == ["queued"] * 2
    rig.board.step_clock(YEAR, beside=rig.scratch / "tick")
    rig.skip(60)
    assert [job["state"] for job in promises.check()] == ["completed"] * 3
