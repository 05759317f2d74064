"""Measuring and deleting job folders, with the user's own rights. Links are never followed."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Boxes


def size_of(folder: Path) -> int:
    """What deleting it would free, so a file that has another name elsewhere does not count."""
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                found = os.lstat(os.path.join(parent, name))
                total += found.st_blocks * 512 if found.st_nlink == 1 or stat.S_ISDIR(found.st_mode) else 0
    return total


def empty(boxes: Boxes) -> None:
    """Also finishes what an interrupted ``clean`` began."""
    for entry in boxes.trash.iterdir() if boxes.trash.is_dir() else ():
        try:
            if entry.is_symlink():
                entry.unlink()
                continue
            for parent, folders, _ in os.walk(entry):
                for path in (os.path.join(parent, name) for name in folders):
                    if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                        os.chmod(path, stat.S_IRWXU)
            shutil.rmtree(entry)
        except FileNotFoundError:
            pass  # another clean is at it
        except OSError as error:
            raise SpoolError(f"cannot delete all of {entry}: {explain(error)}") from None
