"""Finds the interpreter that the ``python`` option means. The daemon and the checks at submit both ask here."""

import os
from collections.abc import Sequence

from spooler.model import following


def as_submitted(given: str) -> str:
    """Returns the option as a client sends it: a path is made absolute, and a name is left to be looked for."""
    given = os.path.expanduser(given)
    return os.path.abspath(given) if "/" in given or os.path.exists(given) else given


def find_python(given: str, cwd: str, folders: Sequence[str]) -> str | None:
    """Returns the path of the interpreter, for a job with this directory and these folders on its PATH.

    Links are not resolved, since a venv's python is one.
    """
    path = os.path.abspath(os.path.join(cwd, given))
    in_place = [f"{path}/bin/python", f"{path}/bin/python3", path]
    on_path = [os.path.abspath(os.path.join(cwd, folder, given)) for folder in folders if "/" not in given]
    return next(filter(following.is_file, in_place), None) or next(filter(can_run, on_path), None)


def can_run(path: str) -> bool:
    with following.Following(path):
        return os.access(path, os.X_OK, effective_ids=True) and os.path.isfile(path)
