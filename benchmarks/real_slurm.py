"""Slurm's own rate for an array of /bin/true: python benchmarks/real_slurm.py slurm_array prints it.

It uses the Slurm that is running on this machine, as that is configured, and sends no job to another node.
"""

import os
import socket
import subprocess
import time
from pathlib import Path

from measures import main, rate, scaled

from spooler.model.slurm_program import is_ours

TASKS = scaled(100)
_POLL = 0.2  # sbatch --wait looks ever more seldom, up to half a minute apart
_PATIENCE = 900


class NoSlurm(Exception):
    """Says why Slurm cannot be measured here."""


def slurm(command, *words):
    """Runs a command from the folder of the first sbatch on PATH that is not Spooler's, and returns what it prints."""
    paths = (Path(folder, "sbatch") for folder in os.get_exec_path())
    if not (sbatch := next((path for path in paths if os.access(path, os.X_OK) and not is_ours(path)), None)):
        raise NoSlurm("its sbatch is not on PATH")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SBATCH_", "SQUEUE_", "SINFO_"))}
    try:
        done = subprocess.run([sbatch.with_name(command), *words], env=env, capture_output=True, text=True)
    except OSError as error:
        raise NoSlurm(f"its {command} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise NoSlurm(f"its {command} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def own_node():
    """Returns this machine's name as a node, and a partition that has it."""
    nodes = map(str.split, slurm("sinfo", "--noheader", "--Node", "--states=idle", "--format=%n %N %R").splitlines())
    here = socket.gethostname().partition(".")[0]
    if not (found := next((rest for host, *rest in nodes if host.partition(".")[0] == here), None)):
        raise NoSlurm("this machine is not one of its idle nodes")
    return found


def slurm_array():
    (node, partition), name = own_node(), f"--name=bench-{os.urandom(4).hex()}"
    request = f"--nodelist={node}", f"--partition={partition}", "--mem=100M", "--time=1", "--wrap=/bin/true"

    def run(xs):
        slurm("sbatch", name.replace("--name", "--job-name"), f"--array=0-{len(xs) - 1}%2", *request)
        deadline = time.monotonic() + _PATIENCE
        while slurm("squeue", "--noheader", name):
            assert time.monotonic() < deadline, f"Slurm has not run the array in {_PATIENCE} s"
            time.sleep(_POLL)

    try:
        run(range(2))
        found = rate(TASKS, run)
    except BaseException:
        slurm("scancel", name)
        raise
    states = set(slurm("squeue", "--noheader", name, "--states=all", "--format=%T").split())
    assert states <= {"COMPLETED"}, f"some tasks ended as {states}"
    return found


if __name__ == "__main__":
    main(globals())
