"""Writes ``spoolctl backup``: a tar file of a running spool, which is restored by unpacking it.

The ledger in it is that of one moment. The job folders are read afterwards, each with its owner's rights, and those of
newer jobs are left out. The restored spool is paused, since its queued jobs may have run after that moment.
"""

import contextlib
import io
import json
import os
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from spooler.client.spool_client import SpoolClient
from spooler.model import api, durable
from spooler.model.errors import SpoolError
from spooler.model.layout import PAUSE, Boxes, Layout, id_in
from spooler.model.status import timestamp

_RESTORED = "restored from a backup of {}; its waiting jobs may have run since, so check them before spoolctl resume"


def back_up(client: SpoolClient, target: Path) -> bool:
    """Writes the file, which appears only once it is whole. Returns False if it warned of files that it left out."""
    layout = client.layout
    if client.is_shared and os.geteuid():
        raise SpoolError("only root can back up a shared spool")
    if Path(os.path.realpath(target)).is_relative_to(layout.root):
        raise SpoolError(f"{target} is inside the spool; put the backup somewhere else")
    if target.exists() and not target.is_file():
        raise SpoolError(f"{target} is not a regular file; give the name of the file to write")
    if not target.parent.is_dir():
        raise SpoolError(f"there is no folder {target.parent}")
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            is_compressed = target.suffix in (".gz", ".tgz")
            with tarfile.open(fileobj=file, mode="w:gz" if is_compressed else "w") as tar:
                archive = _Archive(tar, layout, client.warn)
                _add_spool(archive, client)
        durable.sync(partial)
        durable.rename(partial, target)
        durable.sync(target.parent)
    finally:
        partial.unlink(missing_ok=True)
    return archive.is_whole


def _add_spool(archive: "_Archive", client: SpoolClient) -> None:
    layout, copy = client.layout, client.send(api.CopyLedger(), patience=None)
    with open(path := layout.ledger_copies / copy.name, "rb") as ledger:
        path.unlink()
        archive.add(layout.state)
        archive.add_bytes(layout.ledger, ledger, os.fstat(ledger.fileno()).st_size)
    for path in (layout.settings, layout.owners, layout.environments, layout.facts, layout.logs):
        archive.add_tree(path)
    pause = json.dumps(_RESTORED.format(timestamp())).encode()
    archive.add_bytes(layout.facts / PAUSE, io.BytesIO(pause), len(pause))
    if not client.is_shared:
        _add_boxes(archive, layout.boxes, copy.last_id)
        return
    archive.add(layout.users)
    for folder in sorted(layout.users.iterdir()):
        archive.add(folder)
        with contextlib.suppress(FileNotFoundError):  # the daemon is just making it
            owner = (boxes := layout.boxes_of(folder.name)).outbox.lstat()
            with _acting_as(owner.st_uid, owner.st_gid):
                _add_boxes(archive, boxes, copy.last_id)


@contextlib.contextmanager
def _acting_as(uid: int, gid: int) -> Iterator[None]:
    own_gid, own_groups = os.getegid(), os.getgroups()
    try:
        os.setgroups([])
        os.setegid(gid)
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)


def _add_boxes(archive: "_Archive", boxes: Boxes, last_id: int) -> None:
    """Adds the drops before the jobs, so that a job which moves to the outbox meanwhile is in one of the two."""

    def is_known(entry: Path) -> bool:
        name = os.readlink(entry) if entry.is_symlink() else entry.name
        return (id_in(name) or 0) <= last_id and entry not in (boxes.trash, boxes.intake, boxes.scratch)

    archive.add_tree(boxes.inbox)
    archive.add(boxes.outbox)
    archive.add_tree(boxes.intake)
    for entry in archive.entries(boxes.outbox):
        with contextlib.suppress(FileNotFoundError):
            if is_known(entry):
                archive.add_tree(entry)


class _Archive:
    """A tar file that takes files which may change or vanish as they are read. Links are never followed."""

    def __init__(self, tar: tarfile.TarFile, layout: Layout, warn: Callable[[str], None]) -> None:
        self.is_whole = True
        self._tar = tar
        self._root = layout.root
        self._warn = warn

    def add_tree(self, top: Path) -> None:
        left = [top]
        while left:
            if self.add(path := left.pop()):
                left += reversed(self.entries(path))

    def entries(self, folder: Path) -> list[Path]:
        with self._passing_over(folder):
            return sorted(folder.iterdir())
        return []

    def add(self, path: Path) -> bool:
        """Adds one entry without its contents, and returns whether it is a folder."""
        info = None
        with contextlib.ExitStack() as files:
            with self._passing_over(path):
                found, file = self._tar.gettarinfo(path, str(path.relative_to(self._root))), None
                if found and found.isreg():
                    file = _Padded(files.enter_context(open(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb")))
                info = found  # None for a socket
            if info:
                self._tar.addfile(info, file)
                self._tar.members.clear()  # type: ignore[attr-defined]  # it would remember millions
        return bool(info and info.isdir())

    def add_bytes(self, path: Path, content: BinaryIO, size: int) -> None:
        info = tarfile.TarInfo(str(path.relative_to(self._root)))
        info.size, info.mode, info.uid, info.gid, info.mtime = size, 0o600, os.geteuid(), os.getegid(), int(time.time())
        self._tar.addfile(info, content)

    @contextlib.contextmanager
    def _passing_over(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            self.is_whole = False
            self._warn(f"left out {str(path)[:300]}: {error.strerror}")


class _Padded:
    """A file that never ends early. A log may be cut short after its size has gone into the archive."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self, size: int = -1, /) -> bytes:
        return self._file.read(size).ljust(size, b"\0")
