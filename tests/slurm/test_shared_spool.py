"""Slurm's commands between real uids."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import until


@pytest.fixture
def run_as(shared):
    shared.start().ctl("install", "--slurm", shared.scratch / "bin")

    def run_as(name, line, code=0):
        done = shared.user(name).shell(f"export SPOOL_DIR={shared.root} PATH={shared.scratch}/bin:/usr/bin; {line}")
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    run_as("alice", "sbatch -J secret --comment secret -o secret -a 0-9%1 --wrap 'sleep 100 # secret'")
    until(lambda: shared.status(1)["state"] == "running")
    return run_as


def test_others_see_a_jobs_state_but_none_of_its_text(run_as):
    assert run_as("bob", "squeue -ho '%i %u %t %j %k %o %Z'") == (
        "1_[1-9%1] alice PD - (null) (null) (null)\n1_0 alice R - (null) (null) (null)\n"
    )
    assert "secret" not in run_as("bob", "scontrol show job 1; sacct -aPo jobname,comment,workdir; squeue -O stdout:")
    assert run_as("bob", "squeue -h --me; squeue -hn secret; squeue -hn -; sacct -n") == ""
    assert run_as("alice", "squeue -h --me -t R -o %j; sacct -nPXo jobid") == "secret\n1_0\n1_[1-9%1]\n"


def test_only_the_owner_and_an_admin_change_a_job(run_as, shared):
    run_as("bob", "sbatch -H --wrap true")
    for line in ("scancel 1 2", "scancel -u alice", "scancel -bs USR1 1_0", "scontrol hold 1", "scontrol requeue 1_0"):
        assert "Access/permission denied" in run_as("bob", line, code=1)
    run_as("bob", "scancel -n secret; scancel -t PD")
    run_as("carol", "scancel -t PD")  # an admin's selection is of her own jobs too, unless it names a user
    assert (shared.status(1)["tasks"], shared.status(2)["state"]) == ({"queued": 9, "running": 1}, "cancelled")
    run_as("carol", "scontrol hold 1")
    assert run_as("alice", "squeue -ht PD -o %r") == "JobHeldAdmin\n"
    assert "an admin has held" in run_as("alice", "scontrol release 1", code=1)
    run_as("carol", "scancel -u alice")
    assert shared.final(1)["state"] == "cancelled"


def test_sbatch_waits_for_a_daemon_that_restarts(run_as, shared):
    shared.end()
    with ThreadPoolExecutor() as threads:
        said = threads.submit(run_as, "alice", "sbatch -H --wrap true")
        until(lambda: any(not name.startswith(".") for name in os.listdir(shared.user("alice").inbox)))
        shared.start()
        assert said.result() == "Submitted batch job 2\n"
