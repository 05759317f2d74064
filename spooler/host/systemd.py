"""Asks systemd for a delegated scope to hold jobs' cgroups. Where systemd runs, it owns the whole v2 tree."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

from spooler.host.account import Account
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import lingers, systemd_bus

LEAF = "spooler-daemon"
"""The name of the v2 cgroup, within the scope, that holds the daemon or the scope's anchor."""

_TIMEOUT = 20.0


class NoScope(SpoolError):
    """systemd gave no scope, or would give only one that ends when the user logs out."""

    remedy = 'run "loginctl enable-linger", then restart the daemon'


class NoBus(NoScope):
    """There is no bus on which to ask systemd, as on a server without Debian's dbus-user-session."""

    remedy = "have root install D-Bus (dbus and dbus-user-session on Debian and Ubuntu), then reboot"


def has_delegated(folder: Path) -> bool:
    for attribute in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(folder, attribute) == b"1"
    return False


def enter_scope(name: str) -> None:
    """Moves this process into a delegated scope, which lasts for as long as it holds a process."""
    account = Account.own()
    # Otherwise the user's systemd stops at their last logout, and takes the scope's jobs with it.
    if account.uid and not lingers(account.name):
        raise NoScope("a cgroup from systemd would end, with its jobs, when this user logs out")
    _check_bus()
    _put_in_scope(name, os.getpid())


def _check_bus() -> None:
    if not os.path.exists(bus := systemd_bus(os.geteuid())):
        raise NoBus(f"systemd cannot be asked for a cgroup: there is no bus at {bus}")


class Scope:
    """A delegated scope beside the daemon's service, where jobs are safe from its restarts.

    A scope vanishes when it is empty, so an idle process, the **anchor**, stays in it for as long as the daemon lives.
    """

    def __init__(self, name: str) -> None:
        _check_bus()
        self._anchor = subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        )
        self.anchor = self._anchor.pid
        try:
            _put_in_scope(name, self.anchor)
        except NoScope:
            self._anchor.communicate()
            raise

    def is_anchored(self) -> bool:
        return self._anchor.poll() is None


def _put_in_scope(name: str, pid: int) -> None:
    """Moves a process into the scope, and makes the scope unless an earlier daemon's jobs have kept it alive.

    Joining the old scope matters because systemd removes a scope as it empties. If we were in another, a job's count of
    OOM kills could vanish before we read it.
    """
    uid = os.geteuid()
    unit = f"{name}.scope"
    properties = [
        ["PIDs", "au", "1", str(pid)],
        ["Description", "s", "Spooler jobs"],
        ["Delegate", "b", "true"],
        ["TasksMax", "t", str(2**64 - 1)],
        ["CollectMode", "s", "inactive-or-failed"],
        ["OOMPolicy", "s", "continue"],  # from systemd 253 on, one job's lack of memory would stop the whole scope
    ]
    call = ["busctl", "--user" if uid else "--system", "call", "org.freedesktop.systemd1"]
    call += ["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]
    environment = {"XDG_RUNTIME_DIR": f"/run/user/{uid}", "PATH": "/usr/bin:/bin"}
    requests = [["AttachProcessesToUnit", "ssau", unit, subgroup, "1", str(pid)] for subgroup in (f"/{LEAF}", "/")]
    for known in (properties, properties[:-1]):  # an older systemd refuses the last
        words = [str(len(known)), *(word for item in known for word in item)]
        requests.append(["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", *words, "0"])
    for request in requests * 2:  # again, in case another process was making the scope, or systemd removing it
        try:
            done = subprocess.run(call + request, env=environment, capture_output=True, text=True, timeout=_TIMEOUT)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoScope(f"cannot ask systemd for a cgroup: {explain(error)}") from None
        if not done.returncode:
            break
    else:
        raise NoScope(f"systemd gave no cgroup: {done.stderr.strip()}")
    deadline = time.monotonic() + _TIMEOUT
    while unit not in Path(f"/proc/{pid}/cgroup").read_text():
        if time.monotonic() > deadline:
            raise NoScope(f"systemd did not move pid {pid} into {unit}")
        time.sleep(0.01)
