"""Taking charge of a spool: making its folders, and being its only daemon."""

import contextlib
import fcntl
import logging
import os
from pathlib import Path

from spooler.host import rights
from spooler.host.account import Account
from spooler.model import durable
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout, check_only_root_can_change

log = logging.getLogger(__name__)


class DaemonLock:
    """Holds the spool's lock, which the kernel frees however the daemon ends."""

    def __init__(self, layout: Layout, account: Account, shared: bool) -> None:
        self._layout = layout
        self._shared = shared
        if shared:
            _check_shared(layout, account)
        elif layout.users.is_dir():
            raise SpoolError(f"{layout.root} has been a shared spool; put shared = true back in {layout.settings}")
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
        layout.state.chmod(0o711 if shared else 0o700)  # users must reach the socket, and no more
        self.make_folders()

    def make_folders(self) -> None:
        boxes = self._layout.boxes
        own = (
            [(self._layout.users, 0o755)]
            if self._shared
            else [(boxes.inbox, 0o700), (boxes.outbox, 0o755), (boxes.intake, 0o700)]
        )
        for folder, mode in (*own, (self._layout.records, 0o700)):
            if durable.make_folder(folder, mode):
                log.info("created %s", folder)

    def close(self) -> None:
        """So that nobody signals a pid that has gone to another process. The lock itself lasts until we exit."""
        with contextlib.suppress(OSError):
            os.pwrite(self._lock, b" " * 10, 0)

    def check(self) -> None:
        """With the lock file gone, a second daemon could start beside this one."""
        try:
            held = os.path.samestat(os.fstat(self._lock), self._layout.lock.stat())
        except (FileNotFoundError, NotADirectoryError):
            held = False
        if not held:
            raise SpoolError(f"{self._layout.lock} was removed or replaced, so this daemon stops")


def _check_shared(layout: Layout, account: Account) -> None:
    if account.uid != 0:
        raise SpoolError(f"{layout.settings} says shared = true, and only root can run a shared spool's daemon")
    rights.check_machine()
    for path in (layout.settings, layout.users, layout.state, layout.logs):
        check_only_root_can_change(Path(os.path.realpath(path)))
    check_only_root_can_change(layout.root)
    os.umask(0o022)  # users must be able to enter what is made for them
