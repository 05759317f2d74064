"""Matches the folders in the outboxes to job ids and owners, for a rebuild.

A folder's owner is the user whose outbox it is in. Its id is only what that user has called it, so it must agree with
the list of owners and the records in ``state/``, where those are still there.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from spooler.daemon.context import Context
from spooler.daemon.faults import is_transient
from spooler.daemon.recovery.folder import FolderEvidence, names_in, read_evidence
from spooler.daemon.recovery.job_state import RecordEvidence
from spooler.daemon.running import leases
from spooler.daemon.store.attempt_record import AttemptRecord
from spooler.daemon.store.outbox import Outbox
from spooler.executor.system import cgroup, procfs
from spooler.host.machine import boot_id
from spooler.host.mount_probe import NoAnswer
from spooler.model import durable, following
from spooler.model.errors import explain
from spooler.model.layout import JobFolder, attempt_in, disk_name, id_in
from spooler.model.target import Key

log = logging.getLogger(__name__)

_GAP = 1000  # The largest gap allowed between ids that are beyond the list of owners, as after a restore from a backup.
_HIGHEST_UNLISTED = 10**8
_MOST_LOGGED = 20  # how many of each user's ignored folders are logged


class FoundJob(NamedTuple):
    """A job that the scan found, with what its folder and its records say."""

    id: int
    outbox: Outbox
    name: str
    evidence: FolderEvidence
    records: dict[int, RecordEvidence]
    """The records by task number. That of a job with no tasks is under -1."""


class OutboxScan:
    """Lists every outbox with its owner's rights, and decides which folders are taken as jobs."""

    def __init__(self, context: Context) -> None:
        self.left_alone: Counter[str] = Counter()
        self.unlisted: list[tuple[int, int, str]] = []
        """The lines that must be added to the list of owners."""
        self._context = context
        self._distrusts_names = context.kind.distrusts_folder_names
        self._records = self._read_records()
        self._folders: defaultdict[int, list[tuple[Outbox, str]]] = defaultdict(list)
        for user in context.users:
            with user.account.acting():
                if not os.access(outbox := user.outbox.boxes.outbox, os.R_OK | os.X_OK, effective_ids=True):
                    log.warning("%s cannot be read, so the jobs in it are forgotten", outbox)
                for name in sorted(names_in(outbox)):
                    if job_id := id_in(name):
                        self._folders[job_id].append((user.outbox, name))
        self._owners, listed, self._last_lease = context.store.ledger.owners.look_up({*self._folders, *self._records})
        self._has_list = bool(listed)
        self.last_id = max([listed, *self._records])

    @property
    def is_empty(self) -> bool:
        return not self._folders and not self._records

    def _read_records(self) -> dict[int, dict[int, RecordEvidence]]:
        records: dict[int, dict[int, RecordEvidence]] = {}
        layout = self._context.layout
        for key, attempt in filter(None, map(attempt_in, os.listdir(layout.records))):
            self._end_lease(key, attempt)
        for key, attempt in sorted(filter(None, map(attempt_in, os.listdir(layout.records)))):
            file = AttemptRecord(layout.record(key, attempt), self._context.kind.distrusts_launchers)
            is_held, record = file.is_held(), file.read()
            is_alive = is_held or bool(record.boot == boot_id() and record.cgroup and cgroup.members(record.cgroup))
            has_begun = is_alive or record.boot != boot_id() or any((record.started, record.ending, record.stop))
            first = record.started if record.boot == boot_id() and not record.ending else None
            is_over, granted = not (is_alive or (first and procfs.is_alive(first))), file.granted()
            earlier = (
                record.leased[: record.leased.index(key.task)] if record.leased and key.task in record.leased else ()
            )
            completed = leases.ends_in(earlier, file.steps(), granted.started) if earlier and granted else {}
            found = RecordEvidence(attempt, granted, has_begun, is_over, completed)
            records.setdefault(key.id, {})[key.task] = found
        return records

    def _end_lease(self, key: Key, attempt: int) -> None:
        """Recalls the lease of a record that has one, and leaves that with only the name of the task that it is at."""
        layout = self._context.layout
        file = AttemptRecord(layout.record(key, attempt), self._context.kind.distrusts_launchers)
        if not (leased := file.read().leased) or leased[0] != key.task:
            return
        if os.stat(file.path).st_nlink > 1:  # it has moved already
            file.remove()
        elif steps := file.recall_lease():
            last = layout.record(Key(key.id, leased[min(len(steps), len(leased) - 1)]), attempt)
            if not os.path.exists(last):  # its owner may have added steps after the lease
                file.move_to(last)
                AttemptRecord(layout.record(key, attempt), bool(file.trusted_copy)).remove()

    def entries(self) -> Iterator[FoundJob]:
        """Yields the jobs in order of id. Those whose id several users have come last, with new ids."""
        contested = []
        for job_id in sorted({*self._folders, *self._records}):
            records = self._records.get(job_id, {})
            granted = next((record.granted.user for record in records.values() if record.granted), None)
            entries = self._believed(job_id, granted or self._owner_of(job_id), records)
            if not entries and granted:  # its folder is gone, but it holds what it booked all the same
                entries = [FoundJob(job_id, self._context.users[granted].outbox, "job", FolderEvidence(), records)]
            if entries:
                self.last_id = max(self.last_id, job_id)
            if len(entries) > 1:
                contested += entries
            elif entries:
                yield self._listed(entries[0])
        yield from map(self._listed, filter(None, map(self._renumbered, contested)))

    def _owner_of(self, job_id: int) -> str | None:
        """The user who was given this id according to the list of owners, or None if that is not known.

        A list from a backup ends with ids that have gone to others since. So the last lease counts only if its user
        does have a folder with the id.
        """
        owner = self._owners.get(job_id)
        if job_id in self._last_lease and all(outbox.account.name != owner for outbox, _ in self._folders[job_id]):
            return None
        return owner

    def _believed(self, job_id: int, owner: str | None, records: dict[int, RecordEvidence]) -> list[FoundJob]:
        """Returns the folders with this id that are taken as jobs, at most one for each user."""
        believed: dict[str, FoundJob] = {}
        found = [self._read(job_id, *folder, records) for folder in self._folders.pop(job_id, ())]
        for entry in sorted(map(_with_folders_name, filter(None, found)), key=_doubtfulness):
            user, saved = entry.outbox.account.name, entry.evidence.saved
            may_be_far = not self._has_list or (saved and not self._distrusts_names)
            if saved and (saved.id, disk_name(saved.name), saved.task) != (job_id, entry.name, None):
                self._leave(entry, "its status.json is another job's")
            elif owner and owner != user and self._distrusts_names:
                self._leave(entry, "that id was not given to its owner")
            elif job_id > max(self.last_id + _GAP, _HIGHEST_UNLISTED if may_be_far else 0):
                self._leave(entry, "no job was given that id")
            elif user in believed:
                self._leave(entry, "another folder has that id")
            else:
                believed[user] = entry._replace(name=saved.name) if saved else entry
        return list(believed.values())

    def _read(self, job_id: int, outbox: Outbox, folder: str, records: dict[int, RecordEvidence]) -> FoundJob | None:
        name, path = folder.rpartition("@")[0], outbox.boxes.outbox / folder
        with outbox.account.acting():
            try:
                is_folder = name == disk_name(name) and following.is_dir(path)
            except NoAnswer as error:
                self._leave(FoundJob(job_id, outbox, name, FolderEvidence(), records), explain(error))
                return None
            return FoundJob(job_id, outbox, name, read_evidence(JobFolder(path)), records) if is_folder else None

    def _leave(self, entry: FoundJob, why: str) -> None:
        user = entry.outbox.account.name
        self.left_alone[user] += 1
        if self.left_alone[user] <= _MOST_LOGGED:
            log.warning("%s is left alone, since %s", entry.outbox.boxes.folder(entry.name, entry.id).path, why)

    def _renumbered(self, entry: FoundJob) -> FoundJob | None:
        """Renames a folder to a new id, because several users have a folder with its id.

        Nothing says which of them had the id, so none keeps it, and none loses a job.
        """
        old, new = (entry.outbox.boxes.folder(entry.name, number).path for number in (entry.id, self.last_id + 1))
        try:
            with entry.outbox.account.acting():
                durable.rename(old, new)
                durable.sync(new.parent)
        except OSError as error:
            if is_transient(error):
                raise
            self._leave(entry, "several users have a folder with that id")
            return None
        self.last_id += 1
        log.warning("several users have a folder with the id %d, so %s is now job %d", entry.id, old, self.last_id)
        return entry._replace(id=self.last_id, records={})

    def _listed(self, entry: FoundJob) -> FoundJob:
        if self._owners.get(entry.id) != entry.outbox.account.name:
            self.unlisted.append((entry.id, entry.id, entry.outbox.account.name))
        return entry


def _with_folders_name(entry: FoundJob) -> FoundJob:
    """Takes back a rename that a crash stopped after the job's status.json had the new name, and before its folder."""
    saved = entry.evidence.saved
    if not saved or not saved.renamed_from or disk_name(saved.name) == entry.name:
        return entry
    saved = saved._replace(name=saved.renamed_from, renamed_from=None)
    return entry._replace(evidence=entry.evidence._replace(saved=saved))


def _doubtfulness(entry: FoundJob) -> tuple[bool, bool]:
    """A sort key that puts first the folders whose saved status names their owner.

    People copy each other's folders, and one from another spool may have the id of a job here.
    """
    saved = entry.evidence.saved
    return not saved, not saved or saved.user != entry.outbox.account.name
