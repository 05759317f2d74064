"""Plans the steps of ``spoolctl install --slurm``, which writes a small program for each of Slurm's commands."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from spooler.client.admin.install import Step
from spooler.model import durable
from spooler.model.errors import SpoolError
from spooler.model.slurm_program import FLAGS, MARK, code_of, is_ours

COMMANDS = ("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")

_LONGEST_SHEBANG = 127


def plan(folder: Path) -> list[Step]:
    """Returns the steps. It changes nothing, and raises if any of the names is taken by another program."""
    if taken := [name for name in COMMANDS if os.path.lexists(folder / name) and not is_ours(folder / name)]:
        raise SpoolError(f"{folder} already has {', '.join(taken)}, which Spooler did not write; choose another folder")
    steps = [] if folder.is_dir() else [Step(f"create {folder}", partial(durable.make_folder, folder))]
    return [*steps, Step(f"write {', '.join(COMMANDS)} in {folder}", partial(_write_all, folder))]


def check_path(folder: Path, warn: Callable[[str], None]) -> None:
    """Warns if the commands in this folder will not be found on PATH, or will hide others of the same names."""
    on_path = list(dict.fromkeys(os.path.realpath(entry) for entry in os.get_exec_path()))
    real = os.path.realpath(folder)
    place = on_path.index(real) if real in on_path else None
    if place is None:
        warn(f'{folder} is not on your PATH; add it with: export PATH={shlex.quote(str(folder))}:"$PATH"')
    for index, entry in enumerate(on_path):
        if entry != real and (others := ", ".join(_other_programs(Path(entry)))):
            if place is not None and index < place:
                warn(f"{entry} comes earlier on your PATH, so its {others} will run instead of Spooler's")
            else:
                warn(f"with {folder} first on your PATH, Spooler's commands hide {others} in {entry}")


def _other_programs(folder: Path) -> Iterator[str]:
    return (name for name in COMMANDS if os.access(folder / name, os.X_OK) and not is_ours(folder / name))


def _write_all(folder: Path) -> None:
    """Writes every program under a hidden name before it renames any, so that a full disk leaves none."""
    staged = {folder / f".{name}.new": name for name in COMMANDS}
    try:
        for path, name in staged.items():
            path.unlink(missing_ok=True)
            durable.create(path, os.fsencode(_program(name)), 0o777)
        for path, name in staged.items():
            durable.rename(path, folder / name)
    except PermissionError:
        raise SpoolError(f"you cannot write to {folder}; choose a folder of your own, such as ~/.local/bin") from None
    finally:
        for path in filter(os.path.lexists, staged):
            path.unlink()


def _program(command: str) -> str:
    """Returns a program's text. It names this Python and this copy of Spooler, whatever environment is active."""
    python, code = sys.executable, code_of(command)
    shebang = f"#!{python} {FLAGS}"
    if len(os.fsencode(shebang)) <= _LONGEST_SHEBANG and python.isascii() and python.split() == [python]:
        return f"{shebang}\n{MARK}\n{code}\n"
    # Unlike sh, bash passes on exported functions and variables with unusual names. -p keeps it from reading BASH_ENV.
    return f'#!/bin/bash -p\n{MARK}\nexec {shlex.join([python, FLAGS, "-c", code])} "$@"\n'
