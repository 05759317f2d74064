"""Slurm's commands, installed as a user installs them, on a real spool."""

import os
import subprocess

import pytest

from harness import SPOOLCTL


class Slurm:
    """Runs the commands in the spool's scratch folder. They are on the PATH of ``spool.env``, and so of its jobs."""

    def __init__(self, spool, programs):
        self.spool, self.programs, self.cwd = spool, programs, spool.scratch
        spool.env["PATH"] = f"{programs}:{spool.env['PATH']}"

    def run(self, *words, code=0, env=None, **run):
        """Any program. With ``code=None``, its exit code is not checked."""
        run = {"cwd": self.cwd, "text": True, "errors": "surrogateescape"} | run
        done = subprocess.run(list(map(str, words)), env=self.spool.env | (env or {}), capture_output=True, **run)
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done

    def out(self, *words, **run):
        return self.run(*words, **run).stdout

    def sbatch(self, *words, **run):
        return int(self.out("sbatch", "--parsable", *words, **run))


@pytest.fixture(scope="session")
def slurm_programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm-bin")
    subprocess.run([SPOOLCTL, "install", "--slurm", folder], check=True, capture_output=True)
    return folder


@pytest.fixture
def idle_slurm(idle, slurm_programs):
    """The commands, on a spool whose daemon has not been started."""
    return Slurm(idle, slurm_programs)


@pytest.fixture
def slurm(idle_slurm):
    """The commands, on a running spool with 4 CPUs."""
    idle_slurm.spool.configure(cpus=4).start()
    return idle_slurm


@pytest.fixture(scope="session")
def judges_python():
    """The interpreter that has the packages which drive Slurm. It need not have Spooler."""
    return os.environ.get("JUDGES_PYTHON") or pytest.skip("needs $JUDGES_PYTHON; run make test-slurm")
