"""Collects a job's attempts, and what users have done to it, from the daemon and from the job's folder."""

import contextlib
import os
from typing import NamedTuple

from spooler.client import offline
from spooler.client.connection import send
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.events import ACCEPTS
from spooler.model.history import HistoryEntry
from spooler.model.layout import JobFolder
from spooler.model.status import Status


class JobHistory(NamedTuple):
    """What ``spoolctl status JOB`` shows of a job's past."""

    attempts: list[HistoryEntry]
    """The attempts in order, including a running one. A sweep has none, since its attempts belong to its tasks."""
    actions: list[HistoryEntry]
    """The events that someone asked for after the submit: holds, releases, updates, kills and retries."""


def history_of(client: SpoolClient, job: Status) -> JobHistory | None:
    """Returns the job's history, or None if there is none that the caller may see.

    A drop has none yet, and that of another user's job is shown only to an admin.
    """
    if not job.id:
        return None
    entries = None
    with contextlib.suppress(SpoolError):  # the daemon is down, or older than this client, or the job is not ours
        entries = send(client.layout, api.History(job=str(job.key))).entries
    if entries is None and client.is_anothers(job):
        return None
    attempts = {entry.attempt: entry for entry in entries or () if entry.is_attempt and entry.attempt < job.attempt}
    for number in () if job.tasks else _kept_attempts(client.folder(job), job.attempt) - attempts.keys():
        # The history has no attempt from before a rebuild or before 0.2.0, but the folder keeps each one's status.
        if (kept := offline.read_status(client.folder(job).attempt(number).path, job.id)) and kept.started:
            attempts[number] = HistoryEntry.of_attempt(kept)
    if job.started and not job.tasks:
        attempts[job.attempt] = HistoryEntry.of_attempt(job)
    actions = [entry for entry in entries or () if entry.by and entry.event not in ACCEPTS]
    return JobHistory([attempts[number] for number in sorted(attempts)], actions)


def _kept_attempts(folder: JobFolder, before: int) -> set[int]:
    """Returns the numbers of the earlier attempts that have a folder."""
    try:
        names = os.listdir(folder.attempts)
    except OSError:
        return set()
    return {number for name in names if name.isdecimal() and (number := int(name)) < before}
