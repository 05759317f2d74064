"""Reads the attempts that a rebuilt job's status tells of, for the usage history."""

import contextlib
from typing import Any

from spooler.model.events import restored
from spooler.model.states import State
from spooler.model.status import Status, Usage, seconds_of


def ended_attempts(job: Status) -> list[Status]:
    """A status for each ended attempt that a rebuilt job tells of. The earlier ones get the request that it has now."""
    if job.tasks:
        return []
    found: list[Status] = []
    for fields in job.earlier_attempts or ():
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):  # its owner may have edited it
            found.append(_earlier(job, fields))
    found += [job] if job.started and job.state.is_final else []
    before: list[dict[str, object]] = [{"ended": each.ended} for each in found]
    return [each._replace(earlier_attempts=before[:place][-1:]) for place, each in enumerate(found)]


def _earlier(job: Status, fields: dict[str, Any]) -> Status:
    started, ended, usage = fields["started"], fields["ended"], fields["usage"]
    state, number = State(fields["state"]), int(fields["attempt"])
    if not (seconds_of(started) <= seconds_of(ended) and state.is_final and 0 < number < job.attempt):
        raise ValueError
    cpu_seconds, busy = (None if usage.get(key) is None else float(usage[key]) for key in ("cpu_seconds", "gpu_busy"))
    known = {"attempt": number, "started": started, "ended": ended, "allocation": job.allocation}
    return restored(job, state, str(fields["reason_code"]), "", **known, usage=Usage(cpu_seconds, gpu_busy=busy))
