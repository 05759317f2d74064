"""Checks an inbox entry: what is in it, when it last changed, and whether it is still being written.

It is called with the rights of the inbox's owner, and limits how many files and how deep a tree it lists.
"""

import contextlib
import itertools
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from spooler.daemon.inbox.reader import Drop, Incomplete, read_drop
from spooler.host.writers import open_for_writing
from spooler.model import durable, following
from spooler.model.errors import SpoolError
from spooler.model.layout import JobFolder
from spooler.model.options import Options
from spooler.model.target import TICKET_PREFIX

MAX_ENTRIES, MAX_DEPTH = 100_000, 100
_SMALL_ENTRIES = 32
_SMALL_BYTES = 1 << 20
_LINKED = (JobFolder.sources.name, JobFolder.submission.name, JobFolder.environment.name)
"""The files that are judged by mtime. Many drops may share them, and each link made or removed changes their ctime."""


class TakesLong(Exception):
    """The drop is too large to check without holding up the event loop."""


@dataclass(frozen=True)
class Contents:
    """A listing of a drop. Its ``signature`` changes whenever anything in the drop does."""

    files: tuple[Path, ...]
    folders: tuple[Path, ...]
    changed: float
    """The newest ctime."""
    signature: int


_NOT_LISTED = Contents((), (), 0.0, 0)


@dataclass(frozen=True)
class DropCheck:
    """The result of one check of a drop."""

    contents: Contents
    missing: str | None
    """What keeps it from being whole, besides time."""
    options: Options
    """Its options, as far as they can be read yet."""
    synced: bool
    excess: str | None = None
    """The limit that it is over."""
    drop: Drop | None = None
    """What it asks for, if a client has written it and none of that depends on where it lies."""


def check_drop(entry: Path, uid: int, *, renamed_in: bool, settled: int | None, small_only: bool) -> DropCheck:
    """Checks whether a drop is whole, and syncs it to the disk if it is.

    ``settled`` is the signature of contents that have been unchanged for long enough.
    """
    is_clients = (
        renamed_in
        and entry.name.startswith(TICKET_PREFIX)
        and following.is_file(JobFolder(entry).at(JobFolder.submission))
    )
    try:
        contents = _NOT_LISTED if is_clients else _list(entry, uid, small_only)  # a client has synced its own
    except SpoolError as error:
        return DropCheck(_NOT_LISTED, None, Options(), synced=False, excess=str(error))
    busy = None if renamed_in else open_for_writing(contents.files)
    missing, options, drop = None, Options(), None
    try:
        options = (drop := read_drop(entry, uid)).spec.options
    except Incomplete as error:
        missing, options = str(error), error.options
    except Exception:
        pass  # once it is whole, the intake rejects it for that
    if is_clients and drop and not drop.spec.script:
        return DropCheck(contents, None, options, synced=True, drop=drop)
    if busy:
        missing = f"{busy.relative_to(entry) if busy != entry else entry.name} is open for writing"
    if not renamed_in and (missing or contents.signature != settled):
        return DropCheck(contents, missing, options, synced=False)
    for path in (*contents.files, *contents.folders):
        with contextlib.suppress(PermissionError, FileNotFoundError):
            durable.sync(path)
    # A writer may have come and gone since the listing, all the more during a long sync.
    after = contents if renamed_in else _list(entry, uid, small_only=False)
    return DropCheck(after, None, options, synced=after.signature == contents.signature)


def _list(entry: Path, uid: int, small_only: bool) -> Contents:
    files, folders = [], []
    changed = signature = size = 0
    paths, deepest = [entry], len(entry.parts) + MAX_DEPTH
    for path in paths:
        try:
            found = path.lstat()
            stamp = found.st_mtime_ns if path.name in _LINKED else found.st_ctime_ns
            changed = max(changed, stamp)
            signature ^= hash((path, found.st_ino, found.st_size, stamp))
            if stat.S_ISREG(found.st_mode):
                files.append(path)
                size += found.st_size
            elif stat.S_ISDIR(found.st_mode) and (path != entry or found.st_uid == uid):
                folders.append(path)
                with os.scandir(path) as inside:
                    paths += (
                        Path(found.path)
                        for found in itertools.islice(inside, _SMALL_ENTRIES if small_only else MAX_ENTRIES + 1)
                    )
        except OSError:
            if path == entry and not folders:
                raise
        if small_only and (len(paths) > _SMALL_ENTRIES or size > _SMALL_BYTES):
            raise TakesLong
        if len(paths) > MAX_ENTRIES + 1:
            raise SpoolError(f"it holds more than {MAX_ENTRIES} files and folders; keep the data outside the drop")
        if len(path.parts) > deepest:
            raise SpoolError(f"its folders are nested more than {MAX_DEPTH} deep; pack them into an archive")
    return Contents(tuple(files), tuple(folders), changed / 1e9, signature)
