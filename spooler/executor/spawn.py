"""Starting a command without forking the launcher, which costs more than a small command does.

``posix_spawn`` runs none of our code in the new process, so that process must inherit all that ``child.py`` would have
it do. A thread that lives only for this takes on the job's cgroup and cores. Only cgroup v1 lets a thread do so.

Whatever is out of the ordinary or goes wrong is left to a fork, which can wait and can say why.
"""

from __future__ import annotations

import _thread
import os
import signal
import time

from . import cgroup, child, protocol, tree
from .protocol import Launch, Process

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class Spawner:
    def __init__(self, launcher: Process | None) -> None:
        self._about_to = protocol.line(started=launcher)
        self._oom_score = cgroup.read("/proc/self", "oom_score_adj")

    def start(self, launch: Launch, record: int) -> int | None:
        """The pid; or None, and nothing has run."""
        if not launch.argv or launch.output or launch.is_tied or (launch.cgroup and launch.cgroup.version != 1):
            return None
        logs: list[int] = []
        try:
            os.umask(launch.umask)
            for path in (launch.stdout, launch.stderr):
                logs.append(os.open(path, child.APPEND | os.O_EXCL, 0o666))
            os.chdir(launch.cwd)
            program = _find(launch.argv[0], launch.env.get("PATH", os.defpath))
            cgroup.write("/proc/self", "oom_score_adj", child.OOM_SCORE)
            # If the launcher dies before it knows the pid, it stands in for a first process that is gone.
            if os.write(record, self._about_to) < len(self._about_to):
                return None
            pid = _spawn_in_thread(program, launch, logs)
        except OSError:
            return None
        finally:
            for log in logs:
                os.close(log)
            os.chdir("/")
            cgroup.offer("/proc/self", "oom_score_adj", self._oom_score)
        if pid and (first := tree.identify(pid)):
            try:  # noqa: SIM105
                os.write(record, protocol.started(first))
            except OSError:
                pass  # it runs now, and must be seen out
        return pid


def _find(program: str, path: str) -> str:
    for candidate in [program] if "/" in program else (f"{place or '.'}/{program}" for place in path.split(":")):
        if os.access(candidate, os.X_OK):
            return candidate
    raise FileNotFoundError(program)


def _spawn_in_thread(program: str, launch: Launch, logs: list[int]) -> int | None:
    thread = pid = 0
    streams = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0)]
    streams += [(os.POSIX_SPAWN_DUP2, log, target) for target, log in enumerate(logs, 1)]  # type: ignore[misc]

    def spawn() -> None:
        nonlocal thread, pid
        try:
            thread = _thread.get_native_id()
            child.confine(launch)
            pid = os.posix_spawn(
                program,
                launch.argv,
                launch.env,
                file_actions=streams,
                setsid=True,
                setsigmask=(),
                setsigdef=_IGNORED_BY_PYTHON,
            )
        except (OSError, ValueError, NotImplementedError):
            pass
        finally:
            done.release()

    done = _thread.allocate_lock()
    done.acquire()
    try:
        _thread.start_new_thread(spawn, ())
    except RuntimeError:
        return None
    done.acquire()
    while os.access(f"/proc/self/task/{thread}", os.F_OK):  # until then, emptying the cgroup would kill the launcher
        time.sleep(0)
    return pid or None
