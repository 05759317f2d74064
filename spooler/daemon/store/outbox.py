"""What the daemon does in an outbox: status files, earlier attempts, and the link to the newest job of each name.

Users and their jobs can change anything here, so all is done with the owner's rights, and nothing that is read back is
relied on. A job's folder may be a link to another disk, so entering it raises ``NoAnswer`` while that hangs.
"""

import contextlib
import ctypes
import functools
import logging
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from spooler.executor.system import claims, disk, log_rotation
from spooler.host.account import Account
from spooler.host.mount_probe import NoAnswer
from spooler.model import durable, following
from spooler.model.errors import explain
from spooler.model.layout import Boxes, JobFolder, id_in
from spooler.model.states import State
from spooler.model.status import Status

log = logging.getLogger(__name__)


_P = ParamSpec("_P")
_T = TypeVar("_T")


def _as_owner(method: Callable[Concatenate["Outbox", _P], _T]) -> Callable[Concatenate["Outbox", _P], _T]:
    @functools.wraps(method)
    def with_rights(outbox: "Outbox", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        with outbox.account.acting():
            return method(outbox, *args, **kwargs)

    return with_rights


class Outbox:
    """One user's outbox. Every method that touches it takes on that user's rights."""

    def __init__(self, boxes: Boxes, account: Account) -> None:
        self.boxes = boxes
        self.account = account

    @_as_owner
    def has_folder(self, status: Status) -> bool:
        """Whether the job's folder is there, or may be."""
        try:
            return following.is_dir(self.folder(status).where)
        except NoAnswer:
            return True

    @_as_owner
    def ensure_folder(self, status: Status) -> bool:
        """Like ``has_folder``, but first makes a task's folder if its sweep's is still there."""
        if status.task is not None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if self._make_task_folder(status):
                    return True
        return self.has_folder(status)

    def folder(self, status: Status) -> JobFolder:
        return self.boxes.folder(status.name, status.id, status.task)

    def _enter(self, status: Status) -> JobFolder:
        with following.Following((folder := self.folder(status)).where):
            return folder

    @_as_owner
    def write_status(self, status: Status) -> None:
        """Writes a job's status.json. It is not synced, since the ledger has the status; see ``sync_status``."""
        if status.renamed_from:
            self.follow_rename(status)
        folder = self._enter(status)
        try:
            make_writable(folder.where)
        except FileNotFoundError:
            if status.task is None:
                raise
            if not status.started and status.state is not State.COMPLETED:  # it gets one as it starts or is skipped
                return
            self._make_task_folder(status)
        if not status.started and status.attempt > 1:
            with contextlib.suppress(OSError):  # this is tried again at the next start, which needs it to succeed
                self.put_away_last_attempt(status)
        durable.replace(folder.at(JobFolder.status), _encode(status), synced=False)

    @_as_owner
    def why_not_renamed(self, job: Status, renamed: Status) -> str | None:
        """Why the job's folder could not follow it to a new name."""
        try:
            self.follow_rename(job)
        except OSError as error:
            return explain(error)
        old, new = self.folder(job).where, self.folder(renamed).where
        if not os.path.lexists(old):
            return f"its folder is gone: {old}"
        if not os.access(self.boxes.outbox, os.W_OK, effective_ids=True):
            return f"{self.boxes.outbox} cannot be written to"
        return f"{new} is in the way" if old != new and os.path.lexists(new) else None

    @_as_owner
    def follow_rename(self, job: Status) -> None:
        """Gives the folder and the link of a renamed job its new name, unless they have it. It is safe to repeat.

        The new status goes first. It has both names, so a rebuild takes it for the folder's own under either.
        """
        if not job.renamed_from:
            return
        old, new = self.boxes.folder(job.renamed_from, job.id), self.folder(job)
        if os.path.lexists(new.where) or not os.path.lexists(old.where):
            return
        with following.Following(old.where):
            make_writable(old.where)
        durable.replace(old.status, _encode(job))
        durable.sync(old.path)
        if self._linked_id(job.renamed_from) == job.id:
            os.unlink(self.boxes.link(job.renamed_from))
        self.link(job)
        durable.rename(old.where, new.where)
        durable.sync(self.boxes.outbox)

    def _make_task_folder(self, task: Status) -> bool:
        """Makes a task's folder, but only if its sweep's folder is still there. False if the name was taken."""
        folder = self._enter(task)
        try:
            os.mkdir(folder.where)
        except FileExistsError:
            return False
        except FileNotFoundError:
            for path in (folder.path.parent.parent, folder.path.parent, folder.path):
                path.mkdir(exist_ok=True)
        return True

    @_as_owner
    def sync_status(self, status: Status) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, NoAnswer):
            folder = self._enter(status)
            durable.sync(folder.status)
            for path in (folder.path, *folder.path.parents[: 0 if status.task is None else 2]):
                durable.sync(path)

    @_as_owner
    def sync_filesystem(self, status: Status) -> None:
        """Flushes all of the filesystem that has the job's folder."""
        descriptor = os.open(self._enter(status).where, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        finally:
            os.close(descriptor)

    @_as_owner
    def note_leased(self, task: Status, first: int, last: int) -> None:
        """Tells a rebuild that a task in this range may have no folder only because its lease has not reached it."""
        with contextlib.suppress(OSError):  # such tasks would then be lost, which is safe
            path = self._enter(task._replace(task=None)).at(JobFolder.leased)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY, 0o666)
            try:
                os.pwrite(descriptor, b"%9d %9d\n" % (first, last), 0)
            finally:
                os.close(descriptor)

    @_as_owner
    def has_made_a_call(self, task: Status) -> bool:
        """Whether a task of a sweep with ``chunksize = "auto"`` has begun any call, as far as can be told."""
        try:
            return claims.has_begun(self._enter(task._replace(task=None)).where, task.key.task)
        except OSError:
            return False

    @_as_owner
    def keep_status(self, ended: Status) -> None:
        """Saves the final status of an attempt in that attempt's own folder, before the job is retried."""
        earlier = self.folder(ended).attempt(ended.attempt)
        try:
            if ended.started and self._enter(ended).path.is_dir():
                earlier.path.mkdir(parents=True, exist_ok=True)
                durable.replace(earlier.status, _encode(ended), synced=ended.task is None)
        except OSError as error:
            log.warning("job %s: cannot keep the status of attempt %d: %s", ended.key, ended.attempt, explain(error))

    @_as_owner
    def put_away_last_attempt(self, status: Status) -> None:
        """Moves the previous attempt's logs and result into that attempt's own folder. It is safe to repeat.

        Call it only for a job whose present attempt has not begun.
        """
        folder = self._enter(status)
        earlier = folder.attempt(status.attempt - 1).path
        logs = (Path(file) for path in (folder.stdout, folder.stderr) for file in log_rotation.files(str(path)))
        if paths := [path for path in (folder.result, *logs, folder.span, folder.error_span) if os.path.lexists(path)]:
            earlier.mkdir(parents=True, exist_ok=True)
            for path in paths:
                durable.rename(path, earlier / path.name)

    @_as_owner
    def tell(self, status: Status, message: str) -> None:
        """Adds a line to a running job's stderr.log, if that can be done at once."""
        with contextlib.suppress(OSError):
            flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            with open(os.open(self._enter(status).stderr, flags), "wb", buffering=0) as stderr:
                stderr.write(f"spooler: {message}\n".encode())

    @_as_owner
    def discard(self, status: Status) -> None:
        """Moves a job's folder to the trash, and removes its link.

        The link does not fall back on an older job, whose result could be mistaken for this one's.
        """
        if self.is_linked(status):
            os.unlink(self.boxes.link(status.name))
        folder = self.folder(status).path
        if os.path.lexists(folder):
            target = self.boxes.trash / f"{status.id}-{os.urandom(4).hex()}"
            try:
                self.boxes.trash.mkdir(0o700, exist_ok=True)
            except OSError as error:
                if not disk.is_full(error):
                    raise
                target = self.boxes.trash  # there is no room for a trash, so this folder becomes it
            make_writable(folder)
            durable.rename(folder, target)

    @_as_owner
    def is_linked(self, status: Status) -> bool:
        return self._linked_id(status.name) == status.id

    @_as_owner
    def link(self, status: Status) -> None:
        link, target = self.boxes.link(status.name), os.path.basename(self.folder(status).where)
        with contextlib.suppress(FileExistsError):
            os.symlink(target, link)
            return
        if (current := self._linked_id(status.name)) is None:
            log.warning("%s is not one of the spool's links, so it stays; the job is in %s", link, target)
        if current is None or current >= status.id:
            return
        temporary = self.boxes.outbox / ".link.new"
        temporary.unlink(missing_ok=True)
        temporary.symlink_to(target)
        durable.rename(temporary, link)

    @_as_owner
    def unlink(self, name: str) -> None:
        if self._linked_id(name):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.boxes.link(name))

    def _linked_id(self, name: str) -> int | None:
        try:
            return id_in(os.readlink(self.boxes.link(name)))
        except OSError:
            return None


def make_writable(folder: Path | str) -> None:
    """Gives the owner full access to a folder. A copied folder may be read-only, or its job may have made it so."""
    found = os.lstat(folder)
    if stat.S_ISDIR(found.st_mode) and found.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(folder, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)


def _encode(status: Status) -> bytes:
    return f"{status.encode()}\n".encode()
