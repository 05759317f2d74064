"""Tells whether a path leaves the spool's own filesystem, without touching any other."""

import errno
import os
import re
import select
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from spooler.model.layout import Layout

_IN_MEMORY = (b"tmpfs", b"devtmpfs", b"ramfs", b"proc")
_MOST_LINKS = 40  # as in the kernel
_LONGEST_PATH = 4096


class Mount(NamedTuple):
    """A filesystem that may hang. Mounting it anew gives it another id."""

    point: str
    id: bytes


class Crossing(NamedTuple):
    """A path for another process to follow. Its links are resolved as far as the mount."""

    path: str
    mount: Mount | None
    """The innermost foreign mount that it names. None if only the work is too long for the daemon's loop."""


class Mounts:
    """The mount table, which is read again whenever it has changed.

    The daemon cannot do without the filesystems that hold the spool or lead to it, and those in memory always answer.
    All others are **foreign**.
    """

    def __init__(self, layout: Layout) -> None:
        self.root = f"{layout.root}/", os.path.realpath(layout.root)
        """The spool's folder as the daemon's paths start with it, and as it really is."""
        self._layout = layout
        self._lock = threading.Lock()
        self._table = open("/proc/self/mountinfo", "rb", buffering=0)  # noqa: SIM115
        self._changes = select.poll()
        self._changes.register(self._table, select.POLLPRI)
        self._foreign = self._read()

    def close(self) -> None:
        self._table.close()

    def foreign(self) -> dict[str, Mount]:
        """The foreign mounts by their mount points. It is the same object until the table changes."""
        with self._lock:
            if not self._table.closed and self._changes.poll(0):
                self._foreign = self._read()
            return self._foreign

    def beneath(self, folder: str) -> str | None:
        """The point of a foreign mount at or in this folder of the spool, if there is one."""
        real = f"{self.root[1]}/{folder.removeprefix(self.root[0])}/"
        return next((point for point in self.foreign() if f"{point}/".startswith(real)), None)

    def _read(self) -> dict[str, Mount]:
        self._table.seek(0)
        layout, mounts, own_devices = self._layout, [], set()
        own = [os.path.realpath(path) for path in (layout.users, layout.root, layout.boxes.inbox, layout.boxes.outbox)]
        boxes = re.compile(re.escape(own[0]) + "/[^/]+(/inbox|/outbox)?")
        for fields in map(bytes.split, self._table.readall().splitlines()):
            point = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4]))
            leads_to_spool = any(f"{path}/".startswith(f"{point.rstrip('/')}/") for path in own)
            if leads_to_spool or boxes.fullmatch(point):
                own_devices.add(fields[2])
            elif fields[fields.index(b"-", 6) + 1] not in _IN_MEMORY:
                mounts.append((fields[2], Mount(point, fields[0] + b" " + fields[2])))
        return {mount.point: mount for device, mount in mounts if device not in own_devices}


class Resolver:
    """Resolves paths one name at a time, as the kernel would, and stops at a foreign mount.

    It remembers the folders that it has resolved, so use one only for a moment.
    """

    def __init__(self, mounts: Mounts) -> None:
        self._foreign = mounts.foreign()
        self._root = mounts.root
        self._folders: dict[str, str | Crossing | None] = {}

    def knows(self, mounts: Mounts) -> bool:
        """Whether the mount table is still the one that it was made with."""
        return mounts.foreign() is self._foreign

    def crossing(self, path: str) -> Crossing | None:
        """Where following this absolute path would enter a foreign mount, if it would."""
        if len(path) >= _LONGEST_PATH:
            return None
        folder, _, name = path.rpartition("/")
        if folder not in self._folders:
            start, real = self._root if folder.startswith(self._root[0]) else ("", "")
            self._folders[folder] = _resolve(self._foreign, real, folder[len(start) :])
        if isinstance(found := self._folders[folder], Crossing):
            return crossing_by_name(self._foreign, f"{found.path}/{name}")
        found = None if found is None else _resolve(self._foreign, found, name)
        return crossing_by_name(self._foreign, found.path) if isinstance(found, Crossing) else None


def crossing_by_name(foreign: Mapping[str, Mount], path: str) -> Crossing | None:
    """Puts a path down to the last mount that it names, so that one in a home is not taken for the home's own."""
    folder = f"{path}/"
    points = [point for point in foreign if folder.startswith(f"{point}/")]
    return Crossing(path, foreign[max(points, key=len)]) if points else None


def path_beyond(point: str, points: Iterable[str], path: str) -> str | None:
    """Follows a path through the mount at ``point``, and so may hang. Returns it if a link leads it into another."""
    others = {other: Mount(other, b"") for other in points if not f"{point}/".startswith(f"{other}/")}
    return found.path if isinstance(found := _resolve(others, "", path), Crossing) else None


def _resolve(foreign: Mapping[str, Mount], real: str, rest: str) -> str | Crossing | None:
    """Follows ``rest`` from the folder ``real``. Returns None where the kernel would give an error."""
    names, links = rest.split("/")[::-1], 0
    while names:
        if (name := names.pop()) in ("", "."):
            continue
        path = real.rpartition("/")[0] if name == ".." else f"{real}/{name}"
        if path in foreign:
            return Crossing("/".join([path, *reversed(names)]), foreign[path])
        try:
            target = os.readlink(path or "/")
        except ValueError:
            return None
        except OSError as error:
            if error.errno != errno.EINVAL:
                return None
            real = path
            continue
        if (links := links + 1) > _MOST_LINKS:
            return None
        real = "" if target.startswith("/") else real
        names += target.split("/")[::-1]
    return real
