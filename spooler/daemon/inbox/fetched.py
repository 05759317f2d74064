"""Fetches what a drop needs and the loop must not read: files on foreign mounts, and a long ``each`` list.

The drop is read on the loop as if those files were not there, and they are noted as missing. The owner's path worker
copies them, and the drop is read again. The worker only supplies bytes, as the owner could in any file.
"""

import asyncio
import contextlib
import errno
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from spooler.daemon.inbox.reader import Drop, path_of_each, read_drop, with_cwd_pattern
from spooler.daemon.launch.user_paths import OnWait, UserPaths
from spooler.daemon.store.each_list import lines_to_a_block
from spooler.daemon.store.ledger import Ledger
from spooler.daemon.store.outbox import Outbox
from spooler.host.account import Account
from spooler.host.mounts import Crossing, Resolver
from spooler.model import following
from spooler.model.errors import SpoolError, explain
from spooler.model.following import Copy
from spooler.model.options import Options
from spooler.model.sweep import MAX_LIST, MAX_TASKS, read_lines
from spooler.model.text import read_start

_SHORT_LIST = 64 << 10
_SMALL_COPY = 16 << 10
_MOST_HELD = 64 << 20
_MOST_BLOCKS = 10_000


class _Need(NamedTuple):
    """One thing to fetch."""

    where: Crossing
    limit: int | None
    """How many of the file's bytes are wanted. None for the lines of a list."""


class Fetcher:
    """Fetches for one user's drops, and limits how much of the daemon's memory their copies take."""

    def __init__(self, paths: UserPaths, ledger: Ledger, outbox: Outbox) -> None:
        self.mounts = paths.mounts
        self._paths = paths
        self._ledger = ledger
        self._outbox = outbox
        self._held: weakref.WeakSet[Copy] = weakref.WeakSet()

    async def copy(self, where: Crossing, limit: int, on_wait: OnWait) -> Copy:
        account = self._outbox.account
        with open(account.private_file(), "rb") as bulk:
            mode, size, error = await self._paths.in_worker(
                account, where, on_wait, copy_file, where.path, limit, bulk=bulk.fileno()
            )
            copy = Copy(int(mode), int(size), os.pread(bulk.fileno(), limit, 0), int(error))
        if len(copy.data) > _SMALL_COPY:
            if sum(len(held.data) for held in self._held) > _MOST_HELD:
                raise SpoolError("other drops hold too many copies of files on other filesystems")
            self._held.add(copy)
        return copy

    async def store_list(self, where: Crossing, on_wait: OnWait) -> Sequence[str] | SpoolError:
        """Puts a list's lines into the ledger. Returns them, or why the drop is to be rejected."""
        account = self._outbox.account
        with open(account.private_file(), "rb") as bulk:
            try:
                count, per_block, sizes = await self._paths.in_worker(
                    account, where, on_wait, write_blocks, where.path, bulk=bulk.fileno()
                )
                count, per_block = int(count), int(per_block)
                return await self._ledger.store_list(count, per_block, _blocks(bulk.fileno(), count, per_block, sizes))
            except SpoolError as error:
                return SpoolError(str(error))  # without the traceback, which holds the blocks
            except (ValueError, TypeError, ArithmeticError):
                return SpoolError("each: the process that read the list gave an answer that cannot be read")


class Fetched(following.Watcher):
    """What has been fetched for one drop, and what is still missing."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.missing: list[_Need] = []
        """What the last reading did without. Its result counts only if this is empty."""
        self.drop: Drop | None = None
        """The result of that reading, if the intake need not read the drop again."""
        self._fetcher = fetcher
        self._resolver = Resolver(fetcher.mounts)
        self._found: dict[object, Copy | Sequence[str] | SpoolError] = {}
        self._used: set[object] = set()
        self._list_key: object = None
        self._task: asyncio.Task[None] | None = None
        self._at: _Need | None = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """A context in which to read the drop, with its owner's rights."""
        self.missing, self._used, self._resolver = [], set(), Resolver(self._fetcher.mounts)
        with following.watched_by(self):
            yield
        # A reading that was cut short, as that of a large drop first is, does not tell what is still needed.
        self._found = {key: found for key, found in list(self._found.items()) if key in self._used}

    def copy_of(self, path: str, limit: int) -> Copy | None:
        if not (where := self._resolver.crossing(path)):
            return None
        self._used.add(need := _Need(where, limit))
        if isinstance(copy := self._found.get(need), Copy):
            return copy
        self.missing.append(need)
        return Copy(0, 0, b"", errno.ENOENT)

    def look_ahead(self, entry: Path, options: Options, account: Account) -> None:
        """Notes what the intake is going to need of a whole drop, beyond what ``read_drop`` does."""
        if not self.missing and (options.each or "{" in (options.cwd or "")):
            with contextlib.suppress(SpoolError):  # the intake rejects it for that
                with_cwd_pattern(entry, read_drop(entry, account.uid).spec, account)
                self.long_list(entry, options, account)

    def long_list(self, entry: Path, options: Options, account: Account) -> Sequence[str] | None:
        """The lines of the drop's list, or None if it has none that is too long or too far to read on the loop."""
        if not options.each:
            return None
        path = path_of_each(entry, options, account)
        if where := self._resolver.crossing(str(path)):
            self._list_key = where
        elif (found := following.stat(path)) and found.st_size > _SHORT_LIST:
            where, self._list_key = Crossing(str(path), None), found.st_ino  # its path changes with the drop's
        else:
            return None
        self._used.add(self._list_key)
        if isinstance(lines := self._found.get(self._list_key), SpoolError):
            raise SpoolError(str(lines))
        if isinstance(lines, Sequence):
            return lines
        self.missing.append(_Need(where, None))
        return ()

    def fetch(self, on_wait: OnWait, on_done: Callable[[str | None], None]) -> bool:
        """Starts to fetch what is missing, unless that is under way. ``on_done`` is given the cause of a failure."""
        if self._task and not self._task.done() and self._at in self.missing:
            return False
        self.cancel()
        self._at = self.missing[0]
        self._task = asyncio.create_task(self._fetch(self.missing, self._list_key, on_wait, on_done))
        return True

    async def _fetch(
        self, needs: list[_Need], list_key: object, on_wait: OnWait, on_done: Callable[[str | None], None]
    ) -> None:
        try:
            for need in dict.fromkeys(needs):
                self._at = need
                if need.limit is None:
                    self._found[list_key] = await self._fetcher.store_list(need.where, on_wait)
                else:
                    self._found[need] = await self._fetcher.copy(need.where, need.limit, on_wait)
        except Exception as error:  # whatever the user's process says must not stop the daemon
            on_done(explain(error))
        else:
            on_done(None)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None

    def clear(self) -> None:
        """Forgets what was fetched, since the files may change before the drop is whole."""
        self._found = {}


def _blocks(file: int, count: int, per_block: int, sizes: Sequence[int]) -> Iterator[bytes]:
    """Yields the blocks that ``write_blocks`` wrote. Raises a ValueError for any that the ledger could not serve."""
    starts = range(0, count, per_block)
    if not (0 < count <= MAX_TASKS and 0 < len(starts) <= _MOST_BLOCKS and min(sizes) > 0) or sum(sizes) > 2 * MAX_LIST:
        raise ValueError
    for start, size, end in zip(starts, sizes, itertools.accumulate(sizes), strict=True):
        block = os.pread(file, size, end - size)
        if b"\0" in block or block.count(b"\n") + 1 != min(per_block, count - start):
            raise ValueError
        yield block


def copy_file(path: str, limit: int, bulk: BinaryIO) -> tuple[int, int, int]:
    """Runs in the path worker. Writes the start of a regular file, and returns the other fields of its ``Copy``."""
    try:
        with following.Following(path):
            found = os.stat(path)
        with contextlib.suppress(SpoolError):  # the mode tells that it is not a regular file
            bulk.write(read_start(path, limit) if limit else b"")
    except OSError as error:
        return 0, 0, error.errno or errno.EIO
    return found.st_mode, found.st_size, 0


def write_blocks(path: str, bulk: BinaryIO) -> tuple[int, int, list[int]]:
    """Runs in the path worker. Writes a list as the ledger keeps it, and returns how it is divided."""
    try:
        lines = read_lines(Path(path))
    except OSError as error:
        raise SpoolError(f"each: cannot read {path}: {error.strerror}") from None
    per_block = lines_to_a_block(lines)
    blocks = (os.fsencode("\n".join(lines[start : start + per_block])) for start in range(0, len(lines), per_block))
    return len(lines), per_block, list(map(bulk.write, blocks))
