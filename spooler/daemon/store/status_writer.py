"""Keeps each job's status.json in step with the ledger.

The file is only a copy, so it is written without a sync. Its row in the ledger stays marked as unsynced until the file
is on the disk, and a new daemon writes the file of every marked row again.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable

from spooler.daemon.faults import RETRY_AFTER, is_transient
from spooler.daemon.store.ledger import Ledger
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.turns import in_turns
from spooler.model.errors import explain
from spooler.model.status import Status
from spooler.model.target import Key

log = logging.getLogger(__name__)

_DELAY = 0.1
_SYNCED_AT_ONCE = 500
_MANY_TASKS = 1000  # each takes four syncs by itself, which cost the daemon more than all else in a leased task
_SYNC_EVERY = 30.0  # by then the kernel has written most of them anyway


class StatusWriter:
    """Writes status.json files, tries again those that did not fit on the disk, and syncs them in batches."""

    def __init__(self, ledger: Ledger, outbox_of: Callable[[str], Outbox]) -> None:
        self._ledger = ledger
        self._outbox_of = outbox_of
        self._delayed: dict[Key, Status] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._failed: dict[Key, tuple[Status, bool]] = {}
        """The statuses that could not be written, and whether each job still needs its link."""
        self._has_failed = asyncio.Event()
        self._unsynced: dict[Key, Status] = {}

    def write(self, status: Status, link: bool = False) -> bool:
        """Writes the file now, and with ``link`` points the job's name at its folder. False if it must be retried."""
        self._delayed.pop(status.key, None)
        link = link or self._failed.get(status.key, (None, False))[1]
        try:
            self._outbox_of(status.user).write_status(status)
            if link:
                self._outbox_of(status.user).link(status)
        except OSError as error:
            if status.key not in self._failed:
                log.warning("job %s: cannot write its status.json: %s", status.key, explain(error))
            if is_transient(error):
                self._failed[status.key] = status, link
                self._has_failed.set()
                return False
        self._failed.pop(status.key, None)
        self._unsynced[status.key] = status
        return True

    def note_written(self, status: Status) -> None:
        """Takes over a file that a launcher has written, to sync it in its turn."""
        self._unsynced[status.key] = status

    def write_soon(self, status: Status) -> None:
        """Writes the file a moment later, unless a newer status replaces this one first."""
        self._delayed[status.key] = status
        self._timer = self._timer or asyncio.get_running_loop().call_later(_DELAY, self.flush)

    def flush(self) -> None:
        """Writes the delayed files, with a sweep's after those of its tasks."""
        self._timer = None
        for status in sorted(self._delayed.values(), key=lambda status: status.task is None):
            self.write(status)

    async def keep_retrying(self) -> None:
        while await self._has_failed.wait():
            full_users = set()  # one user's full quota must not keep another's files back
            async for key in in_turns(list(self._failed)):
                status = self._delayed.get(key) or self._failed.get(key, (None,))[0]
                if status and status.user not in full_users and not self.write(status):
                    full_users.add(status.user)
            if self._failed:
                await asyncio.sleep(RETRY_AFTER)
            else:
                self._has_failed.clear()

    async def keep_syncing(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_EVERY)
            unsynced = list(self._unsynced.values())
            whole = await self._sync_large_sweeps(unsynced)
            for start in range(0, len(unsynced), _SYNCED_AT_ONCE):
                batch = unsynced[start : start + _SYNCED_AT_ONCE]
                with contextlib.suppress(OSError):  # they stay marked, for the next round
                    singly = [(self._outbox_of(status.user), status) for status in batch if status.id not in whole]
                    await asyncio.to_thread(_sync, singly)
                    done = [status.key for status in batch if self._unsynced.get(status.key) is status]
                    done = [key for key in done if key not in self._failed and key not in self._delayed]
                    self._ledger.mark_synced(done)
                    for key in done:
                        del self._unsynced[key]

    async def _sync_large_sweeps(self, unsynced: list[Status]) -> set[int]:
        """Syncs the whole filesystem of each sweep that has very many files to sync, and returns those sweeps' ids."""
        counts, synced = Counter(status.id for status in unsynced), set()
        for job_id, status in {status.id: status for status in unsynced if counts[status.id] >= _MANY_TASKS}.items():
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._outbox_of(status.user).sync_filesystem, status)
                synced.add(job_id)
        return synced


def _sync(batch: list[tuple[Outbox, Status]]) -> None:
    for outbox, status in batch:
        try:
            outbox.sync_status(status)
        except OSError as error:
            if is_transient(error):
                raise
