"""Running, starting and stopping the daemon. It is a program of its own, which never loads the command line's code."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

from spooler.client.connection import PATIENCE, DaemonDown, ask
from spooler.executor import tree
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout


class StartFailed(SpoolError):
    def __init__(self, said: str) -> None:
        *self.earlier_lines, cause = said.strip().split("\n")
        super().__init__(cause.removeprefix("spoolctl: ") or "the daemon ended as it started; see its err.log")


def _command(layout: Layout) -> list[str]:
    return [sys.executable, "-P", "-X", "utf8", "-m", "spooler.daemon", str(layout.root)]


def become_daemon(layout: Layout) -> NoReturn:
    os.execv(sys.executable, _command(layout))


def running_pid(layout: Layout) -> int | None:
    try:
        return int(ask(layout, "ping")["pid"])
    except DaemonDown:
        return None


def start(layout: Layout) -> int:
    """The pid of a daemon that is ready: ours, or one that someone else started at the same moment."""
    if Path(os.environ.get("SPOOL_JOB_DIR", "/")).is_relative_to(layout.root):
        raise SpoolError("a job cannot start its spool's daemon, which would end with the job")
    deadline = time.monotonic() + PATIENCE
    while True:
        quiet = subprocess.DEVNULL
        said = subprocess.run(
            [*_command(layout), "--detach"], stdin=quiet, stdout=quiet, stderr=subprocess.PIPE, start_new_session=True
        ).stderr.decode(errors="replace")
        if pid := running_pid(layout):
            return pid
        # The lock's holder is still recovering, or else on its way out, and then we try again.
        if "is already running" not in said or time.monotonic() > deadline:
            raise StartFailed(said)
        for _ in range(20):
            time.sleep(0.05)
            if pid := running_pid(layout):
                return pid


def stop(layout: Layout) -> bool:
    """False if none ran. Returns once it is gone, so that another can start."""
    pid = running_pid(layout)
    daemon = tree.identify(pid) if pid else None
    if pid is None:
        return False
    with contextlib.suppress(DaemonDown):
        ask(layout, "stop")
    deadline = time.monotonic() + PATIENCE
    while daemon and tree.is_alive(daemon):
        if time.monotonic() > deadline:
            raise SpoolError(f"the daemon (pid {pid}) was told to stop and is still there")
        time.sleep(0.01)
    return True
