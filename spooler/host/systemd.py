"""Getting a cgroup from systemd, which owns the whole v2 tree wherever it runs."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

from spooler.host.account import Account
from spooler.model.errors import SpoolError, explain

_PATIENCE = 20.0


class NoScope(SpoolError):
    remedy = 'run "loginctl enable-linger", then restart the daemon'


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def has_delegated(folder: Path) -> bool:
    for attribute in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(folder, attribute) == b"1"
    return False


def enter_scope(name: str, leaf: str) -> None:
    """Move this process into a delegated scope, or into its ``leaf`` if an earlier daemon's jobs have kept it alive.

    systemd removes a scope as it empties. Were we in another, a job's count of OOM kills could go before we read it.
    """
    account, pid = Account.own(), os.getpid()
    # Otherwise the user's systemd stops at their last logout, and takes the scope's jobs with it.
    if account.uid and not os.path.exists(f"/var/lib/systemd/linger/{account.name}"):
        raise NoScope("a cgroup from systemd would end, with its jobs, when this user logs out")
    unit = f"{name}.scope"
    properties = [
        ["PIDs", "au", "1", str(pid)],
        ["Delegate", "b", "true"],
        ["TasksMax", "t", str(2**64 - 1)],
        ["CollectMode", "s", "inactive-or-failed"],
        ["OOMPolicy", "s", "continue"],  # from systemd 253 on, one job's lack of memory would stop the whole scope
    ]
    call = ["busctl", "--user" if account.uid else "--system", "call", "org.freedesktop.systemd1"]
    call += ["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]
    environment = {"XDG_RUNTIME_DIR": f"/run/user/{account.uid}", "PATH": "/usr/bin:/bin"}
    requests = [["AttachProcessesToUnit", "ssau", unit, f"/{leaf}", "1", str(pid)]]
    for known in (properties, properties[:-1]):  # an older systemd refuses the last
        words = [str(len(known)), *(word for item in known for word in item)]
        requests.append(["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", *words, "0"])
    for request in requests * 2:  # again, in case another process was making the scope, or systemd removing it
        try:
            done = subprocess.run(call + request, env=environment, capture_output=True, text=True, timeout=_PATIENCE)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoScope(f"cannot ask systemd for a cgroup: {explain(error)}") from None
        if not done.returncode:
            break
    else:
        raise NoScope(f"systemd gave no cgroup: {done.stderr.strip()}")
    deadline = time.monotonic() + _PATIENCE
    while unit not in Path("/proc/self/cgroup").read_text():
        if time.monotonic() > deadline:
            raise NoScope(f"systemd did not move the daemon into {unit}")
        time.sleep(0.01)
