"""srun with real uids."""

import shlex

import pytest

from harness import until

pytestmark = pytest.mark.xdist_group("shared")


def test_the_ranks_of_a_dropped_script_are_its_owners_and_are_stopped_with_it(shared):
    alice = shared.configure(cpus=2).start().user("alice")
    rank = "trap 'echo saved $SLURM_PROCID; exit' TERM; echo $(id -u) $SLURM_PROCID; sleep 600 & wait"
    alice.drop("job.sh", f"#!/bin/sh\n#SBATCH -n 2\nsrun bash -c {shlex.quote(rank)}\necho next\n")
    alice.when("job.sh", state="running")
    until(lambda: alice.stdout(1).count("61001") == 2)
    alice.kill(1)
    assert sorted(alice.stdout(alice.final(1)).splitlines()) == ["61001 0", "61001 1", "saved 0", "saved 1"]
