"""Starts a notifier as its user, confines it, and waits until nothing of it is left.

A notifier outlives the daemon and keeps its own time limit. It inherits its record with a lock on it, as a launcher
does, so any daemon can tell whether it is still there, and read what it has done.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import subprocess
import sys
import time

from spooler.daemon.context import Context
from spooler.daemon.users import User
from spooler.executor.system import cgroup
from spooler.host import apprise_urls, helper
from spooler.host.account import libraries
from spooler.model import durable
from spooler.model.notification import NotifierRequest, Progress

_CPUS = 1.0
_POLL = 0.05
_OVERTIME = 10.0  # to start, and to kill what the command has left
_DYING_TAKES = 5.0
_MOST_RECORD = 64 << 10
_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from spooler.notifier.main import main; main()"


class NotifierProcess:
    """The record and the cgroup that belong to one notification, or one summary, through all its tries."""

    def __init__(self, context: Context, user: User, label: str, seconds: float) -> None:
        self._job_cgroups = context.job_cgroups
        self._user = user
        self._label = label
        self._seconds = seconds
        self._path = context.layout.notifier_records / f"{label}.{user.account.name}"

    async def adopt(self) -> Progress:
        """Waits for a notifier that an earlier daemon may have started, and returns what the record says."""
        if self._path.exists():
            await self._wait(None)
        return self._read()

    async def run(self, request: NotifierRequest) -> Progress:
        account = self._user.account
        self._job_cgroups.renew_scope()
        durable.make_folder(self._path.parent, 0o700)
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with open(descriptor, "ab") as record, open(account.private_file(), "w+b") as stdin:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if request.command:  # if a power cut lost the record, the command would run twice
                durable.sync(self._path.parent)
            stdin.write(json.dumps(request).encode())
            stdin.seek(0)
            argv = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _MAIN, *apprise_urls.import_path()]
            joiner = self._job_cgroups.joiner_for_notifier(account, self._label, request.memory, _CPUS)
            process = account.start(argv, libraries(), joiner, stdin=stdin, stdout=record, stderr=subprocess.DEVNULL)
        await self._wait(process)
        return self._read()

    def remove(self) -> None:
        if group := self._job_cgroups.of_notifier(self._user.account, self._label):
            cgroup.remove(group)
        with contextlib.suppress(OSError):  # the next daemon removes what is left
            os.unlink(self._path)

    async def _wait(self, process: subprocess.Popen[bytes] | None) -> None:
        """Waits for the notifier to exit, and kills what is left. Its user can stop it from keeping its own limit."""
        deadline = time.monotonic() + self._seconds + _OVERTIME
        while self._is_held() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL)
        if process:
            helper.kill_group(process)
        group, deadline = (
            self._job_cgroups.of_notifier(self._user.account, self._label),
            time.monotonic() + _DYING_TAKES,
        )
        while group and not cgroup.remove(group) and time.monotonic() < deadline:
            cgroup.kill(group)
            await asyncio.sleep(_POLL)

    def _is_held(self) -> bool:
        try:
            with open(self._path, "rb") as record:
                fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    def _read(self) -> Progress:
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as record:
            return Progress.parse(record.read(_MOST_RECORD))
        return Progress()
