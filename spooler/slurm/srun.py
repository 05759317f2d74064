"""``srun``: starts a command's tasks inside a job. Outside one, it queues a job for them and stays connected to it."""

import os

from spooler.model.errors import SpoolError
from spooler.slurm import flags as known
from spooler.slurm.command_line import VERSION

_HELP = """\
Usage: srun [OPTIONS] COMMAND [ARGUMENT]...

In a job, starts the command once for each task, on this machine. Elsewhere,
queues a job with sbatch's flags, and runs the tasks in that.

  Resources  -n, -c, -G, --gres=gpu:N, --gpus-per-task, --exact, --overlap, -O,
             --cpu-bind=none, -t, -I
  Files      -o, -e, -i, --open-mode, -l, -u, --pty, -D, --export
  Failures   -K, -W
  Other      --jobid, --mpi, -J, -Q"""


def main(argv: list[str]) -> int:
    flags, command = known.read(argv, known.SRUN, "srun")
    if flags.keys() & {"help", "usage", "version"}:
        print(VERSION if "version" in flags else _HELP)
        return 0
    if flags.get("mpi") == "list":
        print("MPI plugin types are...", "none", "pmi2", "pmix", sep="\n\t")
        return 0
    if not command:
        raise SpoolError("No command given to execute")
    flags = known.from_variables(os.environ) | flags
    own_id = os.environ.get("SLURM_JOB_ID") or os.environ.get("SPOOL_JOB_ID")
    if "SPOOL_JOB_DIR" in os.environ and flags.get("jobid", own_id) == own_id:
        from spooler.slurm.step.run import run

        return run(flags, command)
    from spooler.slurm import allocation  # a step does not pay for the client

    return allocation.run_in_job(flags, command) if "jobid" in flags else allocation.run_in_new_job(flags, command)
