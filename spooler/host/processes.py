"""Finds and measures a job's processes where there is no cgroup to list them."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from spooler.executor.protocol import Process
from spooler.executor.system import procfs


class OrphanFinder:
    """Finds the processes of a job whose launcher has died, and so is no longer their common ancestor.

    This is best effort: it misses one that left the job's session, lost its parent and cleared its environment.
    """

    def __init__(self, first: Process, uid: int, folder: Path) -> None:
        self._first = first
        self._uid = uid
        self._folder = str(folder)
        self._known: set[Process] = set()

    def find(self) -> list[int]:
        # The kernel does not reuse a pid while it names a session. So the session is still the job's, unless another
        # live process has that pid now.
        session = self._first.pid if procfs.identify(self._first.pid) in (None, self._first) else None
        found = set()
        children: dict[int, list[int]] = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                identity = procfs.identify(process.pid)
                if not identity or identity.start < self._first.start or process.uids().real != self._uid:
                    continue
                children.setdefault(process.ppid(), []).append(process.pid)
                if (
                    identity in self._known
                    or os.getsid(process.pid) == session
                    or process.environ().get("SPOOL_JOB_DIR") == self._folder
                ):
                    found.add(process.pid)
        pids = sorted(found)
        for pid in pids:
            pids += [child for child in children.pop(pid, ()) if child not in found]
        self._known = {identity for identity in map(procfs.identify, pids) if identity}
        return pids


def owner_of(pid: int) -> int | None:
    try:
        return int(psutil.Process(pid).uids().real)
    except (psutil.Error, OverflowError):
        return None


def descendants_by_root(roots: Iterable[int]) -> dict[int, list[int]]:
    """Returns the descendants of each root, from one pass over the machine's processes."""
    children = procfs.children_by_parent()
    return {root: procfs.descendants(root, children) for root in roots}


def threads_of(pids: Sequence[int]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += psutil.Process(pid).num_threads()
    return total


def cpu_seconds_of(pids: Sequence[int]) -> float:
    """The CPU time of these processes, and of the children that they have waited for."""
    total = 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            times = psutil.Process(pid).cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def name_of(pid: int) -> str:
    """The first 15 bytes of a process's name, or "". The whole name is in its memory, and reading that can hang."""
    try:
        return os.fsdecode(Path(f"/proc/{pid}/comm").read_bytes()).removesuffix("\n")
    except OSError:
        return ""


def describe(pid: int) -> str:
    try:
        process = psutil.Process(pid)
        return f"{process.username()}'s {process.name()} (pid {pid})"
    except (psutil.Error, OverflowError):
        return f"pid {pid}"  # in another container
