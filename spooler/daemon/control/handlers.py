"""Each request that the control socket takes, who may make it, and who carries it out."""

import asyncio
import base64
import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from spooler.daemon import doctor
from spooler.daemon.context import Context
from spooler.daemon.control import actions
from spooler.daemon.control.clean import Cleaner, is_match
from spooler.daemon.control.queries import CallerView
from spooler.daemon.control.retry import Retry
from spooler.daemon.inbox.admission import Admission
from spooler.daemon.inbox.inboxes import Inboxes
from spooler.daemon.resources.gpu_inventory import BUSY_POLL
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.running.limit_poller import LimitPoller
from spooler.daemon.scheduling.scheduler import condition
from spooler.daemon.store.outbox import Outbox
from spooler.executor.system import log_rotation
from spooler.model.errors import SpoolError
from spooler.model.options import parse_options
from spooler.model.status import Status
from spooler.model.target import Key
from spooler.model.units import parse_count, parse_duration

log = logging.getLogger(__name__)

_CARDS_PATIENCE = 2.0
MAX_NAMED = 10_000
_PIECE = 1 << 20
_TASKS_AT_ONCE = 1000

Message = dict[str, Any]


@dataclass(frozen=True)
class Requests:
    context: Context
    admission: Admission
    inboxes: Inboxes
    dispatcher: Dispatcher
    poller: LimitPoller
    tasks: asyncio.TaskGroup
    stop: Callable[[], None]

    async def view_for(self, uid: int) -> CallerView:
        caller = await self.context.users.caller(uid)
        if not caller.user and not self.context.resources.settings.shared:
            raise SpoolError("this spool belongs to another user")
        return CallerView(caller, self.context, self.inboxes, self.dispatcher.pending)

    async def carry_out(self, request: Message, uid: int) -> Message:
        view, ask = await self.view_for(uid), request["ask"]
        if len(request.get("jobs", ())) > MAX_NAMED:
            raise SpoolError(f"one command can name {MAX_NAMED} jobs; give the rest to another")
        if ask in ("stop", "pause", "resume"):
            if not view.is_admin:
                raise SpoolError(f"only an admin can {ask} the spool")
            log.info("uid %d asks to %s", uid, ask)
        for answer in (self._about_spool, self._look, self._change):
            if (found := await answer(request, view)) is not None:
                return found
        raise KeyError(ask)

    async def _about_spool(self, request: Message, view: CallerView) -> Message | None:
        context = self.context
        match request["ask"]:
            case "ping":
                return {"pid": os.getpid()}
            case "enrol":
                if view.user.barred:
                    raise SpoolError(view.user.barred)
                return {"user": view.user.account.name}
            case "stop":
                self.stop()
                return {}
            case "pause" | "resume" as ask:
                self.dispatcher.set_pause(str(request["reason"])[:1000] if ask == "pause" else None)
                await asyncio.shield(self.tasks.create_task(self.poller.check_cards()))
                return {}
            case "notices":
                await self._freshen_cards()
                blocker = self.dispatcher.blocker()
                cards = map(condition, context.resources.capacity().cards)
                lines = (
                    context.store.fault.notice,
                    self.dispatcher.fault.notice,
                    blocker and blocker.reason,
                    *cards,
                )
                return {"lines": list(filter(None, lines))}
            case "doctor":
                await self._freshen_cards()
                rows = doctor.report(context.resources, context.job_cgroups, self.dispatcher.blocker())
                return {"rows": rows + doctor.last_rebuild(context.layout)}
            case "load":
                await self._freshen_cards()
                return self._load()
            case "users":
                return {"users": self._users()}
        return None

    async def _look(self, request: Message, view: CallerView) -> Message | None:
        match request["ask"]:
            case "list":
                jobs, after = view.listing(bool(request["all"]), parse_count(request.get("after", 0), most=2**62))
                return {"jobs": view.shown(jobs), "after": after}
            case "overview":
                jobs, more = view.overview()
                return {"jobs": view.shown(jobs), "more": more}
            case "find":
                return {"jobs": view.shown(map(view.find, request["jobs"]))}
            case "wait":
                return {"jobs": view.shown([await view.wait(Key.of(request["id"]))])}
            case "tasks":
                job_id, start = (parse_count(request[key], most=2**62) for key in ("id", "start"))
                most = parse_count(request["most"], most=_TASKS_AT_ONCE)
                return {"jobs": view.shown(view.tasks(job_id, start, most, list(map(str, request["states"]))))}
            case "read":  # for an admin, who cannot enter another's outbox
                (job,) = view.to_act_on([str(request["id"])])
                if not view.is_admin:
                    raise SpoolError("only an admin reads through the daemon")
                attempt, position = (parse_count(request[key], most=2**62) for key in ("attempt", "position"))
                return await asyncio.to_thread(
                    _read, self.context.users[job.user].outbox, job, attempt, request["file"], position
                )
            case "cleanable":
                matches = partial(is_match, set(request["states"]), parse_duration(request["older_than"]))
                jobs = view.to_act_on(request["jobs"]) if request["jobs"] else await view.finished(matches)
                if tasks := [job for job in jobs if job.task is not None]:
                    raise SpoolError(f"{tasks[0].key} is a task; only its whole sweep can be cleaned")
                if live := [job for job in jobs if not job.state.is_final]:
                    raise SpoolError(f"{live[0].name} is {live[0].state}; only a job that has ended can be cleaned")
                cleaner = Cleaner(self.context)
                jobs, spared = cleaner.choose(filter(matches, jobs))
                return {"jobs": view.shown(jobs), "spared": view.shown(spared), "sizes": await cleaner.sizes(jobs)}
        return None

    async def _change(self, request: Message, view: CallerView) -> Message | None:
        store = self.context.store
        match request["ask"]:
            case "accept":
                return {"jobs": view.shown([await view.accept(request["ticket"])])}
            case "kill":  # answers with the jobs as they were before
                grace = None if request["grace"] is None else parse_duration(request["grace"])
                jobs = view.to_kill(request["jobs"])
                for job in jobs:
                    if job.id:
                        actions.kill(store, self.dispatcher, job, grace, view.name)
                    else:
                        view.pickup.withdraw(job.drop)
                await view.committed()
                return {"jobs": view.shown(jobs)}
            case "cancel":  # only what is not running; answers with the job as it is afterwards
                (job,) = view.to_act_on([request["job"]])
                if not job.started:
                    if job.id:
                        actions.cancel(store, job, view.name)
                    else:
                        view.pickup.withdraw(job.drop)
                elif job.tasks and request["waiting_tasks"] and not job.state.is_final:
                    actions.cancel(store, job, view.name)
                await view.committed()
                return {"jobs": view.shown([view.find(request["job"])])}
            case "hold" | "release" as ask:
                jobs = view.to_act_on(request["jobs"])
                (actions.hold if ask == "hold" else actions.release)(store, jobs, view.name)
                return {"jobs": view.shown(await view.committed(job.key for job in jobs))}
            case "retry":
                named = request["jobs"]
                jobs = await view.failures(named) if request["failed"] else view.to_act_on(named)
                retry = Retry(
                    self.context,
                    self.admission,
                    self.dispatcher.dependencies,
                    parse_options(request["limits"]),
                    bool(named),
                    view.name,
                )
                ids, left_out = await retry.carry_out(jobs, only_failed=bool(request["failed"]))
                return {"jobs": view.shown(await view.committed(ids)), "left_out": view.shown(left_out)}
            case "clean":  # by id and by the end that was shown, since a job may have been retried meanwhile
                shown = dict(request["jobs"])
                cleaner = Cleaner(self.context)
                jobs = view.to_act_on(map(str, shown))
                jobs = [job for job in jobs if job.task is None and job.ended == shown.get(job.id)]
                try:
                    jobs = cleaner.discard(jobs)
                except OSError:  # on a full disk, the room to record it is still in the trash
                    await cleaner.empty_trash(job.user for job in jobs)
                    jobs = cleaner.discard([job for job in jobs if self.context.store.get(job.key) == job])
                await cleaner.empty_trash(job.user for job in jobs)
                return {"jobs": view.shown(jobs)}
        return None

    def _load(self) -> Message:
        capacity = self.context.resources.capacity()
        running = [attempt.status for attempt in self.dispatcher.attempts.values()]
        cards = [
            {name: getattr(card, name) for name in ("index", "name", "mem", "used", "busy")}
            | {"jobs": [str(job.key) for job in running if card.index in job.allocation.gpus], "note": condition(card)}
            for card in capacity.cards
        ]
        return {
            "cpus": [sum(job.booking.cpus for job in running), capacity.cpus],
            "mem": [sum(job.booking.mem or 0 for job in running), capacity.mem],
            "cards": cards,
        }

    def _users(self) -> list[Message]:
        self.dispatcher.charge()
        use, rows = self.dispatcher.shares.use, []
        running = [attempt.status for attempt in self.dispatcher.attempts.values()]
        for name in sorted({*use, *(job.user for job in running), *+self.context.store.waiting}):
            jobs = [job for job in running if job.user == name]
            rows.append(
                {
                    "user": name,
                    "running": len(jobs),
                    "waiting": self.context.store.waiting[name],
                    "cpus": sum(job.booking.cpus for job in jobs),
                    "mem": sum(job.booking.mem or 0 for job in jobs),
                    "gpus": len({card for job in jobs for card in job.allocation.gpus}),
                    "use": use.get(name, 0.0),
                }
            )
        return rows

    async def _freshen_cards(self) -> None:
        """A sick card must not hang ``status``."""
        if self.context.resources.cards.age > BUSY_POLL:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CARDS_PATIENCE):
                    await self.poller.next_look_at_cards()


def _read(outbox: Outbox, job: Status, attempt: int, file: str, position: int) -> Message:
    folder = outbox.folder(job) if attempt == job.attempt else outbox.folder(job).attempt(attempt)
    path = {path.name: path for path in (folder.stdout, folder.stderr, folder.result)}[file]
    with outbox.account.acting():
        start, data, end = log_rotation.piece(str(path), position, _PIECE)
    return {"start": start, "data": base64.b64encode(data).decode(), "end": end}
