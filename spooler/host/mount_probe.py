"""Checks that a foreign mount answers just before the daemon itself enters it.

This is for what cannot be handed to a path worker: a job's folder that its owner has moved to another disk, and a
rebuild. The check is a process of the user's, since a thread that hangs could not be ended.
"""

import contextlib
import errno
import subprocess
import sys
import threading
import time

from spooler.host import rights
from spooler.host.account import Account, libraries
from spooler.host.mounts import Mount, Mounts, Resolver
from spooler.host.rights import Rights
from spooler.model import following

_FRESH_FOR = 1.0
_FOLDERS_FRESH_FOR = 0.05
"""How long the folders above a path count as resolved. A sweep's tasks all have the same ones."""
_ON_LOOP = 0.15
_OFF_LOOP = 2.0
_PROBE = "import os, sys; [os.statvfs(path) for path in sys.argv[1:]]"


class NoAnswer(BlockingIOError):
    """A path leads to a mount that has not answered in time."""


class MountProbes(following.Watcher):
    """Raises ``NoAnswer`` before a path on a mount that hangs. Only the first path there costs a wait."""

    def __init__(self, mounts: Mounts) -> None:
        self.is_serving = False
        """Whether a wait on the loop would hold up anyone."""
        self._mounts = mounts
        self._lock = threading.Lock()
        self._probes: dict[tuple[Rights | None, Mount], tuple[subprocess.Popen[bytes], float]] = {}
        """The latest process for each user and mount, and when it was started."""
        self._resolvers: dict[Rights | None, tuple[Resolver, float]] = {}
        """The latest resolver for each user, and when it was made."""

    def before_path(self, path: str) -> None:
        if not (where := self._resolver().crossing(path)) or not where.mount:
            return
        process, began = self._probe(where.mount, where.path)
        is_on_loop = self.is_serving and threading.current_thread() is threading.main_thread()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, began + (_ON_LOOP if is_on_loop else _OFF_LOOP) - time.monotonic()))
        if process.returncode is None:
            raise NoAnswer(errno.EAGAIN, f"{where.path} does not answer")

    def _resolver(self) -> Resolver:
        known, now = self._resolvers.get(user := rights.of_thread()), time.monotonic()
        if not known or now > known[1] + _FOLDERS_FRESH_FOR or not known[0].knows(self._mounts):
            known = self._resolvers[user] = Resolver(self._mounts), now
        return known[0]

    def _probe(self, mount: Mount, path: str) -> tuple[subprocess.Popen[bytes], float]:
        user = rights.of_thread()
        with self._lock:
            known = self._probes.get((user, mount))
            if not known or (known[0].poll() is not None and time.monotonic() > known[1] + _FRESH_FOR):
                account, quiet = Account("", user.uid if user else 0, "/", "", user), subprocess.DEVNULL
                argv = [sys.executable, "-I", "-S", "-c", _PROBE, mount.point, path]
                with rights.acting_as(None):
                    process = account.start(argv, libraries(), None, stdin=quiet, stdout=quiet, stderr=quiet)
                known = self._probes[user, mount] = process, time.monotonic()
            return known

    def close(self) -> None:
        for process, _ in list(self._probes.values()):
            process.kill()
