"""The handler of each request in ``model/api.py``, and the table that says who may call it.

Handlers run with the daemon's rights. A request's types have been checked, but its values are whatever a user sent.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from spooler.daemon.control import health, load, retention
from spooler.daemon.control.actions import Actions
from spooler.daemon.control.caller_view import PAGE, CallerView
from spooler.daemon.control.clean import has_ended_before
from spooler.daemon.control.dry_run import dry_run
from spooler.daemon.control.forecasts import forecasts, plan
from spooler.daemon.control.measures import measures
from spooler.daemon.control.pieces import read_piece
from spooler.daemon.control.report import report
from spooler.daemon.control.requeue import requeue
from spooler.daemon.control.retry import Retry
from spooler.daemon.control.services import Services
from spooler.daemon.control.timeline import timeline
from spooler.daemon.control.update import Updater
from spooler.daemon.control.use_advice import advice_for
from spooler.daemon.scheduling.maintenance import Maintenance
from spooler.daemon.turns import in_turns
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.messages import Message, SocketRequest
from spooler.model.moment import format_moment, seconds_at
from spooler.model.options import parse_options
from spooler.model.status import Status
from spooler.model.target import Key
from spooler.model.units import parse_count, parse_duration
from spooler.model.update import parse_update

log = logging.getLogger(__name__)

_TASKS_AT_ONCE = 1000
_count = partial(parse_count, most=2**62)


async def _ping(request: api.Ping, caller: CallerView, daemon: Services) -> api.Pid:
    return api.Pid(pid=os.getpid())


async def _enrol(request: api.Enrol, caller: CallerView, daemon: Services) -> api.Enrolled:
    if caller.user.barred:
        raise SpoolError(caller.user.barred)
    return api.Enrolled(user=caller.user.account.name)


async def _stop(request: api.Stop, caller: CallerView, daemon: Services) -> api.Done:
    log.info("%s asks to stop", caller.name)
    daemon.stop()
    return api.Done()


async def _pause(request: api.Pause, caller: CallerView, daemon: Services) -> api.Done:
    log.info("%s asks to pause", caller.name)
    await _set_pause(daemon, request.reason[:1000])
    return api.Done()


async def _pause_at(request: api.PauseAt, caller: CallerView, daemon: Services) -> api.WindowSet:
    dispatcher, start = daemon.dispatcher, seconds_at(request.start, time.time())
    end = None if request.seconds is None else start + parse_duration(request.seconds)
    maintenance, replaced = Maintenance(start, end, request.reason[:1000]), dispatcher.maintenance
    if end is not None and maintenance.is_over:
        raise SpoolError(f"that window is already over: it ended at {format_moment(end)}")
    dispatcher.set_maintenance(maintenance)
    log.info("%s sets %s", caller.name, maintenance)
    begins = maintenance.window(time.monotonic()).start
    return api.WindowSet(
        window=maintenance.notice,
        replaced=replaced and str(replaced),
        is_paused=dispatcher.pause is not None,
        jobs=[attempt.status for attempt in dispatcher.attempts.values() if attempt.running.ends_by > begins],
    )


async def _resume(request: api.Resume, caller: CallerView, daemon: Services) -> api.Resumed:
    log.info("%s asks to resume", caller.name)
    if maintenance := daemon.dispatcher.maintenance:
        daemon.dispatcher.set_maintenance(None)
    await _set_pause(daemon, None)
    return api.Resumed(window=maintenance and str(maintenance))


async def _set_pause(daemon: Services, reason: str | None) -> None:
    daemon.dispatcher.set_pause(reason)
    await asyncio.shield(daemon.tasks.create_task(daemon.card_poller.check()))


async def _pause_card(request: api.PauseCard, caller: CallerView, daemon: Services) -> api.Jobs:
    indices = [card.index for card in daemon.context.resources.capacity().cards]
    if request.index not in indices:
        raise SpoolError(f"there is no GPU {request.index}; the spool has {', '.join(map(str, indices)) or 'none'}")
    daemon.dispatcher.set_card_pause(request.index, request.reason[:1000])
    log.info("%s paused GPU %d: %s", caller.name, request.index, request.reason[:1000] or "no reason given")
    running = (attempt.status for attempt in daemon.dispatcher.attempts.values())
    return api.Jobs(jobs=[job for job in running if request.index in job.allocation.gpus])


async def _resume_card(request: api.ResumeCard, caller: CallerView, daemon: Services) -> api.Done:
    if request.index not in daemon.context.resources.paused_cards:
        raise SpoolError(f"GPU {request.index} is not paused")
    daemon.dispatcher.set_card_pause(request.index, None)
    log.info("%s resumed GPU %d", caller.name, request.index)
    return api.Done()


async def _reload(request: api.Reload, caller: CallerView, daemon: Services) -> api.Lines:
    log.info("%s asks to reload", caller.name)
    if faults := await daemon.reload():
        raise SpoolError("; ".join(faults))
    return api.Lines(lines=daemon.context.users.warnings)


async def _copy_ledger(request: api.CopyLedger, caller: CallerView, daemon: Services) -> api.LedgerCopy:
    path, last_id = await daemon.context.store.ledger.copy()
    return api.LedgerCopy(name=path.name, last_id=last_id)


async def _notices(request: api.Notices, caller: CallerView, daemon: Services) -> api.Lines:
    await daemon.card_poller.refresh()
    return api.Lines(lines=health.notices(daemon))


async def _doctor(request: api.Doctor, caller: CallerView, daemon: Services) -> api.Findings:
    await daemon.card_poller.refresh()
    return health.findings(daemon)


async def _advise(request: api.Advise, caller: CallerView, daemon: Services) -> api.Advice:
    return await advice_for(caller.find(request.job), daemon)


async def _disk(request: api.Disk, caller: CallerView, daemon: Services) -> api.DiskUse:
    return api.DiskUse(users=await retention.disk_use(daemon.context, daemon.cleaner, caller.may_see))


async def _load(request: api.Load, caller: CallerView, daemon: Services) -> api.MachineLoad:
    await daemon.card_poller.refresh()
    return load.of_machine(daemon.context, daemon.dispatcher, caller.name)


async def _use(request: api.Use, caller: CallerView, daemon: Services) -> api.JobUses:
    return api.JobUses(jobs=await daemon.live_use.of_all())


async def _forecast(request: api.Forecast, caller: CallerView, daemon: Services) -> api.Forecasts:
    return api.Forecasts(forecasts=await forecasts(daemon, request.jobs))


async def _plan(request: api.Plan, caller: CallerView, daemon: Services) -> api.Planned:
    return await plan(daemon)


async def _users(request: api.Users, caller: CallerView, daemon: Services) -> api.UserLoads:
    return api.UserLoads(users=load.of_users(daemon.context, daemon.dispatcher))


async def _list(request: api.List, caller: CallerView, daemon: Services) -> api.Page:
    return await caller.page(request.all, _count(request.after), request.where)


async def _search(request: api.Search, caller: CallerView, daemon: Services) -> api.Page:
    after = None if request.after is None else _count(request.after)
    return await caller.search(request.where, parse_count(request.most, 1, PAGE), request.newest_first, after)


async def _overview(request: api.Overview, caller: CallerView, daemon: Services) -> api.Summary:
    return caller.overview()


async def _find(request: api.Find, caller: CallerView, daemon: Services) -> api.Jobs:
    return api.Jobs(jobs=await (caller.find_known if request.skips_unknown else caller.find_all)(request.jobs))


async def _wait(request: api.Wait, caller: CallerView, daemon: Services) -> api.Jobs:
    return api.Jobs(jobs=[await caller.wait(Key.of(request.id))])


async def _tasks(request: api.Tasks, caller: CallerView, daemon: Services) -> api.Jobs:
    most = parse_count(request.most, most=_TASKS_AT_ONCE)
    return api.Jobs(jobs=caller.tasks(_count(request.id), _count(request.start), most, request.states))


async def _outline(request: api.Outline, caller: CallerView, daemon: Services) -> api.SweepOutline:
    return caller.outline(_count(request.id), _count(request.start), request.states)


async def _history(request: api.History, caller: CallerView, daemon: Services) -> api.Events:
    return api.Events(entries=caller.history(request.job))


async def _read(request: api.Read, caller: CallerView, daemon: Services) -> api.Piece:
    job = caller.find(str(request.id))
    return await read_piece(daemon.context, job, _count(request.attempt), request.file, _count(request.position))


async def _accept(request: api.Accept, caller: CallerView, daemon: Services) -> api.Jobs:
    return api.Jobs(jobs=[await caller.accept(request.ticket)])


async def _kill(request: api.Kill, caller: CallerView, daemon: Services) -> api.Jobs:
    grace = None if request.grace is None else parse_duration(request.grace)
    jobs = await caller.unambiguous(request.jobs, "kill")
    async for drop in in_turns(job for job in jobs if not job.id):
        caller.pickup.withdraw(drop.drop)
    await Actions(caller, daemon).kill((job for job in jobs if job.id), grace)
    await caller.committed()
    return api.Jobs(jobs=jobs)


async def _cancel(request: api.Cancel, caller: CallerView, daemon: Services) -> api.Jobs:
    (job,) = await caller.to_change([request.job])
    if not job.id:
        caller.pickup.withdraw(job.drop)
    elif not job.started or (job.tasks and request.waiting_tasks):
        await Actions(caller, daemon).cancel(job)
    await caller.committed()
    return api.Jobs(jobs=[caller.find(request.job)])


async def _hold_or_release(request: api.Hold | api.Release, caller: CallerView, daemon: Services) -> api.Jobs:
    jobs, actions = await caller.to_change(request.jobs), Actions(caller, daemon)
    await (actions.hold if isinstance(request, api.Hold) else actions.release)(jobs, request.are_selected)
    return api.Jobs(jobs=await caller.committed(job.key for job in jobs))


async def _update(request: api.Update, caller: CallerView, daemon: Services) -> api.Updated:
    updater = Updater(daemon, caller, parse_update(request.options))
    jobs = await caller.unambiguous(request.jobs, "update")
    return await updater.carry_out(jobs, were_named=not request.are_selected)


async def _retry(request: api.Retry, caller: CallerView, daemon: Services) -> api.Retried:
    jobs = await (caller.failures if request.failed else caller.to_change)(request.jobs)
    were_named = bool(request.jobs) and not request.are_selected
    retry = Retry(daemon, parse_options(request.limits), were_named, caller)
    keys, left_out = await retry.carry_out(jobs, only_failed=request.failed)
    return api.Retried(jobs=await caller.committed(keys), left_out=left_out)


async def _requeue(request: api.Requeue, caller: CallerView, daemon: Services) -> api.Jobs:
    await requeue(jobs := await caller.unambiguous(request.jobs, "requeue"), caller, daemon)
    return api.Jobs(jobs=await caller.committed(job.key for job in jobs))


async def _cleanable(request: api.Cleanable, caller: CallerView, daemon: Services) -> api.Candidates:
    where = request.where.but(states=request.states) if request.states else request.where
    latest_end = time.time() - age if (age := parse_duration(request.older_than)) else math.inf

    def matches(job: Status) -> bool:
        return caller.matches(where, job) and has_ended_before(job, latest_end)

    jobs = await (caller.to_change(request.jobs) if request.jobs else caller.finished(matches, where.user))
    return await daemon.cleaner.candidates(jobs, matches, are_named=bool(request.jobs))


async def _clean(request: api.Clean, caller: CallerView, daemon: Services) -> api.Cleaned:
    ends = dict(request.jobs)
    named = await caller.to_change(map(str, ends))
    jobs = [job for job in named if job.task is None and job.ended == ends.get(job.id)]
    return await daemon.cleaner.clean(jobs)


class Access(Enum):
    """Who may make a request. Only the owner of a personal spool, and root, get this far."""

    ANYONE = auto()
    """Every user. Of other users' jobs they see only ``Status.public``."""
    OWNER = auto()
    """The owner of every job that it names, or an admin. ``CallerView.find`` refuses anyone else."""
    ADMIN = auto()


class Handler(NamedTuple):
    """How one kind of request is served."""

    serve: Callable[[Any, CallerView, Services], Awaitable[Message]]
    access: Access
    is_light: bool = False
    """A user's requests are served one at a time, except for light ones, which cost little or mostly wait."""
    action: str = ""
    """For an admin's request, the end of the sentence "only an admin can ..."."""


HANDLERS: dict[type[SocketRequest[Any]], Handler] = {
    api.Ping: Handler(_ping, Access.ANYONE, is_light=True),
    api.Enrol: Handler(_enrol, Access.ANYONE, is_light=True),
    api.Notices: Handler(_notices, Access.ANYONE),
    api.Doctor: Handler(_doctor, Access.ANYONE),
    api.Load: Handler(_load, Access.ANYONE),
    api.Use: Handler(_use, Access.ANYONE, is_light=True),
    api.Forecast: Handler(_forecast, Access.ANYONE),
    api.Plan: Handler(_plan, Access.ANYONE),
    api.Users: Handler(_users, Access.ANYONE),
    api.Disk: Handler(_disk, Access.ANYONE),
    api.Report: Handler(report, Access.ANYONE),
    api.Measure: Handler(measures, Access.ANYONE),
    api.Timeline: Handler(timeline, Access.ANYONE),
    api.List: Handler(_list, Access.ANYONE),
    api.Search: Handler(_search, Access.ANYONE),
    api.Overview: Handler(_overview, Access.ANYONE),
    api.Find: Handler(_find, Access.ANYONE),
    api.Outline: Handler(_outline, Access.ANYONE),
    api.Wait: Handler(_wait, Access.ANYONE, is_light=True),
    api.Accept: Handler(_accept, Access.OWNER, is_light=True),
    api.DryRun: Handler(dry_run, Access.OWNER),
    api.Tasks: Handler(_tasks, Access.OWNER),
    api.History: Handler(_history, Access.OWNER),
    api.Advise: Handler(_advise, Access.OWNER),
    api.Kill: Handler(_kill, Access.OWNER),
    api.Cancel: Handler(_cancel, Access.OWNER),
    api.Hold: Handler(_hold_or_release, Access.OWNER),
    api.Release: Handler(_hold_or_release, Access.OWNER),
    api.Update: Handler(_update, Access.OWNER),
    api.Retry: Handler(_retry, Access.OWNER),
    api.Requeue: Handler(_requeue, Access.OWNER),
    api.Cleanable: Handler(_cleanable, Access.OWNER),
    api.Clean: Handler(_clean, Access.OWNER),
    api.Read: Handler(_read, Access.ADMIN, action="read another user's files"),
    api.Pause: Handler(_pause, Access.ADMIN, action="pause the spool"),
    api.PauseAt: Handler(_pause_at, Access.ADMIN, action="pause the spool"),
    api.Resume: Handler(_resume, Access.ADMIN, action="resume the spool"),
    api.PauseCard: Handler(_pause_card, Access.ADMIN, action="pause a GPU"),
    api.ResumeCard: Handler(_resume_card, Access.ADMIN, action="resume a GPU"),
    api.Reload: Handler(_reload, Access.ADMIN, action="reload the settings"),
    api.CopyLedger: Handler(_copy_ledger, Access.ADMIN, action="back up the spool"),
    api.Stop: Handler(_stop, Access.ADMIN, action="stop the daemon"),
}
_BY_NAME = {kind.ask: kind for kind in HANDLERS}


def is_light(message: Any) -> bool:
    return HANDLERS[_BY_NAME[message["ask"]]].is_light


async def answer(message: Any, uid: int, daemon: Services) -> bytes:
    """Checks a request and its caller's right to make it, serves it, and hides from the reply what they may not see."""
    kind = _BY_NAME[message["ask"]]
    handler = HANDLERS[kind]
    caller = CallerView(await daemon.context.users.caller(uid), daemon, only_own=handler.access is Access.OWNER)
    if handler.access is Access.ADMIN and not caller.is_admin:
        raise SpoolError(f"only an admin can {handler.action}")
    if len(message.get("jobs", ())) > api.MAX_NAMED:
        raise SpoolError(f"one command can name {api.MAX_NAMED} jobs; give the rest to another")
    reply = await handler.serve(kind.from_json(message), caller, daemon)
    return "".join([piece async for piece in in_turns(reply.json_pieces(caller.redact))]).encode() + b"\n"
