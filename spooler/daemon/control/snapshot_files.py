"""What ``clean`` has to know of snapshots. It is called with the owner's rights, and follows no link."""

import contextlib
import os

from spooler.model import durable, shared_files
from spooler.model.layout import STORE, Boxes
from spooler.model.status import Status

_NOT_RESULTS = ".unfinished", ".spares"


def undelivered(job: Status, boxes: Boxes) -> list[str]:
    """Returns the folders that hold files which an ended job wrote in its copy, and which are not in the project."""
    if not job.snapshot:
        return []
    folder = boxes.folder(job.name, job.id)
    has_kept = not os.path.islink(folder.where) and bool(_names_in(str(folder.kept)))
    return [*[str(folder.kept)] * has_kept, *(base for base in _copies(job, boxes) if not base.endswith(_NOT_RESULTS))]


def discard_copies(job: Status, boxes: Boxes) -> None:
    """Moves what is left of a job's copies to the trash."""
    for base in _copies(job, boxes) if job.snapshot else ():
        boxes.trash.mkdir(0o700, exist_ok=True)
        durable.rename(base, boxes.trash / f"{job.id}-{os.urandom(4).hex()}")


def free_store(boxes: Boxes) -> None:
    """Deletes the snapshots, the sources and the environments that no job links to any more."""
    with contextlib.suppress(OSError):
        if not os.path.islink(boxes.inbox / STORE):
            shared_files.tidy(boxes.inbox / STORE)


def _copies(job: Status, boxes: Boxes) -> list[str]:
    return [f"{boxes.copies}/{name}" for name in _names_in(str(boxes.copies)) if name.partition(".")[0] == str(job.id)]


def _names_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [] if os.path.islink(folder) else os.listdir(folder)
    return []
