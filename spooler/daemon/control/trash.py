"""Measuring and deleting job folders. Called in a thread, with the owner's rights. Links are never followed."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from spooler.daemon.store.outbox import make_writable
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Boxes


def size_of(folder: Path) -> int:
    """What deleting it would free, so a file that has another name elsewhere does not count."""
    total = 0
    for parent, folders, files in () if folder.is_symlink() else os.walk(folder):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                found = os.lstat(os.path.join(parent, name))
                total += found.st_blocks * 512 if found.st_nlink == 1 or stat.S_ISDIR(found.st_mode) else 0
    return total


def empty(boxes: Boxes) -> None:
    """Also finishes what an interrupted ``clean`` began."""
    for entry in boxes.trash.iterdir() if boxes.trash.is_dir() and not boxes.trash.is_symlink() else ():
        try:
            if entry.is_symlink() or not entry.is_dir():
                entry.unlink()
                continue
            for parent, folders, _ in os.walk(entry):
                for name in folders:
                    make_writable(Path(parent, name))
            shutil.rmtree(entry)
        except FileNotFoundError:
            pass  # another clean is at it
        except (OSError, RecursionError) as error:
            raise SpoolError(f"cannot delete all of {entry}: {explain(error)}") from None
