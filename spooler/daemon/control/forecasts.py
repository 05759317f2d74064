"""Answers a request for forecasts from the daemon's present state. The work is done in turns, and is cut short."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice

from spooler.daemon.control.services import Services
from spooler.daemon.scheduling.forecast import MOST_PASSES, Forecasting, Later
from spooler.daemon.scheduling.pending import PendingJobs
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.turns import in_turns
from spooler.model import api
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, seconds_of, timestamp
from spooler.model.target import Key, parse_target

_PATIENCE = 0.4
"""For how many seconds the scheduler is run forward. A job that it has not reached by then gets no forecast."""
_MOST_AWAITED = 500
_NO_FORECAST = {
    ReasonCode.ACCOUNT: "it waits for an admin",
    ReasonCode.TOO_LARGE: "it does not fit the spool",
    ReasonCode.PATH: "it waits for a path to answer",
}
_NO_KNOWN_END = "nothing to go on; what it waits for has no time limit, and nothing like that has ended yet"


async def forecasts(daemon: Services, named: Sequence[str]) -> list[api.JobForecast]:
    """The forecast of each of these that is queued or running. Anyone may have it, since it tells only times."""
    dispatcher, store = daemon.dispatcher, daemon.context.store
    found = [store.get(key) async for job in in_turns(named) if isinstance(key := parse_target(job), Key)]
    jobs = [dispatcher.pending.explained(job) for job in found if job and job.state in (State.QUEUED, State.RUNNING)]
    situation, blocker = dispatcher.situation(), dispatcher.blocker()
    offset, ends = time.time() - situation.now, situation.now + _PATIENCE
    hopeful = [job for job in jobs if job.state is State.RUNNING or not (blocker or job.reason_code in _NO_FORECAST)]
    awaited = _with_awaited(store, hopeful)
    forecasting = Forecasting(
        hopeful,
        situation,
        () if blocker else dispatcher.pending.copy_of_lanes(),
        dispatcher.predictor.predict,
        [] if blocker else list(_later(store, dispatcher.pending, awaited, offset)),
        [job for job in awaited if job.tasks],
    )
    async for _ in in_turns(forecasting.steps()):
        if time.monotonic() > ends:
            break

    def why_none(job: Status) -> str:
        if job.state is State.RUNNING:
            is_known = dispatcher.predictor.predict(job)
            return "its last task is too far ahead" if is_known else "nothing like it has ended yet"
        if blocker:
            return "no job starts at present"
        far = _NO_KNOWN_END if forecasting.has_run_out else "too many jobs are ahead of it"
        return _NO_FORECAST.get(ReasonCode.parse(job.reason_code, ReasonCode.QUEUE), far)

    def answer(job: Status) -> api.JobForecast:
        start, earliest, latest, end = (None if at is None else timestamp(at + offset) for at in forecasting.of(job))
        why = None if start or end else why_none(job)
        return api.JobForecast(job=str(job.key), start=start, earliest=earliest, latest=latest, end=end, why_none=why)

    return [answer(job) async for job in in_turns(jobs)]


def _with_awaited(store: JobStore, jobs: Sequence[Status]) -> list[Status]:
    """These jobs, or for an untouched task its sweep, and the live jobs that they come after, however indirectly."""
    found: dict[Key, Status] = {}
    keys = [job.key if job.key in store.live else Key(job.id) for job in jobs[:_MOST_AWAITED]]
    while keys and len(found) < _MOST_AWAITED:
        if (key := keys.pop()) not in found and (job := store.live.get(key)):
            found[key] = job
            keys += job.dependencies
    return list(found.values())


def _later(store: JobStore, pending: PendingJobs, jobs: Sequence[Status], offset: float) -> Iterator[Later]:
    """Those of the jobs that wait outside the lanes for a time, or for other jobs."""
    room = MOST_PASSES
    for job in jobs:
        if job.state is State.QUEUED and not pending.has(job.key):
            parts = list(islice(store.sweep_tasks(job.id).in_line(job), room + 1)) if job.tasks else [job]
            room = max(0, room - len(parts))
            at = max(seconds_of(stamp) if stamp else 0 for stamp in (job.begin, job.retry_at))
            after = (key for key in job.dependencies if (other := store.get(key)) and not other.state.is_final)
            yield Later(parts, at - offset, frozenset(after))
