"""Runs the functions that follow users' paths, so that a filesystem which hangs stops only the job that needs it.

Such a function marks each path with ``model/following.py``, and changes nothing. It is first run on the loop, with the
user's rights. If it is about to enter a foreign mount, it is stopped there and run again in the user's path worker
(``host/path_worker.py``). The user controls that process, so the caller must check what it returns.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from spooler.daemon.faults import RETRY_AFTER, is_transient
from spooler.daemon.resources.job_cgroups import JobCgroups
from spooler.executor.paths import IMPORT_FOLDER
from spooler.host import helper
from spooler.host.account import Account, libraries
from spooler.host.mounts import Crossing, Mount, Mounts, Resolver
from spooler.model import following
from spooler.model.errors import Refused, SpoolError
from spooler.model.states import ReasonCode

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.5
"""A path does not answer if a call is at it in two looks running."""
_PATIENCE = 5.0
"""How long to wait for a worker that names no path."""
_CALLS_TO_A_MOUNT = 8
_WORKERS_TO_TRY = 3
_IDLE_FOR = 60.0
_MOST_REPLY = 20 << 20
_MOST_PATH = 1000
_MAIN = "import sys; sys.path.append(sys.argv[1]); from spooler.host.path_worker import main; main()"

OnWait = Callable[[str], None]
"""Is given the reason for the job's status, once a path does not answer."""


def reason_for(path: str) -> str:
    return f"waiting for {path[:_MOST_PATH]}, which does not answer"


class _NotOnLoop(BaseException):
    """Stops a function that must run in the path worker. No handler of errors in that function can catch it."""

    def __init__(self, where: Crossing) -> None:
        self.where = where


class _LoopGuard(following.Watcher):
    """Keeps a function on the spool's own filesystem."""

    def __init__(self, mounts: Mounts) -> None:
        self._resolver = Resolver(mounts)

    def before_path(self, path: str) -> None:
        if where := self._resolver.crossing(path):
            raise _NotOnLoop(where)


class _Worker:
    """The daemon's handle on one user's path worker."""

    def __init__(self, account: Account, join_cgroups: Callable[[int], None] | None) -> None:
        self.calls: dict[bytes, asyncio.Future[bool]] = {}
        """The calls under way. A result is False if the worker ended first."""
        self.is_closed = False
        self._numbers = itertools.count()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        argv, quiet = [sys.executable, "-I", "-X", "utf8", "-c", _MAIN, IMPORT_FOLDER], subprocess.DEVNULL
        with theirs, contextlib.ExitStack() as on_error:
            on_error.callback(self._socket.close)
            self.process = account.start(argv, libraries(), join_cgroups, stdin=theirs, stdout=quiet, stderr=quiet)
            on_error.pop_all()
        self._socket.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._receive)
        self._timer = self._loop.call_later(_IDLE_FOR, self._close_if_idle)

    def send(self, files: list[int]) -> asyncio.Future[bool]:
        number = b"%d" % next(self._numbers)
        done = self.calls[number] = self._loop.create_future()
        try:
            socket.send_fds(self._socket, [number], files)
        except OSError:
            self.close()
        return done

    def _receive(self) -> None:
        with contextlib.suppress(OSError):
            if done := self.calls.pop(self._socket.recv(32), None):
                done.set_result(True)
                self._timer.cancel()
                self._timer = self._loop.call_later(_IDLE_FOR, self._close_if_idle)
                return
        self.close()

    def _close_if_idle(self) -> None:
        if not self.calls:
            self.close()

    def close(self) -> None:
        """Kills the process without waiting for it, since not every filesystem lets go of one that is killed."""
        if not self.is_closed:
            self.is_closed = True
            self._timer.cancel()
            self._loop.remove_reader(self._socket)
            self._socket.close()
            self.process.kill()
            helper.reap(self.process)
            while self.calls:
                self.calls.popitem()[1].set_result(False)


class _Quota:
    """The calls that one user has under way for one mount. There are few, since each that hangs keeps a thread."""

    def __init__(self) -> None:
        self.free = asyncio.Semaphore(_CALLS_TO_A_MOUNT)
        self.hung = 0


class UserPaths:
    """Runs functions that follow a user's paths, and keeps a path worker for each user who needs one."""

    def __init__(self, mounts: Mounts, job_cgroups: JobCgroups) -> None:
        self.mounts = mounts
        self._job_cgroups = job_cgroups
        self._workers: dict[Account, _Worker] = {}
        self._quotas: defaultdict[tuple[int, Mount | None], _Quota] = defaultdict(_Quota)
        self._calls: set[asyncio.Task[Any]] = set()

    def hangs(self, account: Account, mount: Mount | None) -> bool:
        """Whether a call of this user's is known to hang on this mount."""
        return bool(self._quotas[account.uid, mount].hung)

    async def call(self, account: Account, on_wait: OnWait, function: Callable[..., object], *arguments: object) -> Any:
        """Returns what the function does, on the loop if it can run there. Its arguments and its value are JSON."""
        try:
            with following.watched_by(_LoopGuard(self.mounts)), account.acting():
                return function(*arguments)
        except _NotOnLoop as stop:
            where = stop.where
        return await self.in_worker(account, where, on_wait, function, *arguments)

    async def in_worker(
        self,
        account: Account,
        where: Crossing,
        on_wait: OnWait,
        function: Callable[..., object],
        *arguments: object,
        bulk: int | None = None,
    ) -> Any:
        """Returns what the function returns in the user's worker, however long that takes. Errors become SpoolErrors.

        With ``bulk``, the descriptor of a private file, the function gets that file as its last argument.
        """
        request = json.dumps([function.__module__, function.__name__, arguments, bulk is not None]).encode()
        said, is_wanted, deaths = "", True, 0

        def report(path: str) -> None:
            nonlocal said
            if is_wanted and path and path != said:
                said = path
                on_wait(reason_for(path))

        try:
            while deaths < _WORKERS_TO_TRY:
                mount = where.mount and self.mounts.foreign().get(where.mount.point)
                quota = self._quotas[account.uid, mount]
                await self._take_turn(quota, lambda: report(where.path))
                call = asyncio.create_task(self._call(account, mount, quota, request, bulk, report, where.path))
                self._calls.add(call)
                call.add_done_callback(self._calls.discard)
                # The call goes on if our caller gives up, so that it counts against the quota while it has a thread.
                if reply := await asyncio.shield(call):
                    return _value_of(reply)
                deaths += reply is not None
        finally:
            is_wanted = False
        raise SpoolError(f"the process that follows the paths of {account.name} ends without an answer")

    async def _take_turn(self, quota: _Quota, report: Callable[[], None]) -> None:
        if not quota.free.locked():
            await quota.free.acquire()
            return
        loop = asyncio.get_running_loop()
        timer: asyncio.Handle

        def look() -> None:
            nonlocal timer
            if quota.hung < _CALLS_TO_A_MOUNT:
                timer = loop.call_later(_LOOK_EVERY, look)
            if quota.hung:
                report()

        timer = loop.call_soon(look)
        try:
            await quota.free.acquire()
        finally:
            timer.cancel()

    async def _call(
        self,
        account: Account,
        mount: Mount | None,
        quota: _Quota,
        request: bytes,
        bulk: int | None,
        report: Callable[[str], None],
        first_path: str,
    ) -> bytes | None:
        """Makes one call, and returns the reply: empty if the worker failed, and None if it is to be repeated."""
        is_hung, began, last_seen = False, time.monotonic(), b""
        try:
            with open(account.private_file(), "w+b") as exchange, open(account.private_file(), "rb") as note:
                exchange.write(request)
                exchange.seek(0)
                files = [exchange.fileno(), note.fileno(), note.fileno() if bulk is None else bulk]
                done = self._worker_of(account).send(files)
                while not (await asyncio.wait([done], timeout=_LOOK_EVERY))[0]:
                    if mount and self.mounts.foreign().get(mount.point) != mount:
                        return None  # it was unmounted, which leaves the thread hanging
                    seen = os.pread(note.fileno(), _MOST_PATH, 0).partition(b"\0")[0]
                    is_at_path, last_seen = bool(seen and seen == last_seen), seen
                    if is_at_path or (mount and time.monotonic() > began + _PATIENCE):
                        path = os.fsdecode(seen) or first_path
                        if not is_hung:
                            log.warning("%s does not answer, so the jobs of %s that need it wait", path, account.name)
                            is_hung, quota.hung = True, quota.hung + 1
                        report(path)
                if is_hung and done.result():
                    log.info("%s answers again", path)
                size = min(os.fstat(exchange.fileno()).st_size, _MOST_REPLY)
                return os.pread(exchange.fileno(), size, 0) if done.result() else b""
        except OSError as error:
            if not is_transient(error):
                return b""
            report(first_path)
            await asyncio.sleep(RETRY_AFTER)
            return None
        finally:
            quota.hung -= is_hung
            quota.free.release()

    def _worker_of(self, account: Account) -> _Worker:
        if not (worker := self._workers.get(account)) or worker.is_closed:
            worker = self._workers[account] = _Worker(account, self._job_cgroups.joiner_for(account))
        return worker

    async def close(self) -> None:
        """Kills the workers, and gives them a moment to exit so that their cgroups can be removed."""
        for call in self._calls:
            call.cancel()
        for worker in self._workers.values():
            worker.close()
        await asyncio.gather(*(helper.has_exited(worker.process, 1.0) for worker in self._workers.values()))


def _value_of(reply: bytes) -> Any:
    try:
        found = json.loads(reply)
        if "value" in found:
            return found["value"]
        message, code = str(found["error"])[:4000], found["code"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise SpoolError("the process that follows its paths gave an answer that cannot be read") from None
    raise Refused(ReasonCode.parse(code, ReasonCode.CANNOT_START), message) if code else SpoolError(message)
