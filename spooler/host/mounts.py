"""Tells whether a path leaves the spool's own filesystem, without touching any other."""

import errno
import os
import re
import select
import threading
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
    """The first foreign mount that it enters. None if only the work is too long for the daemon's loop."""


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

    def crossing(self, path: str) -> Crossing | None:
        """Where following this absolute path would enter a foreign mount, if it would."""
        if len(path) >= _LONGEST_PATH:
            return None
        folder, _, name = path.rpartition("/")
        if folder not in self._folders:
            start, real = self._root if folder.startswith(self._root[0]) else ("", "")
            self._folders[folder] = self._resolve(real, folder[len(start) :])
        if isinstance(found := self._folders[folder], Crossing):
            return found._replace(path=f"{found.path}/{name}")
        found = None if found is None else self._resolve(found, name)
        return found if isinstance(found, Crossing) else None

    def _resolve(self, real: str, rest: str) -> str | Crossing | None:
        """Follows ``rest`` from the folder ``real``. Returns None where the kernel would give an error."""
        names, links = rest.split("/")[::-1], 0
        while names:
            if (name := names.pop()) in ("", "."):
                continue
            path = real.rpartition("/")[0] if name == ".." else f"{real}/{name}"
            if path in self._foreign:
                return Crossing("/".join([path, *reversed(names)]), self._foreign[path])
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
