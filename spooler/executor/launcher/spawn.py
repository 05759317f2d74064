"""Starts a command with ``posix_spawn``, because forking the launcher costs more than a small command does.

``posix_spawn`` runs none of our code in the new process, so that process must inherit all that ``child.py`` would set
up. A thread of the launcher therefore joins the job's cgroup for that moment. Only cgroup v1 lets a thread do so, and
only on a personal spool may it leave again. The main thread is not used, because the kernel could pick it to kill if
the job ran out of memory at once. The thread never ends, since a job may ask for a signal when its parent thread does.

A job with no cgroup is forked, since it could not be found if the launcher died before it knew the pid. Anything else
that is unusual or goes wrong is also left to a fork, which can wait for disk space and report why it failed.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
from _queue import SimpleQueue
from collections.abc import Sequence
from typing import Any, Callable

from .. import protocol
from ..protocol import Cgroup, Launch, Process
from ..system import cgroup, kernel_files, procfs
from . import child, ulimits

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class Spawner:
    """Starts commands from a helper thread, which joins each job's cgroup for that moment."""

    def __init__(self, launcher: Process | None, own_cores: Sequence[int]) -> None:
        self._provisional_start = protocol.line(started=launcher)
        self._own_cores = own_cores
        self._oom_score = kernel_files.read("/proc/self", "oom_score_adj")
        self._has_thread = False
        self._requests: SimpleQueue[Callable[[], int | None]] = SimpleQueue()
        self._pids: SimpleQueue[int | None] = SimpleQueue()

    def start(self, launch: Launch, record: int) -> int | None:
        """Starts the command and returns its pid. None means that nothing has run, and the caller should fork."""
        group = launch.cgroup
        if not launch.argv or launch.output or launch.is_tied or launch.snapshot or not (group and _can_leave(group)):
            return None
        if launch.error or launch.input or launch.interactive or ulimits.is_too_low_to_inherit(launch):
            return None
        logs: list[int] = []
        try:
            os.umask(launch.umask)
            for path in (launch.stdout, launch.stderr):
                logs.append(os.open(path, child.APPEND | os.O_EXCL, 0o666))
            os.chdir(launch.cwd)
            program = _find_program(launch.argv[0], launch.env.get("PATH", os.defpath))
            kernel_files.write("/proc/self", "oom_score_adj", launch.oom_score)
            # Record the launcher as the job's first process for now. If it dies before it knows the real pid, the
            # daemon sees a job that has started and whose first process is gone.
            if os.write(record, self._provisional_start) < len(self._provisional_start):
                return None
            pid = self._in_thread(lambda: _spawn(program, launch, logs, group, launch.cores or self._own_cores))
        except (OSError, RuntimeError):
            return None
        finally:
            for log in logs:
                os.close(log)
            os.chdir("/")
            kernel_files.try_write("/proc/self", "oom_score_adj", self._oom_score)
        if pid and (first := procfs.identify(pid)):
            with contextlib.suppress(OSError):  # the job is running now, and must be supervised regardless
                os.write(record, protocol.started(first))
        return pid

    def _in_thread(self, spawn: Callable[[], int | None]) -> int | None:
        if not self._has_thread:
            _thread.start_new_thread(self._serve, ())
            self._has_thread = True
        self._requests.put(spawn)
        return self._pids.get()

    def _serve(self) -> None:
        try:
            while True:
                self._pids.put(self._requests.get()())
        finally:
            os._exit(1)  # this thread is stuck in a job's cgroup; the daemon takes over that job


def _parent_folders(group: Cgroup) -> list[str]:
    return [folder.rpartition("/")[0] for folder in cgroup.folders(group)]


def _can_leave(group: Cgroup) -> bool:
    return group.version == 1 and all(os.access(f"{folder}/tasks", os.W_OK) for folder in _parent_folders(group))


def _find_program(program: str, path: str) -> str:
    for candidate in [program] if "/" in program else (f"{folder or '.'}/{program}" for folder in path.split(":")):
        if os.access(candidate, os.X_OK):
            return candidate
    raise FileNotFoundError(program)


def _spawn(program: str, launch: Launch, logs: list[int], group: Cgroup, cores: Sequence[int]) -> int | None:
    streams: list[Any] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0)]
    streams += [(os.POSIX_SPAWN_DUP2, log, target) for target, log in enumerate(logs, 1)]
    try:
        child.confine(group, cores)
        return os.posix_spawn(
            program,
            launch.argv,
            launch.env,
            file_actions=streams,
            setsid=True,
            setsigmask=(),
            setsigdef=_IGNORED_BY_PYTHON,
        )
    except (OSError, ValueError, NotImplementedError):
        return None
    finally:
        for folder in _parent_folders(group):
            kernel_files.write(folder, "tasks", 0)
