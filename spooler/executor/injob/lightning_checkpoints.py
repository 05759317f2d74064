"""Keeps the checkpoint of each of a job's Lightning fits, in ``checkpoints/KIND-NUMBER/SERIAL.ckpt``.

A job may fit several times, and each attempt must find the right checkpoint for each. Fits are told apart by their
kind, and those of one kind by their order within the attempt. A checkpoint is a file, or a folder if it is sharded.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from pathlib import Path

from ..system import disk


def claim(job: Path, attempt: int, kind: str) -> Path:
    """Returns the folder of the first fit of this kind that the attempt has not begun yet."""
    for number in itertools.count(1):
        folder = job / "checkpoints" / f"{kind}-{number}"
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (folder / f".attempt-{attempt}").touch(exist_ok=False)
            break
    for each in (folder.parent, job):
        disk.sync(str(each))
    _remove(draft(folder))
    return folder


def latest(folder: Path) -> Path | None:
    return max(_saved(folder), default=None)


def draft(folder: Path) -> Path:
    """Returns where to write the next checkpoint. Lightning's own write can be cut short between filesystems."""
    return folder / ".new.ckpt"


def publish(folder: Path) -> None:
    """Makes the draft the latest checkpoint, and deletes the earlier ones once it is on the disk."""
    new, earlier = draft(folder), _saved(folder)
    for path in (*new.rglob("*"), new):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    new.rename(folder / f"{max((int(path.stem) for path in earlier), default=0) + 1:09}.ckpt")
    disk.sync(str(folder))
    for path in earlier:
        _remove(path)


def _saved(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.ckpt") if path.stem.isdecimal()]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
