"""Lets ``srun`` show that it is one, so that whoever signals or stops its job deals with its tasks instead.

The mark is the process's name. It needs no file, and an exec clears it.
"""

from __future__ import annotations

import signal

NAME = "spooler-srun"
HELPER = "spooler-mpi"
"""The name of a child of ``srun`` that is no task. The tasks need it, and what it runs, for as long as they live."""
JOB_IS_STOPPING = signal.SIGRTMAX - 7
"""The signal that tells ``srun`` that its tasks get their TERM and their grace from the job's supervisor."""


def mark(name: str = NAME) -> None:
    """Marks this process. An ``srun`` must already catch ``JOB_IS_STOPPING``."""
    with open("/proc/self/comm", "w") as file:
        file.write(name)
