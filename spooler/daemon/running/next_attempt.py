"""Decides whether a job whose attempt has ended is queued again without anyone asking.

The changes that queue it are applied in one step with the ending, so nobody sees the final state in between.
"""

import contextlib
import time

from spooler.daemon.context import Context
from spooler.daemon.scheduling.pending import MAX_BACKOFF
from spooler.daemon.store.jobs import log_end
from spooler.model.events import Change, Event
from spooler.model.slurm_job import SlurmJob
from spooler.model.states import REQUEUED, RETRIED, ReasonCode, State
from spooler.model.status import Status, timestamp
from spooler.model.units import format_duration

_MOST_LOST = 5
"""How often ``#SBATCH --requeue`` follows a lost attempt with another. The job itself may be what ends the machine."""


def next_attempt(context: Context, running: Status, ended: Status) -> list[Change]:
    """Logs an attempt's end, and returns the changes that queue the next one, if there is to be one.

    In that case it also saves the status of the attempt that has ended.
    """
    if running.task is not None and ended.state is State.COMPLETED:  # a sweep's tasks would flood the log
        return []
    log_end(ended)
    if running.reason_code == ReasonCode.STOPPING or not (change := _queue_again(context, ended)):
        return []
    context.users[ended.user].outbox.keep_status(ended)
    is_sweep_held = ended.task is not None and context.store.sweep_tasks(ended.id).rest.state == State.HELD
    return [change, Change(Event.HOLD)] if is_sweep_held else [change]


def _queue_again(context: Context, ended: Status) -> Change | None:
    if ended.reason_code in (ReasonCode.PREEMPTED, ReasonCode.REQUEUED):
        return Change(Event.REQUEUE)
    how = f"attempt {ended.attempt} {ended.state.predicate} ({ended.reason})"
    if ended.state in REQUEUED and ended.requeues_left:
        return Change(Event.REQUEUE, fields={"requeues_left": ended.requeues_left - 1})
    if ended.state is State.LOST and SlurmJob.of(ended.slurm).requeue and _times_lost(ended) < _MOST_LOST:
        return Change(Event.REQUEUE)
    if ended.state in RETRIED and ended.retries_left:
        pause = _back_off(context, ended)
        fields = {"retries_left": ended.retries_left - 1, "retry_at": timestamp(time.time() + pause)}
        return Change(Event.BACK_OFF, reason=f"{how}; backing off for {format_duration(pause)}", fields=fields)
    return None


def _times_lost(job: Status) -> int:
    return sum(attempt["state"] == State.LOST for attempt in job.earlier_attempts or ())


def _back_off(context: Context, ended: Status) -> float:
    """The pause before a retry, which doubles with each one."""
    failures = 0
    with contextlib.suppress(OSError):  # a failed read only shortens the back-off
        failures = (context.store.ledger.spec(ended.id).options.retries or 0) - ended.retries_left
    return min(context.resources.settings.retry_backoff * 2.0 ** min(failures, 20), MAX_BACKOFF)
