"""Jobs that KILL does not end. The v1 freezer holds a process in state D, as a hung driver or filesystem does."""

import os

import pytest

from faults.rig import on_both_kinds
from harness import until
from spooler.host.cgroups import own_folders


@pytest.fixture
def freezer(rig):
    own = own_folders().get("freezer")
    if not own or not os.access(own, os.W_OK):
        pytest.skip("needs the freezer of cgroup v1")
    (folder := own / f"spooler-test-{os.getpid()}").mkdir()
    yield folder
    (folder / "freezer.state").write_text("THAWED")
    for pid in (folder / "cgroup.procs").read_text().split():
        (own / "cgroup.procs").write_text(pid)
    folder.rmdir()


def freeze(freezer, pid):
    (freezer / "cgroup.procs").write_text(str(pid))
    (freezer / "freezer.state").write_text("FROZEN")
    until(lambda: (freezer / "freezer.state").read_text() == "FROZEN\n")


def said_to_be_unkillable(rig, job):
    return rig.hurry(lambda: "cannot be killed" in (status := rig.status(job))["reason"] and status)


@on_both_kinds
@pytest.mark.parametrize("uses_cgroups", [True, False], ids=["cgroups", "polling"])
@pytest.mark.parametrize("script", ["echo $$; exec sleep 600", "sleep 600 & echo $!; wait"], ids=["first", "child"])
def test_job_past_its_limit_says_that_it_cannot_be_killed(rig, promises, freezer, uses_cgroups, script):
    rig.uses_cgroups = uses_cgroups
    (pid,) = rig.configure().start().pids(promises.script("job", then=script, options="--time 2s --grace 0"))
    freeze(freezer, pid)
    status = said_to_be_unkillable(rig, "job")
    assert (status["state"], status["reason_code"]) == ("running", "unkillable")
    assert status["reason"].startswith(f"past its time limit, but cannot be killed: process {pid} is frozen")
    assert rig.ask("load")["cpus"][0] == 1
    (freezer / "freezer.state").write_text("THAWED")
    assert [job["state"] for job in promises.check()] == ["timeout"]


@on_both_kinds
def test_killed_job_says_so_only_then_and_ends_cancelled(rig, promises, freezer):
    (pid,) = rig.start().pids(promises.script("job", then="echo $$; exec sleep 600"))
    freeze(freezer, pid)
    for _ in range(4):
        rig.skip(5)
    assert rig.status("job")["reason"] == "running"
    rig.kill("job", grace=0)
    status = said_to_be_unkillable(rig, "job")
    assert status["reason_code"] == "stopping" and status["reason"].startswith("stopping, but cannot be killed")
    rig.skip(60)  # on a shared spool the daemon now gives up on the launcher
    assert said_to_be_unkillable(rig.restart(), "job")["reason_code"] == "stopping"
    (freezer / "freezer.state").write_text("THAWED")
    assert [job["state"] for job in promises.check()] == ["cancelled"]
