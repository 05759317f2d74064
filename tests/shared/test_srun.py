"""srun with real uids."""

import shlex
from concurrent.futures import ThreadPoolExecutor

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


def test_only_its_owner_can_signal_or_enter_a_job_of_salloc(shared):
    shared.configure(cpus=2).start().ctl("install", "--slurm", shared.scratch / "bin", umask=0o022)
    alice, bob = map(shared.user, ("alice", "bob"))
    setup = f"export SPOOL_DIR={shared.root} PATH={shared.scratch}/bin:/usr/bin;"
    rank = "trap 'id -u; exit 0' USR1; touch ready-$SLURM_PROCID; sleep 600 & wait"
    with ThreadPoolExecutor() as threads:
        salloc = threads.submit(alice.shell, f"{setup} salloc -Q -n2 srun sh -c {shlex.quote(rank)} </dev/null")
        try:
            until(lambda: len(list(alice.home.glob("ready-*"))) == 2)
            for line in ("scancel -s USR1 1", "srun --jobid 1 --overlap true"):
                assert bob.shell(f"{setup} {line}").returncode == 1
            assert alice.shell(f"{setup} srun --jobid 1 --overlap -n1 id -u").stdout == "61001\n"
            assert alice.shell(f"{setup} scancel -s USR1 1").returncode == 0
            assert (salloc.result(60).returncode, salloc.result().stdout) == (0, "61001\n" * 2)
        finally:
            alice.shell(f"{setup} scancel 1")
