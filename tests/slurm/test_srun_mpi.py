"""An MPI program under srun either finds its other ranks or fails."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from integrations.test_mpi import LOOPBACK_UP

from harness import text_of, until, write

RANK = """
import os, signal, sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
def report(*_):
    print(os.environ["SLURM_PROCID"], "is", world.rank, "of", world.allreduce(1))
    sys.exit()
if sys.argv[1:] == ["abort"] and world.rank == 1:
    world.Abort(7)
signal.signal(signal.SIGTERM, report)
if sys.argv[1:]:
    print("ready")
    time.sleep(600)
report()
"""
LINKED = """
#include <stdio.h>
extern char ompi_mpi_comm_world;
int MPI_Init(void *, void *), MPI_Comm_size(void *, int *), MPI_Finalize(void);
int main(void) {
    int size;
    MPI_Init(0, 0);
    MPI_Comm_size(&ompi_mpi_comm_world, &size);
    printf("size %d\\n", size);
    return MPI_Finalize();
}
"""
JOINED = ["0 is 0 of 3", "1 is 1 of 3", "2 is 2 of 3"]


@pytest.fixture
def start(slurm):
    """Submits a line of srun. mpirun listens on every address, so that gets a network that has only loopback."""
    apart = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
    if not shutil.which("mpirun") or subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("needs mpirun and a network namespace")
    write(slurm.cwd / "rank.py", RANK)
    srun = shlex.join([*apart, sys.executable, "-Sc", LOOPBACK_UP, str(slurm.programs / "srun")])
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return lambda words: slurm.sbatch("-n3", "-o", "out", "-e", "err", "--wrap", f"{srun} {words}", env=env)


def outcome(slurm, job):
    return slurm.spool.final(job)["exit_code"], sorted(text_of(slurm.cwd / "out").splitlines())


def test_the_ranks_find_each_other(slurm, start):
    assert outcome(slurm, start(f"--mpi=pmix {sys.executable} -m rank")) == (0, JOINED)
    assert text_of(slurm.cwd / "err") == ""


def test_a_program_that_is_linked_to_mpi_needs_no_flag(slurm, start):
    subprocess.run(["cc", write(slurm.cwd / "a.c", LINKED), "-o", "a", "-l:libmpi.so.40"], cwd=slurm.cwd, check=True)
    assert outcome(slurm, start("./a")) == (0, ["size 3"] * 3)


def test_a_program_that_is_not_known_for_one_fails_and_runs_no_lone_copies(slurm, start):
    code, lines = outcome(slurm, start(f"{sys.executable} -m rank"))
    assert code != 0 and lines == []


def test_an_abort_ends_the_step(slurm, start):
    assert outcome(slurm, start(f"--mpi=pmix {sys.executable} rank.py abort"))[0] != 0


def test_the_ranks_can_still_talk_during_a_stop(slurm, start):
    job = start(f"{sys.executable} rank.py wait")
    until(lambda: text_of(slurm.cwd / "out").count("ready") == 3)
    slurm.spool.kill(job)
    assert outcome(slurm, job)[1] == JOINED + ["ready"] * 3


def test_a_rank_that_looks_for_the_server_of_mpich_fails_the_step(slurm):
    done = slurm.run("srun", "-n2", "bash", "-c", "echo cmd=init >&$PMI_FD; read -u $PMI_FD || echo none", code=1)
    assert done.stdout == "none\nnone\n" and "write srun --mpi=pmix" in done.stderr
