"""Tells whether a path leaves the spool's own filesystem, without touching any other."""

import errno
import os
import re
import select
from typing import NamedTuple

from spooler.model.layout import Layout

_IN_MEMORY = (b"tmpfs", b"devtmpfs", b"ramfs")
_MOST_LINKS = 40  # as in the kernel
_LONGEST_PATH = 4096


class Mount(NamedTuple):
    """A filesystem that may hang. Mounting it anew gives it another id."""

    point: str
    id: bytes


class Mounts:
    """The mount table, which is read again whenever it has changed.

    The daemon cannot do without the filesystems that hold the spool or lead to it, and those in memory always answer.
    All others are **foreign**.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._table = open("/proc/self/mountinfo", "rb", buffering=0)  # noqa: SIM115
        self._changes = select.poll()
        self._changes.register(self._table, select.POLLPRI)
        self._foreign = self._read()

    def close(self) -> None:
        self._table.close()

    def foreign(self) -> dict[str, Mount]:
        """The foreign mounts by their mount points. It is the same object until the table changes."""
        if self._changes.poll(0):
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

    def __init__(self, foreign: dict[str, Mount]) -> None:
        self._foreign = foreign
        self._folders: dict[str, str | Mount | None] = {}

    def mount_of(self, path: str) -> Mount | None:
        """The first foreign mount that following this absolute path would enter, if any."""
        if len(path) >= _LONGEST_PATH:
            return None
        folder, _, name = path.rpartition("/")
        if folder not in self._folders:
            self._folders[folder] = self._resolve("", folder)
        found = self._folders[folder]
        found = self._resolve(found, name) if isinstance(found, str) else found
        return found if isinstance(found, Mount) else None

    def _resolve(self, real: str, rest: str) -> str | Mount | None:
        """Follows ``rest`` from the folder ``real``. Returns None where the kernel would give an error."""
        names, links = rest.split("/")[::-1], 0
        while names:
            if (name := names.pop()) in ("", "."):
                continue
            path = real.rpartition("/")[0] if name == ".." else f"{real}/{name}"
            if path in self._foreign:
                return self._foreign[path]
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
