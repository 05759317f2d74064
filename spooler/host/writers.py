"""Finds out whether any process on this machine has a file open for writing."""

import contextlib
import fcntl
import os
import signal
import stat
from collections.abc import Sequence
from pathlib import Path

import psutil

# These refuse a lease whenever their server has not delegated the file, so a refusal says nothing.
_NETWORK_FILESYSTEMS = {"nfs", "nfs4", "cifs", "smb3"}


def open_for_writing(files: Sequence[Path]) -> Path | None:
    """Returns the first of these regular files that has a writer, or None."""
    unsure = []
    for file in files:
        try:
            _probe(file)
        except BlockingIOError:
            if not _is_on_network(file):
                return file
            unsure.append(file)
        except FileNotFoundError:
            pass
        except OSError:
            unsure.append(file)
    return held_by_a_process(unsure) if unsure else None


def _probe(file: Path) -> None:
    """Raises BlockingIOError if the file has a writer. The kernel grants a read lease only on a file that has none."""
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
    try:
        # A writer that comes while we hold the lease would send SIGIO, which kills. SIGURG does nothing.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    finally:
        os.close(descriptor)


def _is_on_network(file: Path) -> bool:
    path = Path(os.path.realpath(file))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in _NETWORK_FILESYSTEMS


def held_by_a_process(files: Sequence[Path]) -> Path | None:
    """Looks for a writer among each process's open files.

    This is the slow way, for filesystems without leases. It sees only the processes that we may inspect.
    """
    wanted = {os.path.realpath(file): file for file in files}
    for pid in psutil.pids():
        # psutil would stat each open file, and so wait for any filesystem that hangs.
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    link = f"/proc/{pid}/fd/{number}"
                    if (path := os.readlink(link)) in wanted and os.lstat(link).st_mode & stat.S_IWUSR:
                        return wanted[path]
    return None
