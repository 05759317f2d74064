"""What a rebuild makes of one job or task, from its record and its folder. No I/O.

A status.json may lag, so a trace of an attempt outweighs it. Nothing is left queued that may have begun.
"""

from typing import NamedTuple

from spooler.daemon.recovery.folder import Remains
from spooler.daemon.running.outcome import STOPPING
from spooler.daemon.store.attempt_record import Booked
from spooler.model.errors import Refused
from spooler.model.states import State
from spooler.model.status import IN_LINE, ON_HOLD, Allocation, Status, Usage, timestamp

REBUILT = "rebuilt"
"""The reason code of what a rebuild could not tell."""

_ON_ITS_WAY = (State.QUEUED, State.RUNNING)


class Trace(NamedTuple):
    """What an attempt's record says."""

    attempt: int
    booked: Booked | None
    has_begun: bool
    """Or may have, or has been told not to."""
    is_over: bool
    """Nothing of it is left. The record may lack its ending all the same, as one from a backup does."""


class Ruling(NamedTuple):
    """Of admission, on whatever of a job is still to run."""

    refusal: Refused | None = None
    doubt: str | None = None
    """Why its owner must say whether it is to run."""


def fate_of(fresh: Status, remains: Remains, trace: Trace | None, ruling: Ruling) -> Status:
    """``fresh`` is the job as admission would queue it now."""
    claim = remains.claim
    status = _with_history(fresh, claim) if claim else fresh
    if trace and _is_open(trace, remains):
        return _running(status, trace)
    if not claim:
        return _lost(status, max(1, remains.begun), "its status.json was missing or damaged")
    done = claim.attempt - (not claim.started or claim.state in (State.QUEUED, State.HELD))
    if claim.state is State.RUNNING or remains.begun > done or (remains.has_output and done < claim.attempt):
        return _lost(status, max(claim.attempt, remains.begun), "nothing tells how its last attempt ended")
    if claim.state.is_final:
        return status
    waiting = _anew(status, started=None)
    if refusal := ruling.refusal:
        state = State.REJECTED if status.task is None else State.CANCELLED
        return waiting._replace(state=state, reason_code=refusal.code, reason=str(refusal), ended=timestamp())
    if claim.state is State.HELD or ruling.doubt:
        code, reason = (REBUILT, ruling.doubt) if ruling.doubt else ("held", ON_HOLD)
        return waiting._replace(state=State.HELD, reason_code=code, reason=reason)
    if claim.reason_code == "backoff" and claim.retry_at:
        return waiting._replace(retry_at=claim.retry_at)
    return waiting._replace(reason_code="queue", reason=IN_LINE)


def _is_open(trace: Trace, remains: Remains) -> bool:
    """False for the record of an attempt that was concluded, and for that of a start which was never committed."""
    if not (claim := remains.claim) or claim.attempt < trace.attempt or (trace.has_begun and not trace.is_over):
        return True
    if claim.attempt > trace.attempt:
        return False
    return not (claim.state.is_final and claim.started) if trace.has_begun else claim.state in _ON_ITS_WAY


def _with_history(fresh: Status, claim: Status) -> Status:
    """Nothing that is taken from the claim can get a job more of the machine."""
    return fresh._replace(
        state=claim.state,
        reason=claim.reason,
        reason_code=claim.reason_code,
        exit_code=claim.exit_code,
        signal=claim.signal,
        attempt=claim.attempt,
        started=claim.started,
        ended=claim.ended,
        allocation=claim.allocation,
        usage=claim.usage,
        notes=claim.notes,
        retries_left=min(claim.retries_left, fresh.retries_left),
    )


def _anew(status: Status, started: str | None) -> Status:
    return status._replace(
        exit_code=None, signal=None, started=started, ended=None, allocation=Allocation(), usage=Usage()
    )


def _running(status: Status, trace: Trace) -> Status:
    is_stopping = status.reason_code == STOPPING and status.attempt == trace.attempt
    running = _anew(status, started=status.started or timestamp())._replace(
        state=State.RUNNING,
        reason_code=STOPPING if is_stopping else "running",
        reason="stopping" if is_stopping else "running",
        attempt=trace.attempt,
        retries_left=max(0, status.retries_left - max(0, trace.attempt - status.attempt)),
    )
    if not (booked := trace.booked):  # a power cut has emptied the record, and so the attempt is over
        return running
    return running._replace(
        started=booked.started,
        request=booked.request,
        allocation=booked.allocation,
        grace=booked.grace,
        dask=(status.dask or "-") if booked.is_relayed else None,
    )


def _lost(status: Status, attempt: int, why: str) -> Status:
    """It counts as started, so that a retry puts its files away."""
    now = timestamp()
    return _anew(status, started=status.started or now)._replace(
        state=State.LOST, reason_code=REBUILT, reason=f"the ledger was rebuilt, and {why}", attempt=attempt, ended=now
    )
