"""Runs, starts, stops and examines the daemon.

The daemon is always started as a program of its own, so that it never loads the command line's code.
"""

import contextlib
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from spooler.client.boxes import is_shared
from spooler.client.connection import PATIENCE, DaemonDown, send
from spooler.executor.system import procfs
from spooler.model import api, daemon_python
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout

UNIT = "spooler.service"

_POLL = 0.1
_LIMITS = {"-t": resource.RLIMIT_CPU, "-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA, "-f": resource.RLIMIT_FSIZE}


class StartFailed(SpoolError):
    """Raised when the daemon ended as it started.

    The message is the last line that it printed, and ``earlier_lines`` has the others.
    """

    def __init__(self, printed: str) -> None:
        *self.earlier_lines, cause = printed.strip().split("\n")
        super().__init__(cause.removeprefix("spoolctl: ") or "the daemon ended as it started; see its err.log")


def _command(layout: Layout, module: str = "spooler.daemon") -> list[str]:
    """Returns the command line that runs a module of the daemon. Raises if this Python is too old for it."""
    if not daemon_python.is_new_enough():
        raise daemon_python.refusal(is_shared(layout), "--spool", str(layout.root), "start")
    return [sys.executable, "-P", "-X", "utf8", "-m", module, str(layout.root)]


def become_daemon(layout: Layout) -> NoReturn:
    """Replaces this process with the daemon."""
    os.execv(sys.executable, _command(layout))


def running_pid(layout: Layout) -> int | None:
    """Returns the daemon's pid, or None if it does not answer."""
    try:
        return send(layout, api.Ping()).pid
    except DaemonDown:
        return None


def start_for_submit(layout: Layout, warn: Callable[[str], None]) -> None:
    """Starts the daemon because a submit found none running.

    Jobs inherit the daemon's ulimits, affinity and nice value, and those of this one command must not bind every later
    job. So they are reset as far as is allowed, and the user is warned of the rest.
    """
    if "SPOOL_JOB_DIR" in os.environ:
        raise SpoolError("a job cannot start a daemon, which would end with the job; run spoolctl start")
    start(layout, prepare=_reset_limits)
    kept = [
        f"ulimit {flag}" for flag, limit in _LIMITS.items() if resource.getrlimit(limit)[1] != resource.RLIM_INFINITY
    ]
    if os.nice(0) > 0 and os.geteuid() != 0:
        kept.append("nice")
    if kept:
        warn(f"the new daemon's jobs all keep this shell's {' and '.join(kept)}; restart it from another shell")


def _reset_limits() -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(max(os.sysconf("SC_NPROCESSORS_CONF"), 1024)))
    with contextlib.suppress(OSError):
        os.nice(-max(0, os.nice(0)))
    for limit in _LIMITS.values():
        resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(1024, hard)), hard))


def start(layout: Layout, prepare: Callable[[], None] | None = None) -> int:
    """Starts the daemon, through systemd if it was installed, and returns its pid once it is ready.

    That may be a daemon which someone else started at the same moment. ``prepare`` runs in the child before the exec.
    """
    if Path(os.environ.get("SPOOL_JOB_DIR", "/")).is_relative_to(layout.root):
        raise SpoolError("a job cannot start its spool's daemon, which would end with the job; use a shell")
    if os.geteuid() and is_shared(layout):
        raise SpoolError(f"{layout.root} is a shared spool, and only root can start its daemon")
    if (
        os.path.exists(layout.service)
        and not systemctl(layout.service.read_text(), "start", UNIT)
        and (pid := running_pid(layout))
    ):
        return pid
    deadline = time.monotonic() + PATIENCE
    while True:
        quiet = subprocess.DEVNULL
        printed = subprocess.run(
            [*_command(layout), "--detach"],
            stdin=quiet,
            stdout=quiet,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=prepare,
        ).stderr.decode(errors="replace")
        # A daemon that says nothing was ready, but it may have met damage since, and be rebuilding its ledger.
        # Another one that holds the lock may be recovering too, or it is exiting and we must try again.
        is_locked = "is already running" in printed
        while not (pid := running_pid(layout)) and (is_locked or not printed) and (holder := _lock_holder(layout)):
            if time.monotonic() > deadline:
                raise SpoolError(f"the daemon (pid {holder}) is running, but does not answer yet; see {layout.err_log}")
            time.sleep(_POLL)
        if pid:
            return pid
        if not is_locked or time.monotonic() > deadline:
            raise StartFailed(printed)
        time.sleep(_POLL)


def _lock_holder(layout: Layout) -> int | None:
    """Returns the pid in the lock file, if that process is alive."""
    with contextlib.suppress(OSError, ValueError):
        pid = int(layout.lock.read_text())
        return pid if procfs.identify(pid) else None
    return None


def systemctl(*words: str) -> str | None:
    """Runs systemctl, and returns its error message if it fails, or None."""
    try:
        command, env = ["systemctl", "--no-ask-password", *words], _environment_for_systemctl()
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        return f"systemctl: {error.strerror}"
    if not done.returncode:
        return None
    return " ".join(done.stderr.split()) or f"systemctl {' '.join(words)} failed with exit code {done.returncode}"


def _environment_for_systemctl() -> dict[str, str]:
    """After su or sudo, and under cron, the variables that lead to the user's own systemd are unset or another's."""
    env, folder = dict(os.environ), f"/run/user/{os.geteuid()}"
    if os.path.exists(f"{folder}/systemd/private"):
        env["XDG_RUNTIME_DIR"] = folder
        env.pop("DBUS_SESSION_BUS_ADDRESS", None)
    return env


def diagnose(layout: Layout, warn: Callable[[str], None]) -> api.Findings:
    """Returns what ``spoolctl doctor`` shows.

    It comes from the daemon, or if that is down, from a process that tries what a daemon would.
    """
    try:
        return send(layout, api.Doctor())
    except DaemonDown as down:
        try:
            command = _command(layout, "spooler.daemon.doctor")
        except SpoolError as too_old:
            raise SpoolError(f"{down}; {too_old}") from None
        warn(f"{down}; this is what a daemon would find if it were started from here")
        if not (printed := subprocess.run(command, stdout=subprocess.PIPE).stdout):
            raise SpoolError("the check ended with no answer; run spoolctl start, and ask again") from None
        answer = json.loads(printed)
        if "error" in answer:
            raise SpoolError(answer["error"]) from None
        return api.Findings.from_json(answer)


def stop(layout: Layout) -> bool:
    """Stops the daemon, and returns whether one was running. It waits until it is gone, so that another can start."""
    if (pid := running_pid(layout)) is None:
        return False
    daemon = procfs.identify(pid)
    with contextlib.suppress(DaemonDown):
        send(layout, api.Stop())
    deadline = time.monotonic() + PATIENCE
    while daemon and procfs.is_alive(daemon):
        if time.monotonic() > deadline:
            raise SpoolError(f"the daemon (pid {pid}) was told to stop and is still there; see {layout.err_log}")
        time.sleep(0.01)
    return True
