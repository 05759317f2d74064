"""On a shared spool, the daemon's own hand on an attempt. A launcher is its user's, and may be made to shirk."""

import asyncio
import contextlib
import logging
import math
import os
import signal

from spooler.daemon.store.attempt_record import POLL, AttemptRecord
from spooler.executor import protocol
from spooler.executor.protocol import Stop
from spooler.executor.system import cgroup, procfs
from spooler.host.processes import Strays
from spooler.model.layout import JobFolder

log = logging.getLogger(__name__)

SLACK = 5.0
_LAUNCHERS_LAST_CHANCE = 30.0


class KillTimer:
    def __init__(self, record: AttemptRecord, uid: int, folder: JobFolder) -> None:
        self.forced: str | None = None
        """Why the job was killed, if the daemon had to do it."""
        self.given_up = asyncio.Event()
        """Set when the launcher is no longer worth waiting for."""
        self._has_struck = False
        self._record = record
        self._uid = uid
        self._folder = folder
        self._timer: asyncio.TimerHandle | None = None

    def arm(self, kill_at: float) -> None:
        """The monotonic time by which the launcher should have killed the job."""
        if not self._has_struck and kill_at + SLACK < (self._timer.when() if self._timer else math.inf):
            self.disarm()
            self._timer = asyncio.get_running_loop().call_at(kill_at + SLACK, self._force)

    def disarm(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _force(self) -> None:
        self._has_struck = True  # from here on, no further order can put off the end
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
        with contextlib.suppress(OSError):
            if (launcher := self._record.spawned()) and procfs.is_alive(launcher):
                os.killpg(launcher.pid, signal.SIGKILL)
        self.given_up.set()

    async def sweep(self) -> None:
        """Without a cgroup, a launcher's word that the job is over is made true, at the cost of the launcher."""
        if launcher := self._record.spawned():
            strays = Strays(launcher, self._uid, self._folder.path)
            while pids := await asyncio.to_thread(strays.find):
                procfs.send(pids, signal.SIGKILL)
                await asyncio.sleep(POLL / 10)
