"""How one of Slurm's commands is started: by the program that ``install --slurm`` wrote, or without one."""

import os
import sys
from pathlib import Path

MARK = "# Written by spoolctl install --slurm."
# -I keeps the caller's PYTHONPATH, PYTHONHOME and user packages out, and leaves them in the environment for its jobs.
FLAGS = "-IXutf8"


def code_of(command: str) -> str:
    """Returns the line of Python that runs a command from this copy of Spooler."""
    packages = str(Path(__file__).parents[2])
    return f"import sys; sys.path.append({packages!a}); from spooler.slurm import run; run({command!r})"


def srun_words() -> list[str]:
    """Returns the words that start ``srun``, wherever it is installed or not."""
    return [sys.executable, FLAGS, "-c", code_of("srun")]


def has_srun_on_path() -> bool:
    paths = (Path(folder, "srun") for folder in os.get_exec_path())
    return next((path.is_absolute() and is_ours(path) for path in paths if os.access(path, os.X_OK)), False)


def is_ours(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with open(path, "rb") as file:
            return MARK.encode() in file.read(8192).split(b"\n")[:2]
    except OSError:
        return False
