"""One look at an inbox entry: what is in it, when it last changed, and whether it is still being written."""

import contextlib
import itertools
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from spooler.daemon.drops import Lacking, read_drop
from spooler.host.writers import open_for_writing
from spooler.model import durable
from spooler.model.layout import JobFolder
from spooler.model.options import Options
from spooler.model.target import TICKET_PREFIX

_SMALL_ENTRIES = 32
_SMALL_BYTES = 1 << 20


class TooLarge(Exception):
    """Looking at this drop would hold up the loop."""


@dataclass(frozen=True)
class Contents:
    files: tuple[Path, ...]
    folders: tuple[Path, ...]
    changed: float
    """The newest ctime."""
    signature: int


@dataclass(frozen=True)
class Survey:
    contents: Contents
    lack: str | None
    """What keeps it from being whole, besides time."""
    options: Options
    """As far as they can be read yet."""
    synced: bool


def survey(entry: Path, uid: int, *, renamed_in: bool, settled: int | None, small_only: bool) -> Survey:
    """``settled`` is the signature of contents that have been still for long enough. A whole drop is synced."""
    contents = _list(entry, uid, small_only)
    busy = None if renamed_in else open_for_writing(contents.files)
    lack, options = None, Options()
    try:
        options = read_drop(entry, uid).plan.options
    except Lacking as error:
        lack, options = str(error), error.options
    except Exception:
        pass  # once it is whole, the intake rejects it for that
    if busy:
        lack = f"{busy.relative_to(entry) if busy != entry else entry.name} is open for writing"
    if not renamed_in and (lack or contents.signature != settled):
        return Survey(contents, lack, options, synced=False)
    is_clients = renamed_in and entry.name.startswith(TICKET_PREFIX) and JobFolder(entry).submission in contents.files
    for path in () if is_clients else (*contents.files, *contents.folders):  # a client has synced its own
        with contextlib.suppress(PermissionError, FileNotFoundError):
            durable.sync(path)
    # A writer may have come and gone since the listing, all the more during a long sync.
    after = contents if renamed_in else _list(entry, uid, small_only=False)
    return Survey(after, None, options, synced=after.signature == contents.signature)


def _list(entry: Path, uid: int, small_only: bool) -> Contents:
    files, folders = [], []
    changed = signature = size = 0
    paths = [entry]
    for path in paths:
        try:
            found = path.lstat()
            changed = max(changed, found.st_ctime_ns)
            signature ^= hash((path, found.st_ino, found.st_size, found.st_ctime_ns))
            if stat.S_ISREG(found.st_mode):
                files.append(path)
                is_stored = found.st_nlink > 1 and path == JobFolder(entry).sources  # and long since synced
                size += 0 if is_stored else found.st_size
            elif stat.S_ISDIR(found.st_mode) and (path != entry or found.st_uid == uid):
                folders.append(path)
                with os.scandir(path) as inside:
                    paths += (
                        Path(found.path) for found in itertools.islice(inside, _SMALL_ENTRIES if small_only else None)
                    )
        except OSError:
            if path == entry and not folders:
                raise
        if small_only and (len(paths) > _SMALL_ENTRIES or size > _SMALL_BYTES):
            raise TooLarge
    return Contents(tuple(files), tuple(folders), changed / 1e9, signature)
