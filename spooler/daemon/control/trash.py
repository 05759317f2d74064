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
    """The bytes that deleting a folder would free. A file with another hard link does not count."""
    total = 0
    for parent, folders, files in () if folder.is_symlink() else os.walk(folder):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                found = os.lstat(os.path.join(parent, name))
                total += found.st_blocks * 512 if found.st_nlink == 1 or stat.S_ISDIR(found.st_mode) else 0
    return total


def empty(boxes: Boxes) -> None:
    """Deletes all that is in a user's trash, including what an interrupted ``clean`` left there."""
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
            pass  # another clean is deleting it
        except (OSError, RecursionError) as error:
            raise SpoolError(f"cannot delete all of {entry}: {explain(error)}") from None
