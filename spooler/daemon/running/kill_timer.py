"""Kills a job that is past its deadline, if its launcher has not.

Users control their own launchers, so on a shared spool the daemon cannot rely on them to do it. This runs as root, and
believes only the daemon's own lines of the record.
"""

import asyncio
import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

from spooler.daemon.store.attempt_record import POLL, AttemptRecord
from spooler.executor import protocol
from spooler.executor.protocol import Stop
from spooler.executor.system import cgroup, procfs
from spooler.host.processes import OrphanFinder
from spooler.model.layout import JobFolder

log = logging.getLogger(__name__)

SLACK = 5.0
_LAUNCHERS_LAST_CHANCE = 30.0
_DELIVERY_TAKES = 3600.0


class NoKillTimer:
    """Stands in for a ``KillTimer`` where the launcher is trusted. It leaves everything to the launcher."""

    forced: str | None = None
    """Why the job was killed, if the daemon had to do it."""
    start_patience = math.inf
    """For how many seconds a start is tried again through a full disk or the like, while the job keeps its booking."""
    kills_leftovers = False
    """Whether ``kill_leftovers`` does anything, and so ends the launcher."""

    def set_deadline(self, kill_at: float) -> None:
        """Sets the monotonic time by which the launcher should have killed the job for its time limit."""

    def expect_stop_by(self, kill_at: float) -> None:
        """Sets the time by which the launcher should have obeyed an order to stop.

        A later order cannot put it off.
        """

    def disarm(self) -> None:
        pass

    def follow_move(self, folder: JobFolder) -> None:
        """Takes the folder of the task that a lease has moved on to."""

    @property
    def has_given_up(self) -> bool:
        """Whether the launcher is no longer worth waiting for."""
        return False

    async def unless_given_up(self, waiting: Coroutine[Any, Any, bool]) -> bool:
        """The result of a wait for the launcher, or False if the timer gives up on it first."""
        return await waiting

    async def kill_leftovers(self) -> None:
        """Kills the launcher and every other process that is left of an attempt with no cgroup."""


class KillTimer(NoKillTimer):
    """The daemon's own timer for one attempt. It fires a little after the launcher should have acted.

    The launcher gets more time while ``is_delivering``, since other users then have what the job had booked.
    """

    start_patience = 40.0  # others are waiting for what the job has booked, whatever its owner's quota
    kills_leftovers = True

    def __init__(self, record: AttemptRecord, uid: int, folder: JobFolder, is_delivering: Callable[[], bool]) -> None:
        self._is_delivering = is_delivering
        self._record = record
        self._uid = uid
        self._folder = folder
        self._deadline = self._stop_by = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._fired_at: float | None = None
        self._has_given_up = False
        self._wait: asyncio.Timeout | None = None

    def set_deadline(self, kill_at: float) -> None:
        self._deadline = kill_at
        self._arm()

    def expect_stop_by(self, kill_at: float) -> None:
        self._stop_by = min(self._stop_by, kill_at)
        self._arm()

    def follow_move(self, folder: JobFolder) -> None:
        self._folder = folder

    def _arm(self) -> None:
        if not self._fired_at:
            self.disarm()
            if (due := min(self._deadline, self._stop_by) + SLACK) < math.inf:
                self._timer = asyncio.get_running_loop().call_at(due, self._force)

    def disarm(self) -> None:
        if self._timer:
            self._timer.cancel()

    @property
    def has_given_up(self) -> bool:
        return self._has_given_up

    async def unless_given_up(self, waiting: Coroutine[Any, Any, bool]) -> bool:
        try:
            async with asyncio.timeout(0 if self._has_given_up else None) as self._wait:
                return await waiting
        except TimeoutError:
            return False
        finally:
            self._wait = None

    def _force(self) -> None:
        self._fired_at = self._fired_at or time.monotonic()  # from here on, no further order can put off the end
        with contextlib.suppress(OSError):
            record, launcher = self._record.read(), self._record.spawned()
            launcher = launcher if launcher and procfs.is_alive(launcher) else None
            pids = (
                cgroup.members(record.cgroup) if record.cgroup else procfs.descendants(launcher.pid) if launcher else []
            )
            if pids:
                log.warning("%s: its launcher did not kill it in time, so the daemon does", self._folder.path.name)
                self.forced = record.stop.why if record.stop else protocol.TIME
                if record.cgroup:
                    cgroup.kill(record.cgroup)
                else:
                    procfs.send(pids, signal.SIGKILL)
            procfs.send([launcher.pid] if launcher else (), signal.SIGCONT)
            if pids and not record.stop:
                self._record.append(stop=Stop(0, protocol.TIME))
        self._timer = asyncio.get_running_loop().call_later(_LAUNCHERS_LAST_CHANCE, self._give_up)

    def _give_up(self) -> None:
        if self._is_delivering() and time.monotonic() < (self._fired_at or 0) + _DELIVERY_TAKES:
            self._force()
            return
        with contextlib.suppress(OSError):
            if (launcher := self._record.spawned()) and procfs.is_alive(launcher):
                os.killpg(launcher.pid, signal.SIGKILL)
        self._has_given_up = True
        if self._wait and not self._wait.expired():
            self._wait.reschedule(0)

    async def kill_leftovers(self) -> None:
        if launcher := self._record.spawned():
            finder = OrphanFinder(launcher, self._uid, self._folder.path)
            while pids := await asyncio.to_thread(finder.find):
                procfs.send(pids, signal.SIGKILL)
                await asyncio.sleep(POLL / 10)
