"""Infers the status of one job or task from its record and its folder, for a rebuild. It does no I/O.

A status.json may lag, so any sign of an attempt outweighs it. Nothing that may have begun is left queued.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from spooler.daemon.recovery.folder import FolderEvidence
from spooler.daemon.running.leases import as_completed
from spooler.daemon.store.attempt_record import Granted
from spooler.model.errors import Refused
from spooler.model.events import IN_LINE, ON_HOLD, restored
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, timestamp

_ON_ITS_WAY = (State.QUEUED, State.RUNNING)


class RecordEvidence(NamedTuple):
    """What an attempt's record says."""

    attempt: int
    granted: Granted | None
    has_begun: bool
    """True if the attempt has begun, may have begun, or has been ordered to stop."""
    is_over: bool
    """True if none of its processes is left. The record may still lack its ending, as one from a backup does."""
    completed: Mapping[int, Mapping[str, Any]]
    """The tasks that its lease has completed before this one, each with its times and usage."""


class AdmissionResult(NamedTuple):
    """The result of admitting a job again. It applies only to the part of the job that is still to run."""

    refusal: Refused | None = None
    doubt: str | None = None
    """Why the job must be held until its owner says whether it is to run."""


def infer_status(
    fresh: Status, evidence: FolderEvidence, record: RecordEvidence | None, admission: AdmissionResult
) -> Status:
    """Returns the status that a job gets in the new ledger. ``fresh`` is the job as admission would queue it now."""
    saved = evidence.saved
    status = _with_saved(fresh, saved) if saved else fresh
    if record and _is_open(record, evidence):
        return _running(status, record)
    if not saved:
        return _lost(status, max(1, evidence.begun), "its status.json was missing or damaged")
    done = saved.attempt - (not saved.started or saved.state in (State.QUEUED, State.HELD))
    if saved.state is State.RUNNING or evidence.begun > done or (evidence.has_output and done < saved.attempt):
        return _lost(status, max(saved.attempt, evidence.begun), "nothing tells how its last attempt ended")
    if saved.state.is_final:
        return status
    if refusal := admission.refusal:
        return restored(status, State.REJECTED if status.task is None else State.CANCELLED, refusal.code, str(refusal))
    if admission.doubt:
        return restored(status, State.HELD, ReasonCode.REBUILT, admission.doubt)
    if saved.state is State.HELD:
        return restored(status, State.HELD, ReasonCode.HELD, ON_HOLD)
    if saved.reason_code == ReasonCode.BACKOFF and saved.retry_at:
        return restored(status, State.QUEUED, ReasonCode.BACKOFF, saved.reason, retry_at=saved.retry_at)
    return restored(status, State.QUEUED, ReasonCode.QUEUE, IN_LINE)


def with_step(evidence: FolderEvidence, fresh: Status, record: RecordEvidence) -> FolderEvidence:
    """The evidence for a task that this record's lease has completed, whose status.json may not say so yet."""
    saved = evidence.saved
    if evidence.begun > 1 or (saved and (saved.attempt > 1 or saved.state.is_final)) or not record.granted:
        return evidence
    running = restored(record.granted.put_into(fresh), State.RUNNING, ReasonCode.RUNNING, "running")
    fields = {"allocation": record.granted.allocation, **record.completed[fresh.key.task]}
    return evidence._replace(saved=as_completed(running)._replace(**fields))


def _is_open(record: RecordEvidence, evidence: FolderEvidence) -> bool:
    """Whether the record's attempt is to be adopted. It is not if it was concluded, or its start never committed."""
    if not (saved := evidence.saved) or saved.attempt < record.attempt or (record.has_begun and not record.is_over):
        return True
    if saved.attempt > record.attempt:
        return False
    return not (saved.state.is_final and saved.started) if record.has_begun else saved.state in _ON_ITS_WAY


def _with_saved(fresh: Status, saved: Status) -> Status:
    """Takes from status.json only what cannot get a job more of the machine, since its owner can write that file."""
    taken = "exit_code", "signal", "attempt", "started", "ended", "allocation", "usage", "notes", "locked_by"
    fields = {name: getattr(saved, name) for name in taken}
    fields["updated"] = saved.updated
    fields["earlier_attempts"] = saved.earlier_attempts
    fields["retries_left"] = min(saved.retries_left, fresh.retries_left)
    fields["requeues_left"] = fresh.requeues_left and min(saved.requeues_left or 0, fresh.requeues_left)
    if saved.started and saved.cwd:  # its job.toml may have changed since
        fields["cwd"] = saved.cwd
    return restored(fresh, saved.state, saved.reason_code, saved.reason, **fields)


def _running(status: Status, record: RecordEvidence) -> Status:
    is_stopping = status.reason_code == ReasonCode.STOPPING and status.attempt == record.attempt
    code = ReasonCode.STOPPING if is_stopping else ReasonCode.RUNNING
    unrecorded = max(0, record.attempt - status.attempt)
    running = restored(
        status,
        State.RUNNING,
        code,
        code.value,
        started=status.started or timestamp(),
        attempt=record.attempt,
        retries_left=max(0, status.retries_left - unrecorded),
        requeues_left=status.requeues_left and max(0, status.requeues_left - unrecorded),
    )
    # A record with no first line was emptied by a power cut, so its attempt is over.
    return record.granted.put_into(running) if record.granted else running


def _lost(status: Status, attempt: int, why: str) -> Status:
    """Returns the job as ``lost``. It counts as started, so that a retry moves its files to the attempt's folder."""
    reason, started = f"the ledger was rebuilt, and {why}", status.started or timestamp()
    return restored(status, State.LOST, ReasonCode.REBUILT, reason, started=started, attempt=attempt)
