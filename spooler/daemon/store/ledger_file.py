"""Opens and upgrades the ledger's file, tells damage from transient faults, and sets a damaged file aside."""

import contextlib
import errno
import itertools
import logging
import os
import re
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from spooler.daemon.store.commit_marker import CommitMarker
from spooler.host.machine import boot_id
from spooler.host.rights import acting_as
from spooler.model import durable
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout

log = logging.getLogger(__name__)

_PAGE = 4096
_PAGES_TO_A_STEP = 512
_LONGEST_PATH = 504
_CHECKED_UP_TO = 16 << 20  # checking a larger ledger would delay the start; a later read finds its damage
_STEPS_TO_PROGRESS = 1000
_LOG_KEPT = 8 << 20  # the size to which the write-ahead log shrinks back after a large commit
_OLDEST_SQLITE = (3, 26)  # that of RHEL 8; the ledger's SQL must use nothing newer
_CORRUPT_INDEX = 779  # Python names it only if it was built with SQLite 3.32 or newer
_ALWAYS_DAMAGE = (sqlite3.SQLITE_NOTADB, _CORRUPT_INDEX, sqlite3.SQLITE_IOERR_SHORT_READ)


class Damaged(SpoolError):
    """The ledger is damaged, and nothing more can be committed until it has been rebuilt."""

    def __init__(self) -> None:
        super().__init__("the ledger is damaged, and is being rebuilt; try again in a moment")


class LedgerFile:
    """The connection to the ledger's file, and the checks for damage.

    Once it is open, the ledger is either sound as far as can be seen, or empty, with the damaged one set aside.
    """

    def __init__(
        self,
        layout: Layout,
        migrations: Sequence[str],
        functions: Mapping[str, Callable[..., float]],
        on_damage: Callable[[], None],
        on_progress: Callable[[], None],
    ) -> None:
        """``on_damage`` is called if damage is found while the ledger is in use.

        ``functions`` are for the migrations' SQL, and ``on_progress`` is called often while that upgrades a ledger.
        """
        self._on_damage: Callable[[], None] = lambda: None
        self.is_damaged = False
        self.connection = sqlite3.connect(":memory:")  # a placeholder until the file has passed the first checks
        _check_library(self.connection)
        self._layout = layout
        self._is_closing, self._copying = False, threading.Lock()
        self._migrations = migrations
        self._functions = functions
        self._on_progress = on_progress
        self._files = layout.ledger, layout.ledger_log
        self._seen: dict[Path, os.stat_result] = {}
        self.marker = CommitMarker(layout.tally)
        self._refuse_newer(self.marker.state.format)  # so that a newer ledger is not taken for a damaged one
        try:
            self._open()
        except Damaged:
            self._set_aside()
            self._open()
        self.check_files()
        self._on_damage = on_damage

    def _refuse_newer(self, found: int) -> None:
        if found > len(self._migrations):
            raise SpoolError(
                f"{self._layout.ledger} has format {found}, from a newer Spooler than this one; upgrade Spooler"
            )

    def _open(self) -> None:
        size, log_size = (path.stat().st_size if path.exists() else None for path in self._files)
        if self.marker.state.is_condemned:
            raise self.mark_damaged("it was found damaged")
        if not size and (log_size or self.marker.last_change[0]):  # finding no database, SQLite would delete the log
            raise self.mark_damaged("it is missing" if size is None else "it is empty")
        if size and size % _PAGE and not log_size:
            raise self.mark_damaged("it is cut short")
        if log_size is None and self.marker.state.has_log and self.is_after_power_cut:
            raise self.mark_damaged("its log is missing")  # the marker may have lost its last write too
        # Closing any descriptor of the file would drop SQLite's locks, so this comes first.
        os.close(os.open(self._layout.ledger, os.O_RDWR | os.O_CREAT, 0o600))
        self.connection.close()
        try:
            self.connection = sqlite3.connect(self._layout.ledger, isolation_level=None, check_same_thread=False)
            self.connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # needs no shared memory, so NFS will do
            self._migrate(is_checked=(size or 0) + (log_size or 0) <= _CHECKED_UP_TO)
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CANTOPEN:
                self._explain_refusal()
            raise self.fault_for(error, "open") from None
        durable.sync(self._layout.state)

    def _explain_refusal(self) -> None:
        """Raises an error that names the cause, if one is found. SQLite does not say why it cannot open a file."""
        if len(os.fsencode(self._layout.ledger)) > _LONGEST_PATH:
            raise SpoolError(
                f"the ledger's path is over SQLite's {_LONGEST_PATH} bytes; move the spool to a shorter path"
            ) from None
        if (disk := os.statvfs(self._layout.state)).f_files and not disk.f_favail:
            raise _transient_error("open", f"{os.strerror(errno.ENOSPC)} (it has no free inode)") from None

    def _migrate(self, is_checked: bool) -> None:
        execute = self.connection.execute
        (found,) = execute("PRAGMA user_version").fetchone()
        self._refuse_newer(found)
        if is_checked and not self._passes("quick_check"):
            raise self._damage_or_transient("some of its pages are malformed", "open")
        job_id, changes = self.marker.last_change
        query = "SELECT 1 FROM jobs WHERE id = ? AND changes >= ?"
        if job_id and not (found and execute(query, (job_id, changes)).fetchone()):
            raise self.mark_damaged("its last changes are missing")
        if found:  # make the daemon's first reads now, whatever the ledger's size, while damage can still be set aside
            execute("SELECT max(id), (SELECT last_id FROM origin) FROM jobs").fetchall()
        execute(f"PRAGMA page_size = {_PAGE}")
        execute("PRAGMA journal_mode = WAL")
        execute("PRAGMA synchronous = FULL")
        execute(f"PRAGMA journal_size_limit = {_LOG_KEPT}")
        execute("PRAGMA temp_store = MEMORY")  # so that it opens no file while we have a user's rights
        for name, function in self._functions.items():
            self.connection.create_function(name, -1, function)
        self.connection.set_progress_handler(self._on_progress if found else None, _STEPS_TO_PROGRESS)
        for version, script in enumerate(self._migrations[found:], found + 1):
            self.connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {version}; COMMIT;")
        self.connection.set_progress_handler(None, 0)

    def _passes(self, check: str) -> bool:
        return bool(self.connection.execute(f"PRAGMA {check}(1)").fetchone() == ("ok",))

    def fault_for(self, error: sqlite3.Error, verb: str) -> Exception:
        """Returns what to raise in place of an SQLite error: ``Damaged``, or an OSError."""
        code = getattr(error, "sqlite_errorcode", None)
        if self.is_damaged or code in _ALWAYS_DAMAGE or str(error).startswith(("Could not decode", "no such table")):
            return self.mark_damaged(str(error))
        return (
            self._damage_or_transient(str(error), verb)
            if code == sqlite3.SQLITE_CORRUPT
            else _transient_error(verb, str(error))
        )

    def _damage_or_transient(self, cause: str, verb: str) -> Exception:
        return (
            self.mark_damaged(cause) if self._is_truly_malformed() else _transient_error(verb, os.strerror(errno.EIO))
        )

    def _is_truly_malformed(self) -> bool:
        """Whether the file is corrupt, and not just unreadable for the moment.

        SQLite reports corruption also when the disk fails a read. Then a second check passes, or a plain read fails
        too.
        """
        with contextlib.suppress(sqlite3.Error):
            if self._passes("integrity_check"):
                return False
        try:
            with acting_as(None):
                for path in self._files:
                    with contextlib.suppress(FileNotFoundError):
                        _read_through(path)
        except OSError:
            return False
        return True

    def mark_damaged(self, cause: str) -> Damaged:
        """Marks the ledger as damaged, and returns the error to raise.

        From here on nothing is committed, and whichever daemon opens the ledger next sets it aside.
        """
        if not self.is_damaged:
            self.is_damaged = True
            if not self.marker.state.is_condemned:
                # SQLite's message may quote a row, which must not reach the log.
                cause = re.sub(r"[^\w .,:()-]", "", cause.partition(" with text")[0], flags=re.ASCII)[:200]
                log.error("the ledger %s is damaged: %s", self._layout.ledger, cause)
                with contextlib.suppress(OSError), acting_as(None):  # _set_aside writes it again, and raises
                    self.marker.write(damage=cause, aside=self._free_name(), is_condemned=True)
            self._on_damage()
        return Damaged()

    def _free_name(self) -> str:
        stamp = time.strftime("%Y-%m-%dT%H-%M-%SZ", time.gmtime())
        names = itertools.chain([stamp], (f"{stamp}.{number}" for number in itertools.count(2)))
        return next(name for name in names if not os.path.lexists(self._layout.damaged / name))

    def check_files(self) -> None:
        """Marks the ledger as damaged if one of its files was deleted, replaced or cut short.

        SQLite itself would go on writing to such a file.
        """
        for path in self._files:
            before = self._seen.get(path)
            try:
                now = self._seen[path] = path.stat()
            except FileNotFoundError:
                now = None
            if before and not (now and os.path.samestat(before, now)):
                self.mark_damaged(f"{path.name} was deleted or replaced")
            elif before and now and now.st_size < min(before.st_size, _LOG_KEPT if path != self._files[0] else 2**62):
                self.mark_damaged(f"{path.name} was cut short")

    def mark_serving(self) -> None:
        """Writes to the commit marker that recovery is complete, and that a daemon of this boot has the ledger open."""
        with contextlib.suppress(OSError):  # a disk that is too full even for this is no reason not to serve
            self.marker.write(format=len(self._migrations), boot=boot_id(), has_log=True, damage=None, aside=None)

    @property
    def is_after_power_cut(self) -> bool:
        """Whether the machine went down, by a power cut or otherwise, while the last daemon had the ledger open."""
        return self.marker.state.boot not in (None, boot_id())

    def copy_to(self, target: sqlite3.Connection) -> None:
        """Copies the ledger in short steps. It is called in a thread, and the daemon goes on committing meanwhile.

        The file is locked against other connections, so this uses the daemon's own. SQLite then applies each commit to
        the copy too, and lets no step fall inside a transaction.
        """

        def after_step(*_: int) -> None:
            if self._is_closing:
                raise sqlite3.OperationalError("the daemon is stopping")
            time.sleep(0.001)

        with self._copying:
            after_step()
            self.connection.backup(target, pages=_PAGES_TO_A_STEP, progress=after_step, sleep=0.001)

    def close(self) -> None:
        self._is_closing = True
        with self._copying, contextlib.closing(self.marker):
            if self.is_damaged:
                self._set_aside()
                return
            with contextlib.suppress(OSError):  # an earlier boot's id stays until a daemon has recovered from it
                self.marker.write(has_log=False, boot=self.marker.state.boot if self.is_after_power_cut else None)
            self.connection.close()

    def _set_aside(self) -> None:
        """Moves the damaged ledger's files to a folder of their own. It is safe to repeat after a crash.

        The connection is closed only after the move, or SQLite would copy the write-ahead log into the database.
        """
        self.marker.write()
        aside = self._layout.damaged / (self.marker.state.aside or self._free_name())
        for path in filter(os.path.lexists, self._files):
            durable.make_folder(self._layout.damaged, 0o700)
            durable.make_folder(aside, 0o700)
            durable.rename(path, aside / path.name)
            durable.sync(aside)
        self.marker.last_change = 0, 0
        self.marker.write(is_condemned=False, has_log=False)
        self.connection.close()
        self.is_damaged = False


def _check_library(connection: sqlite3.Connection) -> None:
    """Refuses an SQLite that cannot run the ledger's SQL, before its errors could be taken for damage."""
    with contextlib.suppress(sqlite3.OperationalError):
        if sqlite3.sqlite_version_info >= _OLDEST_SQLITE:
            connection.execute("SELECT json_valid('[]')").fetchall()  # a build could leave it out before 3.38
            return
    lack = " without them" if sqlite3.sqlite_version_info >= _OLDEST_SQLITE else ""
    raise SpoolError(
        f"the daemon needs SQLite {_OLDEST_SQLITE[0]}.{_OLDEST_SQLITE[1]} or newer with the JSON functions, and "
        f"{sys.executable} has {sqlite3.sqlite_version}{lack}; install Spooler under a Python from conda-forge or uv, "
        "which bring their own"
    )


def _transient_error(verb: str, cause: str) -> OSError:
    return OSError(errno.EIO, f"cannot {verb} the ledger: {cause}")


def _read_through(path: Path) -> None:
    with open(path, "rb", buffering=0) as file:
        while file.read(1 << 20):
            pass
