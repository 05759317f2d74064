"""``salloc``: queues a job, and runs a command or the user's shell in it. There ``srun`` starts steps."""

import os

from spooler.cli.interactive.joining import own_shell
from spooler.model.status import Status
from spooler.slurm import allocation
from spooler.slurm import flags as known
from spooler.slurm.command_line import VERSION
from spooler.slurm.console import warn

_HELP = """\
Usage: salloc [OPTIONS] [COMMAND [ARGUMENT]...]

Queues a job with sbatch's flags, and runs the command or your shell in it.
The job ends with that command. At a terminal, Ctrl-] detaches."""
_OWN_FLAGS = ("no-bell", "quiet", "verbose")


def main(argv: list[str]) -> int:
    flags, command = known.read(argv, known.SALLOC, "salloc")
    if flags.keys() & {"help", "usage", "version"}:
        print(VERSION if "version" in flags else _HELP)
        return 0

    def announce(job: Status) -> None:
        if "quiet" not in flags:
            warn(f"Granted job allocation {job.id}")

    of_job = {"job-name": os.path.basename(command[0]) if command else "interactive"}
    of_job |= {name: value for name, value in flags.items() if name not in _OWN_FLAGS}
    command = command or [own_shell()]
    return allocation.join_new_job(of_job, command, allocation.kind_for(command), announce)
