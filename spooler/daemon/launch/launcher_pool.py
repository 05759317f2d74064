"""Starts launcher processes and keeps them: one for each running job, and a few idle ones for reuse."""

import asyncio
import contextlib
import functools
import json
import logging
import socket
import struct
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from spooler.daemon.wakeup import Wakeup
from spooler.executor import protocol
from spooler.executor.paths import BOOT, spare_cloudpickle
from spooler.executor.protocol import Launch
from spooler.executor.system import procfs
from spooler.host.account import Account, libraries

log = logging.getLogger(__name__)

IDLE_FOR = 60.0
MAX_IDLE = 32
_MOST_SERVED = 10_000  # libc keeps every value that a launcher's variables have had
_MOST_BY_THEMSELVES = 4  # for fewer, a template would save little
_FORK_TAKES = 20.0  # the template may first have to start, on a busy machine
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class LauncherKey:
    """The command and environment that a launcher is started with. Jobs with the same key can reuse a launcher."""

    argv: tuple[str, ...]
    environment: tuple[tuple[str, str], ...] = field(repr=False)

    @classmethod
    @functools.cache
    def for_commands(cls) -> "LauncherKey":
        return cls((sys.executable, "-I", "-S", "-X", "utf8", BOOT), tuple(libraries().items()))

    @classmethod
    def for_functions(cls, python: str, environment: dict[str, str], preload: Sequence[str]) -> "LauncherKey":
        return cls((python, BOOT, spare_cloudpickle(), *preload), tuple(sorted(environment.items())))


class Launcher:
    """The daemon's handle on one launcher process, which runs as the job's owner and is reached by a socket."""

    def __init__(
        self,
        account: Account,
        key: LauncherKey,
        channel: socket.socket,
        pid: int,
        child: subprocess.Popen[bytes] | None = None,
    ) -> None:
        """One that a template has forked is no ``child`` of the daemon's, so its exit code is never known."""
        self.account = account
        self.key = key
        self.served = 0
        self.identity = procfs.identify(pid)
        self._stderr_tail = b""
        self._socket = channel
        self._child = child
        log.debug("started launcher %d for %s", pid, account.name)

    @classmethod
    def start(cls, account: Account, key: LauncherKey, join_cgroups: Callable[[int], None] | None) -> "Launcher":
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                child = account.start(
                    key.argv,
                    dict(key.environment),
                    join_cgroups,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=theirs.fileno(),
                )
            except BaseException:
                ours.close()
                raise
        ours.setblocking(False)
        return cls(account, key, ours, child.pid, child)

    async def fork(self) -> "Launcher | None":
        """Has this template fork a launcher of commands. None if it does not do so in time.

        The template is its user's, so the new process's pid and uid are taken from the kernel.
        """
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as unless_forked, contextlib.suppress(OSError, struct.error):
            unless_forked.enter_context(ours)
            with theirs:
                ours.setblocking(False)
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
                socket.send_fds(self._socket, [b"\n"], [theirs.fileno()])
            await _until_readable(ours, _FORK_TAKES)
            attached = ours.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))[1]  # which has no room for a descriptor
            pid, uid, _ = _CREDENTIALS.unpack(b"".join(data for *_, data in attached))
            if pid and uid == self.account.uid:
                unless_forked.pop_all()
                return Launcher(self.account, LauncherKey.for_commands(), ours, pid)
        return None

    async def send(self, launch: Launch, record: int) -> bool:
        data = json.dumps(launch).encode() + b"\n"
        with contextlib.suppress(ConnectionError):  # it has ended, which ``done`` finds out
            if rest := data[socket.send_fds(self._socket, [data], [record]) :]:
                await asyncio.get_running_loop().sock_sendall(self._socket, rest)
            return True
        return False

    async def done(self) -> bool:
        """Waits for the launcher to finish its job. Returns True if it is free again, and False if it has ended."""
        with contextlib.suppress(ConnectionError):
            while data := await asyncio.get_running_loop().sock_recv(self._socket, 4096):
                if data.endswith(protocol.DONE):
                    self.served, self._stderr_tail = self.served + 1, b""
                    return True
                self._stderr_tail = (self._stderr_tail + data)[-2000:]
                await asyncio.sleep(0.01)  # the user's interpreter may print without end
        return False

    async def exit_and_error(self) -> tuple[int | None, str]:
        """How a launcher that has closed its socket exited, and the last line of its stderr."""
        for _ in range(100):
            if (
                self._child.poll() is not None
                if self._child
                else not (self.identity and procfs.is_alive(self.identity))
            ):
                break
            await asyncio.sleep(0.01)
        code = self._child.returncode if self._child else None
        return code, self._stderr_tail.decode(errors="replace").strip().rpartition("\n")[2]

    @property
    def is_dismissed(self) -> bool:
        return self._socket.fileno() < 0

    def dismiss(self) -> None:
        """Closes the launcher's socket, which makes it exit as soon as it has no job."""
        self._socket.close()
        self._reap()

    def _reap(self) -> None:
        if self._child and self._child.poll() is None:
            asyncio.get_running_loop().call_later(0.5, self._reap)


async def _until_readable(channel: socket.socket, seconds: float) -> None:
    loop, is_readable = asyncio.get_running_loop(), Wakeup()
    loop.add_reader(channel, is_readable.set)
    try:
        await is_readable.wait(seconds)
    finally:
        loop.remove_reader(channel)


class LauncherPool:
    """Starts launchers, and keeps the idle ones warm for their users' next jobs. A template is kept as an idle one."""

    def __init__(self) -> None:
        self._idle: defaultdict[str, dict[Launcher, asyncio.TimerHandle]] = defaultdict(dict)
        """Each user's idle launchers, oldest first, each with the timer that dismisses it."""
        self._started: defaultdict[str, list[Launcher]] = defaultdict(list)
        """Each user's launchers of commands that are interpreters of their own."""

    async def new(self, account: Account, key: LauncherKey, join_cgroups: Callable[[int], None] | None) -> Launcher:
        """Starts a launcher. A user who has many for commands gets the further ones from a template."""
        if key != LauncherKey.for_commands():
            return Launcher.start(account, key, join_cgroups)
        self._started[account.name] = [each for each in self._started[account.name] if not each.is_dismissed]
        if len(self._started[account.name]) >= _MOST_BY_THEMSELVES:
            template_key = replace(key, argv=(*key.argv, protocol.AS_TEMPLATE))
            template = self.take_idle(account, template_key) or Launcher.start(account, template_key, join_cgroups)
            self.put_back(template)  # at once, since other jobs may ask it meanwhile
            if forked := await template.fork():
                return forked
            if template in self._idle[account.name]:
                self._dismiss(template)
        self._started[account.name].append(launcher := Launcher.start(account, key, join_cgroups))
        return launcher

    def take_idle(self, account: Account, key: LauncherKey) -> Launcher | None:
        """Takes an idle launcher with this key out of the pool, if there is one.

        A launcher from before a change to the user's groups is passed over, since it still has the old ones.
        """
        idle = self._idle[account.name]
        for launcher in reversed(idle):
            if launcher.key == key and launcher.account == account:
                idle.pop(launcher).cancel()
                return launcher
        return None

    def put_back(self, launcher: Launcher) -> None:
        idle = self._idle[launcher.account.name]
        idle[launcher] = asyncio.get_running_loop().call_later(IDLE_FOR, self._dismiss, launcher)
        if launcher.served >= _MOST_SERVED:
            self._dismiss(launcher)
        elif len(idle) > MAX_IDLE:
            self._dismiss(next(iter(idle)))

    def dismiss_idle(self) -> list[Launcher]:
        dismissed = [launcher for idle in self._idle.values() for launcher in idle]
        for launcher in dismissed:
            self._dismiss(launcher)
        return dismissed

    async def close(self) -> None:
        """Dismisses the idle launchers, and gives them a moment to exit so that their cgroup can be removed."""
        await asyncio.gather(*(launcher.exit_and_error() for launcher in self.dismiss_idle()))

    def _dismiss(self, launcher: Launcher) -> None:
        self._idle[launcher.account.name].pop(launcher).cancel()
        launcher.dismiss()
