"""What a rebuild makes of one job or task, from its record and its folder. No I/O.

A status.json may lag, so a trace of an attempt outweighs it. Nothing is left queued that may have begun.
"""

from typing import NamedTuple

from spooler.daemon.recovery.folder import FolderEvidence
from spooler.daemon.running.outcome import STOPPING
from spooler.daemon.store.attempt_record import Granted
from spooler.model.errors import Refused
from spooler.model.states import State
from spooler.model.status import IN_LINE, ON_HOLD, Allocation, Status, Usage, timestamp

REBUILT = "rebuilt"
"""The reason code of what a rebuild could not tell."""

_ON_ITS_WAY = (State.QUEUED, State.RUNNING)


class RecordEvidence(NamedTuple):
    """What an attempt's record says."""

    attempt: int
    granted: Granted | None
    has_begun: bool
    """Or may have, or has been told not to."""
    is_over: bool
    """Nothing of it is left. The record may lack its ending all the same, as one from a backup does."""


class AdmissionResult(NamedTuple):
    """Of admission, on whatever of a job is still to run."""

    refusal: Refused | None = None
    doubt: str | None = None
    """Why its owner must say whether it is to run."""


def infer_status(
    fresh: Status, evidence: FolderEvidence, record: RecordEvidence | None, admission: AdmissionResult
) -> Status:
    """``fresh`` is the job as admission would queue it now."""
    saved = evidence.saved
    status = _with_history(fresh, saved) if saved else fresh
    if record and _is_open(record, evidence):
        return _running(status, record)
    if not saved:
        return _lost(status, max(1, evidence.begun), "its status.json was missing or damaged")
    done = saved.attempt - (not saved.started or saved.state in (State.QUEUED, State.HELD))
    if saved.state is State.RUNNING or evidence.begun > done or (evidence.has_output and done < saved.attempt):
        return _lost(status, max(saved.attempt, evidence.begun), "nothing tells how its last attempt ended")
    if saved.state.is_final:
        return status
    waiting = _anew(status, started=None)
    if refusal := admission.refusal:
        state = State.REJECTED if status.task is None else State.CANCELLED
        return waiting._replace(state=state, reason_code=refusal.code, reason=str(refusal), ended=timestamp())
    if saved.state is State.HELD or admission.doubt:
        code, reason = (REBUILT, admission.doubt) if admission.doubt else ("held", ON_HOLD)
        return waiting._replace(state=State.HELD, reason_code=code, reason=reason)
    if saved.reason_code == "backoff" and saved.retry_at:
        return waiting._replace(retry_at=saved.retry_at)
    return waiting._replace(reason_code="queue", reason=IN_LINE)


def _is_open(record: RecordEvidence, evidence: FolderEvidence) -> bool:
    """False for the record of an attempt that was concluded, and for that of a start which was never committed."""
    if not (saved := evidence.saved) or saved.attempt < record.attempt or (record.has_begun and not record.is_over):
        return True
    if saved.attempt > record.attempt:
        return False
    return not (saved.state.is_final and saved.started) if record.has_begun else saved.state in _ON_ITS_WAY


def _with_history(fresh: Status, saved: Status) -> Status:
    """Nothing that is taken from the claim can get a job more of the machine."""
    return fresh._replace(
        state=saved.state,
        reason=saved.reason,
        reason_code=saved.reason_code,
        exit_code=saved.exit_code,
        signal=saved.signal,
        attempt=saved.attempt,
        started=saved.started,
        ended=saved.ended,
        allocation=saved.allocation,
        usage=saved.usage,
        notes=saved.notes,
        retries_left=min(saved.retries_left, fresh.retries_left),
    )


def _anew(status: Status, started: str | None) -> Status:
    return status._replace(
        exit_code=None, signal=None, started=started, ended=None, allocation=Allocation(), usage=Usage()
    )


def _running(status: Status, record: RecordEvidence) -> Status:
    is_stopping = status.reason_code == STOPPING and status.attempt == record.attempt
    running = _anew(status, started=status.started or timestamp())._replace(
        state=State.RUNNING,
        reason_code=STOPPING if is_stopping else "running",
        reason="stopping" if is_stopping else "running",
        attempt=record.attempt,
        retries_left=max(0, status.retries_left - max(0, record.attempt - status.attempt)),
    )
    if not (granted := record.granted):  # a power cut has emptied the record, and so the attempt is over
        return running
    return running._replace(
        started=granted.started,
        request=granted.request,
        allocation=granted.allocation,
        grace=granted.grace,
        dask=(status.dask or "-") if granted.is_relayed else None,
    )


def _lost(status: Status, attempt: int, why: str) -> Status:
    """It counts as started, so that a retry puts its files away."""
    now = timestamp()
    return _anew(status, started=status.started or now)._replace(
        state=State.LOST, reason_code=REBUILT, reason=f"the ledger was rebuilt, and {why}", attempt=attempt, ended=now
    )
