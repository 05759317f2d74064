"""Takes charge of a spool: makes its folders, and ensures that this is its only daemon."""

import contextlib
import fcntl
import logging
import os

from spooler.daemon.spool_kinds import SpoolKind
from spooler.host.account import Account
from spooler.model import durable
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout

log = logging.getLogger(__name__)


class DaemonLock:
    """Holds the spool's lock, which the kernel frees however the daemon ends."""

    def __init__(self, layout: Layout, account: Account, kind: SpoolKind) -> None:
        self._layout = layout
        self._kind = kind
        kind.check(layout, account)
        for folder, owners in ((layout.root, (account.uid, 0)), (layout.state, (account.uid,))):
            durable.make_folder(folder, 0o700 if folder == layout.state else 0o755)
            if (owner := folder.stat().st_uid) not in owners:
                raise SpoolError(f"{folder} belongs to uid {owner}; a personal spool is run by its owner alone")
        self._lock = os.open(layout.lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pid = os.read(self._lock, 20).decode(errors="replace").strip()
            raise SpoolError(
                f"a daemon is already running on {layout.root}" + (f" (pid {pid})" if pid else "")
            ) from None
        os.pwrite(self._lock, f"{os.getpid():<10}\n".encode(), 0)
        layout.state.chmod(kind.state_mode)
        self.make_folders()

    def make_folders(self) -> None:
        for folder, mode in (*self._kind.folders(self._layout), (self._layout.records, 0o700)):
            if durable.make_folder(folder, mode):
                log.info("created %s", folder)

    def close(self) -> None:
        """Blanks the pid in the lock file, so that nobody signals a process that reuses it.

        The lock itself lasts until the daemon exits.
        """
        with contextlib.suppress(OSError):
            os.pwrite(self._lock, b" " * 10, 0)

    def check(self) -> None:
        """Raises a SpoolError if the lock file was removed or replaced, since a second daemon could then start."""
        try:
            held = os.path.samestat(os.fstat(self._lock), self._layout.lock.stat())
        except (FileNotFoundError, NotADirectoryError):
            held = False
        if not held:
            raise SpoolError(f"{self._layout.lock} was removed or replaced, so this daemon stops")
