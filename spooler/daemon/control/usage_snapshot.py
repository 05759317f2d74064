"""The usage history as it was at one moment, with the attempts that were running then."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from spooler.daemon.control.services import Services
from spooler.daemon.store.attempt_rows import AttemptRow
from spooler.daemon.store.usage_history import Batch, UsageHistory
from spooler.daemon.turns import in_turns
from spooler.model.states import State
from spooler.model.status import Usage, timestamp


class UsageSnapshot(NamedTuple):
    """Every attempt that reaches into a period is in exactly one of ``filed``, ``unfiled`` and ``unrecorded``."""

    history: UsageHistory
    since: int
    until: int
    """The period's end, or the millisecond after the snapshot if that is earlier."""
    latest_filed: int
    """The last end of a filed attempt, or 0 if that is before the period."""
    filed: list[Batch]
    unfiled: list[Batch]
    unrecorded: list[AttemptRow]
    """The attempts that run, as if they ended now, and those whose ending is not committed yet."""


@contextlib.asynccontextmanager
async def usage_snapshot(
    daemon: Services, since: int, until: int, with_cpu_time: bool = False
) -> AsyncIterator[UsageSnapshot]:
    """``with_cpu_time`` has that of the running attempts measured, which may take a quarter of a second."""
    store, attempts = daemon.context.store, daemon.dispatcher.attempts
    history = store.ledger.usage
    cpu_seconds = await daemon.live_use.cpu_seconds() if attempts and with_cpu_time else {}
    async with history.reading() as (last_filed, last):
        now = time.time()
        jobs = [job for run in store.unrecorded_attempts for job in run]
        for attempt in attempts.values():
            if (job := store.live.get(attempt.key)) and job.state is State.RUNNING and job.started:
                usage = attempt.gpu_use.added_to(Usage(cpu_seconds.get(attempt)))
                jobs.append(job._replace(ended=timestamp(now), usage=usage))
        until = max(since, min(until, int(now * 1000) + 1))
        rows = [history.row_of(job) async for job in in_turns(jobs)]
        filed = await history.filed_batches(since)
        yield UsageSnapshot(
            history,
            since,
            until,
            latest_filed=max((batch.latest for batch in filed), default=0),
            filed=[batch for batch in filed if batch.earliest < until],
            unfiled=await history.unfiled_batches(last_filed, last),
            unrecorded=[row for row in rows if row.started < until and row.ended >= since],
        )
