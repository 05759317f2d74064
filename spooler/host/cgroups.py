"""Finds a cgroup that the daemon may manage, and makes the attempts' cgroups beneath it, never anywhere else."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spooler.executor.protocol import Cgroup
from spooler.executor.system import cgroup, kernel_files
from spooler.host import systemd
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import has_systemd

_UNIFIED = ""
_PERIOD = 100_000  # of a new group's CPU quota, in microseconds


class NoCgroups(SpoolError):
    """The daemon cannot use cgroups here. The message gives the cause, and ``remedy`` what to do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


def own_folders(pid: int | str = "self") -> dict[str, Path]:
    """Returns the folder of a process's cgroup for each v1 controller, and its v2 folder under the key ""."""
    paths: dict[str, Path] = {}
    for line in kernel_files.read(f"/proc/{pid}", "cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(own))
    folders = {}
    for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, source = (part.split(" ") for part in line.partition(" - "))
        if source[0] in ("cgroup", "cgroup2"):
            root, point = (re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text) for text in mount[3:5])
            for controller in source[2].split(",") if source[0] == "cgroup" else [_UNIFIED]:
                path = paths.get(controller)
                if path and path.is_relative_to(root) and ".." not in path.parts:
                    folders[controller] = point / path.relative_to(root)
    return folders


def _own_and_ancestors(controller: str) -> Iterator[str]:
    """Yields the folder of our cgroup and those above it, whose limits bind us too."""
    folders = own_folders()
    if folder := folders.get(controller) or folders.get(_UNIFIED):
        yield from (str(above) for above in (folder, *folder.parents) if (above / "cgroup.procs").exists())


def memory_limit() -> int | None:
    names = ("memory.limit_in_bytes", "memory.max")
    values = (kernel_files.read(folder, name) for folder in _own_and_ancestors("memory") for name in names)
    return min((int(value) for value in values if value.isdecimal()), default=None)


def cpu_limit() -> float | None:
    limits = []
    for folder in _own_and_ancestors("cpu"):
        both = kernel_files.read(folder, "cpu.max").split()
        quota, period = both or (kernel_files.read(folder, f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        if quota.isdecimal():
            limits.append(int(quota) / int(period))
    return min(limits, default=None)


@dataclass(frozen=True)
class Cgroups:
    """Makes cgroups beneath one parent, and sets their limits."""

    parent: Cgroup

    def named(self, name: str) -> Cgroup:
        """Returns the folders that a child with this name has, without making them."""
        folders: list[Any] = [folder and f"{folder}/{name}" for folder in self.parent[1:]]
        return Cgroup(self.parent.version, *folders)

    def branch(self, name: str) -> "Cgroups":
        """Returns a child that holds only other cgroups, and makes it if it is missing."""
        group = self.ensure(name)
        if group.version == 2:
            controllers = kernel_files.read(group.memory, "cgroup.controllers").split()
            kernel_files.write(group.memory, "cgroup.subtree_control", " ".join(f"+{name}" for name in controllers))
        return Cgroups(group)

    def ensure(self, name: str) -> Cgroup:
        """Returns a child with no limits of its own, and makes it if it is missing."""
        group = self.named(name)
        for folder in cgroup.folders(group):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
        if group.cpuset and not kernel_files.read(group.cpuset, "cpuset.cpus"):
            self._set_cores(group.cpuset, "")
        return group

    def create(self, group: Cgroup, cores: Sequence[int], mem: int | None, processes: int) -> None:
        try:
            for folder in cgroup.folders(group):
                try:
                    os.mkdir(folder)
                except FileExistsError:  # left by an earlier spool at this path
                    os.rmdir(folder)
                    os.mkdir(folder)
            kernel_files.write(group.pids, "pids.max", processes)
            if group.cpuset:
                self._set_cores(group.cpuset, ",".join(map(str, cores)))
            self._set_memory(group.memory, mem)
        except OSError:
            cgroup.remove(group)
            raise

    def throttle(self, group: Cgroup, cpus: float | None) -> None:
        """Holds the group to this much CPU time, or with None lets it have any."""
        name, unlimited = ("cpu.cfs_quota_us", "-1") if group.version == 1 else ("cpu.max", "max")
        if group.quota:
            kernel_files.write(group.quota, name, int(cpus * _PERIOD) if cpus else unlimited)

    def _set_cores(self, folder: str, cores: str) -> None:
        if self.parent.version == 1:  # a new v1 cpuset is empty, where v2's inherits
            kernel_files.write(folder, "cpuset.mems", kernel_files.read(self.parent.cpuset, "cpuset.mems"))
            cores = cores or kernel_files.read(self.parent.cpuset, "cpuset.cpus")
        if cores:
            kernel_files.write(folder, "cpuset.cpus", cores)

    def _set_memory(self, folder: str, mem: int | None) -> None:
        """Sets the memory limit.

        It also shuts off swap, or a job over its limit would crawl on and slow the machine.
        """
        is_v1 = self.parent.version == 1
        optional: dict[str, int] = {"memory.oom_control": 0} if is_v1 else {"memory.oom.group": 1}
        if mem:
            kernel_files.write(folder, "memory.limit_in_bytes" if is_v1 else "memory.max", mem)
            optional |= (
                {"memory.memsw.limit_in_bytes": mem, "memory.swappiness": 0} if is_v1 else {"memory.swap.max": 0}
            )
        for name, value in optional.items():
            kernel_files.try_write(folder, name, value)


def find(scope: str, anchor: int | None = None) -> Cgroups:
    """Returns the parent for jobs' cgroups, with all the controllers that we may use, or raises ``NoCgroups``.

    It proves that the parent works by making a cgroup there. Under v2 it moves a process into a leaf.

    The parent is this process's own cgroup, or that of the ``anchor`` of a scope that systemd has delegated. With no
    anchor, under systemd, this process enters the scope of that name itself.
    """
    folders = own_folders(anchor or "self")
    try:
        if "memory" in folders and "pids" in folders:
            usable = {name: str(folder) for name, folder in folders.items() if os.access(folder, os.W_OK)}
            if not {"memory", "pids"} <= usable.keys():
                raise NoCgroups(f"this user may not write to {folders['memory']}", "run the daemon as root")
            found = Cgroups(
                Cgroup(1, usable["memory"], usable["pids"], *map(usable.get, ("cpuacct", "cpuset", "devices", "cpu")))
            )
        elif _UNIFIED in folders:
            cores = os.sched_getaffinity(0)
            try:
                found = Cgroups(_prepare_v2_parent(folders[_UNIFIED], scope, anchor))
            finally:
                os.sched_setaffinity(0, cores)  # before Linux 6.2, entering a cpuset resets it
        else:
            raise NoCgroups("no cgroup filesystem is mounted", "mount one at /sys/fs/cgroup")
        _remove_dead_probes(found, scope)
        probe = found.named(f"{scope}-probe-{os.getpid()}")
        found.create(probe, sorted(os.sched_getaffinity(0)), 1 << 30, 10)
        cgroup.remove(probe)
    except OSError as error:
        raise NoCgroups(
            f"cannot make a cgroup: {explain(error)}", "give the daemon a cgroup that it may write to"
        ) from None
    return found


def _remove_dead_probes(found: Cgroups, scope: str) -> None:
    """Removes the trial cgroups of daemons that were killed as they started."""
    for folder in cgroup.folders(found.parent):
        for probe in Path(folder).glob(f"{scope}-probe-*"):
            if not os.path.exists(f"/proc/{probe.name.rpartition('-')[2]}"):
                with contextlib.suppress(OSError):
                    probe.rmdir()


def _above_leaf(folder: Path) -> Path:
    return folder.parent if folder.name == systemd.LEAF else folder


def _prepare_v2_parent(folder: Path, scope: str, anchor: int | None) -> Cgroup:
    """Makes a v2 cgroup ready to hold jobs' cgroups, after entering a systemd scope if that is needed.

    A v2 cgroup can hand controllers to its children only while it holds no process, so ours moves into a leaf.
    """
    folder = _above_leaf(folder)
    pid = anchor or os.getpid()
    is_alone = set(kernel_files.read(str(folder), "cgroup.procs").split()) <= {str(pid)}
    is_root = not (folder / "cgroup.type").exists()
    is_in_job = folder.name.startswith("spooler-") and not folder.suffix  # a scope would take us out of its limits
    if not anchor and has_systemd() and not is_in_job and not (is_alone and systemd.has_delegated(folder)):
        try:
            systemd.enter_scope(scope)
        except systemd.NoScope as error:
            raise NoCgroups(str(error), error.remedy) from None
        folder, is_root = _above_leaf(own_folders()[_UNIFIED]), False
    elif not os.access(folder, os.W_OK) or not (is_alone or is_root):
        cause = "holds other processes" if os.access(folder, os.W_OK) else "is not writable by this user"
        raise NoCgroups(
            f"the daemon's cgroup, {folder}, {cause}", "start the daemon alone in a cgroup that it may write to"
        )
    path = str(folder)
    controllers = {"memory", "pids", "cpuset", "cpu"} & set(kernel_files.read(path, "cgroup.controllers").split())
    if lacking := {"memory", "pids"} - controllers:
        raise NoCgroups(
            f"{folder} lacks the {min(lacking)} controller", "enable it in the parent's cgroup.subtree_control"
        )
    if not is_root:
        (folder / systemd.LEAF).mkdir(exist_ok=True)
        kernel_files.write(str(folder / systemd.LEAF), "cgroup.procs", pid)
    kernel_files.write(path, "cgroup.subtree_control", " ".join(f"+{name}" for name in sorted(controllers)))
    cpuset, quota = (path if name in controllers else None for name in ("cpuset", "cpu"))
    return Cgroup(2, path, path, path, cpuset, None if os.geteuid() else path, quota)
