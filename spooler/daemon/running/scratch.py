"""Makes and removes the private folder that a script with ``#SBATCH`` lines has as ``$SLURM_TMPDIR``.

It is removed once the attempt's processes are gone, and before its ending is committed. So after any crash the job is
still ``running``, and the daemon that adopts it removes the folder. All is done with the owner's rights.
"""

import asyncio
import contextlib
import os
import re

from spooler.daemon.store import trash
from spooler.daemon.store.outbox import Outbox
from spooler.host.mounts import Mounts
from spooler.model import durable
from spooler.model.errors import Refused
from spooler.model.states import ReasonCode
from spooler.model.status import Status


def make_scratch(job: Status, outbox: Outbox) -> str:
    """Returns the folder's path. It is there already if an earlier launcher died before the job began."""
    path = outbox.boxes.scratch_of(job.key, job.attempt)
    with outbox.account.acting():
        for folder in (outbox.boxes.scratch, path):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            if os.path.islink(folder):
                raise Refused(ReasonCode.CANNOT_START, f"cannot make its scratch folder: {folder} is a link; remove it")
    return path


def discard_leftovers(job: Status, outbox: Outbox, mounts: Mounts) -> None:
    """Moves to the trash the folders that an ended job still has, as after a rebuild of the ledger."""
    boxes = outbox.boxes
    with outbox.account.acting():
        is_there = not boxes.scratch.is_symlink() and boxes.scratch.is_dir()
        for name in os.listdir(boxes.scratch) if is_there else ():
            if re.match(rf"{job.id}[.-]", name) and not mounts.beneath(f"{boxes.scratch}/{name}"):
                boxes.trash.mkdir(0o700, exist_ok=True)
                durable.rename(boxes.scratch / name, boxes.trash / f"{job.id}-{os.urandom(4).hex()}")


async def remove_scratch(job: Status, outbox: Outbox, mounts: Mounts) -> list[str]:
    """Returns a note for the job if something is left."""
    path = outbox.boxes.scratch_of(job.key, job.attempt)

    def delete() -> str | None:
        with outbox.account.acting():
            if os.path.islink(outbox.boxes.scratch):
                return f"{outbox.boxes.scratch} has been replaced by a link"
            point = mounts.beneath(path)  # that mount may hang
            return f"unmount {point} first" if point else trash.delete(path)

    cause = await asyncio.to_thread(delete)
    return [f"cannot delete all of its scratch folder, {path}: {cause[:300]}"] if cause else []
