"""Makes and deletes the private folder that a script with ``#SBATCH`` lines has as ``$SLURM_TMPDIR``.

All is done with the owner's rights. Deleting may take minutes, so a job's ending waits for it only briefly. Nothing
records what is still to be deleted: a daemon that starts deletes every folder that is no live job's.
"""

import asyncio
import contextlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterable

from spooler.daemon.store import trash
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.users import Users
from spooler.host.mounts import Mounts, Resolver
from spooler.model.errors import Refused
from spooler.model.states import ReasonCode
from spooler.model.status import Status

log = logging.getLogger(__name__)

_ENDING_WAITS = 2.0


class ScratchFolders:
    """The scratch folders of all users. Each user's are deleted one after another, so that they need one thread."""

    def __init__(self, mounts: Mounts, tasks: asyncio.TaskGroup) -> None:
        self._mounts = mounts
        self._tasks = tasks
        self._turns = defaultdict[int, asyncio.Lock](asyncio.Lock)

    def make(self, job: Status, outbox: Outbox) -> str:
        """Returns the folder's path. It is there already if an earlier launcher died before the job began."""
        path = outbox.boxes.scratch_of(job.key, job.attempt)
        with outbox.account.acting():
            if cause := self._obstacle(outbox, path) or (os.path.islink(path) and f"{path} is a link; remove it"):
                raise Refused(ReasonCode.CANNOT_START, f"cannot make its scratch folder: {cause}")
            for folder in (outbox.boxes.scratch, path):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder, 0o700)
        return path

    async def remove(self, job: Status, outbox: Outbox) -> tuple[str, ...]:
        """Deletes the folder of an attempt whose processes are gone. Returns a note if something has to stay."""
        path = outbox.boxes.scratch_of(job.key, job.attempt)
        with contextlib.suppress(OSError), outbox.account.acting():
            if not self._obstacle(outbox, path):
                with contextlib.suppress(FileNotFoundError):
                    os.rmdir(path)  # most jobs leave it empty
                return ()
        ended, _ = await asyncio.wait([self._tasks.create_task(self._delete(outbox, path))], timeout=_ENDING_WAITS)
        return tuple(note for task in ended if (note := task.result()))

    def remove_leftovers(self, users: Users, live: Iterable[Status]) -> None:
        """Begins to delete what earlier daemons have left. Call it before any attempt starts."""
        in_use = {users[job.user].outbox.boxes.scratch_of(job.key, job.attempt) for job in live if job.started}
        for outbox in (user.outbox for user in users):
            names = []
            with contextlib.suppress(OSError), outbox.account.acting():
                names = [] if self._obstacle(outbox) else os.listdir(outbox.boxes.scratch)
            for path in {f"{outbox.boxes.scratch}/{name}" for name in names} - in_use:
                self._tasks.create_task(self._delete(outbox, path))

    def _obstacle(self, outbox: Outbox, path: str = "") -> str | None:
        """Says what leads away from the spool's own filesystem, to one that may hang."""
        if crossing := Resolver(self._mounts).crossing(str(outbox.boxes.scratch)):
            return f"{outbox.boxes.scratch} leads to another filesystem, {crossing.path}; undo that"
        if os.path.islink(outbox.boxes.scratch):
            return f"{outbox.boxes.scratch} is a link; remove it"
        return f"unmount {point} first" if path and (point := self._mounts.beneath(path)) else None

    async def _delete(self, outbox: Outbox, path: str) -> str | None:
        called_off = threading.Event()

        def delete() -> str | None:
            try:
                with outbox.account.acting():
                    return self._obstacle(outbox, path) or trash.delete(path, called_off.is_set)
            except OSError as error:
                return error.strerror

        try:
            async with self._turns[outbox.account.uid]:
                cause = await asyncio.to_thread(delete)
        finally:
            called_off.set()  # a daemon that stops waits for its threads
        if not cause:
            return None
        log.warning("cannot delete all of %r: %r", path, cause[:300])
        return f"cannot delete all of its scratch folder, {path}: {cause[:300]}"
