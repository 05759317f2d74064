"""Slurm's commands, as a thin translation onto the client. ``spoolctl install --slurm DIR`` writes their programs.

Each command is the module of its name, with ``main(argv) -> int``. Installed programs call ``run``, so that must stay.
"""

import importlib
import os
import signal
import sys

from spooler.model.errors import SpoolError, explain
from spooler.slurm.console import Failure, warn


def run(command: str) -> None:
    """Runs a command with the arguments in ``sys.argv``, and ends the process with its exit code."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    sys.argv[0] = command
    os._exit(_exit_code(command, sys.argv[1:]))  # programs call these in loops, and Python's teardown would add a tenth


def _exit_code(command: str, argv: list[str]) -> int:
    try:
        try:
            code: int = importlib.import_module(f"spooler.slurm.{command}").main(argv)
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
        return code
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (SpoolError, OSError) as error:
        warn(f"error: {explain(error)}")
        return error.exit_code if isinstance(error, Failure) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
