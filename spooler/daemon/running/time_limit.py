"""Changes the time limit of a running attempt.

The new limit goes into the attempt's record first, and into its status afterwards. The launcher, the kill timer and any
later daemon all go by the record.
"""

import contextlib
import time
from typing import Any

from spooler.daemon.running.attempt import Attempt
from spooler.daemon.store.jobs import JobStore
from spooler.executor.protocol import TimeLimit
from spooler.executor.system import procfs
from spooler.host.machine import boot_id
from spooler.model.events import Change, Event
from spooler.model.status import timestamp
from spooler.model.update import describe

_ORDER_TAKES = 0.1
"""Closer to the limit than this, the launcher might act on the old one before it has read the new."""


def why_fixed(attempt: Attempt) -> str | None:
    """Why a new limit would not take effect, in words that follow the job's name."""
    record = attempt.record.read()
    if attempt.why_limit_is_fixed:
        return attempt.why_limit_is_fixed
    if attempt.is_ending or record.stop or record.ending or record.boot != boot_id():
        return "is already ending"
    if record.signalled and record.signalled.began_stop:
        return "is being stopped by its signal option"
    if record.sent and time.monotonic() > attempt.deadline(record).term_at - _ORDER_TAKES:
        return "has already reached its time limit"
    if record.launcher and not record.follows_limit and procfs.is_alive(record.launcher):
        return "was started by Spooler 0.1.0, so it keeps the time limit that it started with"
    if not attempt.record.has_room_for_a_limit():
        return "has had its time limit changed as often as one attempt can"
    return None


def set_limit(store: JobStore, attempt: Attempt, seconds: float | None) -> None:
    """Gives the attempt a new limit, or none. It raises OSError if that cannot be written."""
    try:
        attempt.record.append_or_undo(time_limit=TimeLimit(seconds or 0, time.monotonic()))
    except OSError:
        commit_missed_limit(store, attempt)  # a broken disk may have kept the line, which the daemon then goes by
        raise
    finally:
        attempt.follow_record()


def commit_missed_limit(store: JobStore, attempt: Attempt) -> None:
    """Gives the status a limit that only the record has, as when the last daemon died between the two."""
    job = attempt.status
    with contextlib.suppress(OSError):  # the attempt reads the record again, and reports the fault
        if (limit := attempt.record.read().time_limit) and (limit.seconds or None) != job.booking.time:
            fields: dict[str, Any] = {
                "request": job.request._replace(time=limit.seconds or None),
                "updated": {**(job.updated or {}), "time": timestamp()},
            }
            store.apply(job.key, Change(Event.UPDATE, reason=describe(job, job._replace(**fields), ()), fields=fields))
            attempt.follow_status()
