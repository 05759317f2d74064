"""Saves and loads the files in a job's ``checkpoints/`` folder.

They are named ``SERIAL.pkl`` or ``SERIAL-step-STEP.pkl``, and the highest serial is the latest. The folder's lock is
held only for moments. A save in progress writes to a draft, which it keeps locked. An unlocked draft is therefore left
from a save that was killed. ``best_checkpoint.py`` keeps the best one beside them.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..paths import SPARE_CLOUDPICKLE_VARIABLE
from ..serialization import pickles
from ..system import disk
from . import best_checkpoint, locks

_KEPT = 3

_FOLDER, _LOCK = "checkpoints", ".lock"
_NAME = r"([0-9]+)(?:-step-(-?[0-9]+))?\.pkl"


class _Checkpoint(NamedTuple):
    """A checkpoint's file, with the numbers from its name."""

    serial: int
    step: int | None
    path: Path


def save(job: Path, value: object, step: int | None, score: best_checkpoint.Score | None = None) -> Path:
    folder = job / _FOLDER
    if not folder.is_dir():
        folder.mkdir(exist_ok=True)
        disk.sync(str(job))
    draft = folder / f".{os.urandom(8).hex()}.new"
    with contextlib.ExitStack() as stack:
        stack.callback(draft.unlink, missing_ok=True)
        with locks.held(folder / _LOCK):
            _remove_abandoned_drafts(folder)
            if score:
                best_checkpoint.check_same_goal(folder, score)
            file = stack.enter_context(open(draft, "xb"))
            fcntl.flock(file, fcntl.LOCK_EX)
        _dump(value, file)
        file.write(score.encode() if score else b"")
        file.flush()
        os.fsync(file.fileno())
        with locks.held(folder / _LOCK):
            if score:  # first, or an attempt that resumed from this checkpoint could have lost it as the best
                best_checkpoint.keep_if_better(draft, score)
            return _publish(draft, step)


def _open(path: str) -> BinaryIO:
    return open(path, "rb")


def load(job: Path, step: int | None, best: bool = False, opener: Callable[[str], BinaryIO] = _open) -> Any:
    folder = job / _FOLDER
    if best:
        if step is not None:
            raise TypeError("give a step or best=True, not both")
        with best_checkpoint.open_in(folder, opener) as kept_best:
            return _load(kept_best)
    found: list[_Checkpoint] = []
    with contextlib.ExitStack() as stack:
        file = None
        if folder.is_dir():
            with locks.held(folder / _LOCK):  # until the file is open, a save could remove it
                found = _newest_first(folder)
                if path := next((saved.path for saved in found if step in (None, saved.step)), None):
                    file = stack.enter_context(opener(str(path)))
        if file:
            return _load(file)
    if step is None:
        return None
    kept = ", ".join(map(str, sorted({saved.step for saved in found if saved.step is not None}))) or "none"
    raise FileNotFoundError(
        f"{folder} has no checkpoint of step {step}; steps kept: {kept}; leave the step out for the latest"
    )


def _import_cloudpickle() -> None:
    """Imports this interpreter's cloudpickle, or else the daemon's."""
    spare = os.environ.get(SPARE_CLOUDPICKLE_VARIABLE, "")
    pickles.import_cloudpickle(spare if spare and os.access(f"{spare}/__init__.py", os.R_OK) else None)


def _load(file: BinaryIO) -> Any:
    try:
        return pickles.load_from(file)
    except ModuleNotFoundError as error:
        if error.name != "cloudpickle":
            raise
    _import_cloudpickle()
    file.seek(0)
    return pickles.load_from(file)


def _dump(value: object, file: BinaryIO) -> None:
    """Pickles the value with ``pickle``, or with cloudpickle if that fails."""
    try:
        pickle.dump(value, file, protocol=5)
        return
    except Exception as error:
        if disk.is_full(error) or isinstance(error, MemoryError):
            raise
        try:
            _import_cloudpickle()
        except ImportError:
            raise _pickling_error(error, "install cloudpickle, or leave that part out") from error
    file.seek(0)
    file.truncate()
    try:
        pickles.dump(value, file, parsl=False)
    except pickles.Unpicklable as error:
        cause = error.__cause__ or error
        if not isinstance(cause, Exception):  # Ctrl-C, or a signal handler's sys.exit
            raise cause from None
        raise _pickling_error(cause, "leave that part out") from cause


def _pickling_error(cause: Exception, remedy: str) -> pickle.PicklingError:
    return pickle.PicklingError(f"the checkpoint cannot be pickled: {type(cause).__name__}: {cause}; {remedy}")


def _publish(draft: Path, step: int | None) -> Path:
    """Renames a draft to be the newest checkpoint, and deletes the earlier ones that are no longer kept."""
    folder = draft.parent
    earlier = _newest_first(folder)
    serial = earlier[0].serial + 1 if earlier else 1
    path = folder / (f"{serial:06}.pkl" if step is None else f"{serial:06}-step-{step}.pkl")
    os.rename(draft, path)
    disk.sync(str(folder))  # the new one must be on the disk before any earlier one is deleted
    kept = [step]
    for saved in earlier:
        if len(kept) < _KEPT and (saved.step is None or saved.step not in kept):
            kept.append(saved.step)
        else:
            saved.path.unlink(missing_ok=True)
    return path


def _newest_first(folder: Path) -> list[_Checkpoint]:
    names = filter(None, (re.fullmatch(_NAME, name) for name in os.listdir(folder)))
    found = (_Checkpoint(int(name[1]), int(name[2]) if name[2] else None, folder / name[0]) for name in names)
    return sorted(found, key=lambda saved: saved.serial, reverse=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(".*.new"):
        with contextlib.suppress(OSError), open(draft, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()
