"""Lets ``srun`` show that it is one, so that whoever signals or stops its job deals with its tasks instead.

The mark is the process's name. It needs no file, and an exec clears it.
"""

from __future__ import annotations

import signal

NAME = "spooler-srun"
JOB_IS_STOPPING = signal.SIGRTMAX - 7
"""The signal that tells ``srun`` that its tasks get their TERM and their grace from the job's supervisor."""


def mark() -> None:
    """Marks this process. It must already catch ``JOB_IS_STOPPING``."""
    with open("/proc/self/comm", "w") as name:
        name.write(NAME)
