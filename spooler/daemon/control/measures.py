"""Collects what ``spoolctl metrics`` needs besides the machine's load. It holds nothing that names a job."""

import contextlib
import time
from collections import Counter, defaultdict

import psutil

from spooler import __version__
from spooler.daemon.control import health
from spooler.daemon.control.caller_view import CallerView
from spooler.daemon.control.report import ended_totals, usage_row
from spooler.daemon.control.services import Services
from spooler.daemon.store.totals import NOTHING
from spooler.daemon.turns import in_turns
from spooler.host import machine
from spooler.model import api
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, timestamp

_NOT_READY = ReasonCode.DEPENDENCY, ReasonCode.BEGIN, ReasonCode.BACKOFF


async def measures(request: api.Measure, caller: CallerView, daemon: Services) -> api.Measures:
    context, dispatcher = daemon.context, daemon.dispatcher
    totals, uses = await ended_totals(daemon), await _uses(daemon)
    counts, queued = defaultdict[str, Counter[str]](Counter), defaultdict[str, list[Status]](list)
    async for job in in_turns(list(context.store.live.values())):
        if job.task is None:
            for state, count in (job.tasks or {job.state: 1}).items():
                counts[job.user][state] += count
            if (job.tasks.get(State.QUEUED) if job.tasks else job.state is State.QUEUED) and (
                job.reason_code not in _NOT_READY
            ):
                queued[job.user].append(job)
    users = []
    for user in sorted({*totals, *counts}):
        ended, cpus = totals.get(user, NOTHING), [use.cpus for use in uses[user] if use and use.cpus is not None]
        is_known = not uses[user] or any(uses[user])
        users.append(
            api.UserMeasures(
                user=user,
                queued=counts[user][State.QUEUED],
                held=counts[user][State.HELD],
                running=counts[user][State.RUNNING],
                longest_wait=await _longest_wait(queued[user], daemon),
                cpus_used=sum(cpus) if cpus or not uses[user] else None,
                mem_used=sum(use.mem for use in uses[user] if use) if is_known else None,
                waits=ended.waits,
                wait=ended.wait / 1000,
                ended=usage_row((user, None), 0, 0, ended, running=0),
            )
        )
    free_disk = None
    with contextlib.suppress(OSError):
        free_disk = machine.free_disk(context.kind.output_folder(context.layout))
    process = psutil.Process()
    return api.Measures(
        users=users,
        version=__version__,
        started=process.create_time(),
        mem=process.memory_info().rss,
        cpu_seconds=time.process_time(),
        is_paused=dispatcher.pause is not None,
        problems=len(health.findings(daemon).problems),
        free_disk=free_disk,
    )


async def _uses(daemon: Services) -> defaultdict[str, list[api.JobUse | None]]:
    """For each user, what each of their attempts on this machine uses now, where that is known."""
    attempts, found = daemon.dispatcher.attempts, defaultdict[str, list[api.JobUse | None]](list)
    uses = {use.job: use for use in await daemon.live_use.of_all()} if attempts else {}
    for key, attempt in attempts.items():
        if attempt.is_measured_here:
            found[attempt.status.user].append(uses.get(str(key)))
    return found


async def _longest_wait(queued: list[Status], daemon: Services) -> float:
    """For how long the first of these jobs has been ready to start. No job is ready before it is submitted."""
    now, history = time.time(), daemon.context.store.ledger.usage
    first = until = round(now * 1000)
    stamp = timestamp(now)
    async for job in in_turns(sorted(queued, key=lambda job: job.id)):
        if str(job.submitted) >= timestamp(first / 1000):
            break
        first = min(first, history.ready_at(job, stamp) or first)
    return (until - first) / 1000
