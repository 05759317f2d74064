"""How Slurm's commands report: notes and errors go to stderr, after the command's name."""

import sys

from spooler.model.errors import SpoolError
from spooler.model.text import printable


class Failure(SpoolError):
    """An error for which Slurm's command has an exit code of its own. Any other SpoolError exits 1."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def warn(message: str) -> None:
    print(f"{sys.argv[0]}: {printable(message)}", file=sys.stderr, flush=True)
