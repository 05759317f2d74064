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
from spooler.daemon.context import Site
from spooler.daemon.control.actions import Care
from spooler.daemon.control.clean import Cleaning, is_match
from spooler.daemon.control.queries import Desk
from spooler.daemon.control.retry import Retry
from spooler.daemon.resources.gpu_inventory import BUSY_POLL
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.running.limit_poller import Patrol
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
    site: Site
    dispatcher: Dispatcher
    patrol: Patrol
    tasks: asyncio.TaskGroup
    stop: Callable[[], None]

    async def desk_for(self, uid: int) -> Desk:
        caller = await self.site.users.caller(uid)
        if not caller.user and not self.site.resources.settings.shared:
            raise SpoolError("this spool belongs to another user")
        return Desk(caller, self.site, self.dispatcher.backlog)

    async def carry_out(self, request: Message, uid: int) -> Message:
        desk, ask = await self.desk_for(uid), request["ask"]
        if len(request.get("jobs", ())) > MAX_NAMED:
            raise SpoolError(f"one command can name {MAX_NAMED} jobs; give the rest to another")
        if ask in ("stop", "pause", "resume"):
            if not desk.is_admin:
                raise SpoolError(f"only an admin can {ask} the spool")
            log.info("uid %d asks to %s", uid, ask)
        for answer in (self._about_spool, self._look, self._change):
            if (found := await answer(request, desk)) is not None:
                return found
        raise KeyError(ask)

    async def _about_spool(self, request: Message, desk: Desk) -> Message | None:
        site = self.site
        match request["ask"]:
            case "ping":
                return {"pid": os.getpid()}
            case "enrol":
                if desk.user.barred:
                    raise SpoolError(desk.user.barred)
                return {"user": desk.user.account.name}
            case "stop":
                self.stop()
                return {}
            case "pause" | "resume" as ask:
                self.dispatcher.set_pause(str(request["reason"])[:1000] if ask == "pause" else None)
                await asyncio.shield(self.tasks.create_task(self.patrol.check_cards()))
                return {}
            case "notices":
                await self._freshen_cards()
                hindrance = self.dispatcher.hindrance()
                cards = map(condition, site.resources.capacity().cards)
                lines = (
                    site.books.trouble.notice,
                    self.dispatcher.trouble.notice,
                    hindrance and hindrance.reason,
                    *cards,
                )
                return {"lines": list(filter(None, lines))}
            case "doctor":
                await self._freshen_cards()
                rows = doctor.report(site.resources, site.confinement, self.dispatcher.hindrance())
                return {"rows": rows + doctor.last_rebuild(site.layout)}
            case "load":
                await self._freshen_cards()
                return self._load()
            case "users":
                return {"users": self._users()}
        return None

    async def _look(self, request: Message, desk: Desk) -> Message | None:
        match request["ask"]:
            case "list":
                jobs, after = desk.listing(bool(request["all"]), parse_count(request.get("after", 0), most=2**62))
                return {"jobs": desk.shown(jobs), "after": after}
            case "overview":
                jobs, more = desk.overview()
                return {"jobs": desk.shown(jobs), "more": more}
            case "find":
                return {"jobs": desk.shown(map(desk.find, request["jobs"]))}
            case "wait":
                return {"jobs": desk.shown([await desk.wait(Key.of(request["id"]))])}
            case "tasks":
                job_id, start = (parse_count(request[key], most=2**62) for key in ("id", "start"))
                most = parse_count(request["most"], most=_TASKS_AT_ONCE)
                return {"jobs": desk.shown(desk.tasks(job_id, start, most, list(map(str, request["states"]))))}
            case "read":  # for an admin, who cannot enter another's outbox
                (job,) = desk.to_act_on([str(request["id"])])
                if not desk.is_admin:
                    raise SpoolError("only an admin reads through the daemon")
                attempt, position = (parse_count(request[key], most=2**62) for key in ("attempt", "position"))
                return await asyncio.to_thread(
                    _read, self.site.users[job.user].outbox, job, attempt, request["file"], position
                )
            case "cleanable":
                matches = partial(is_match, set(request["states"]), parse_duration(request["older_than"]))
                jobs = desk.to_act_on(request["jobs"]) if request["jobs"] else await desk.finished(matches)
                if tasks := [job for job in jobs if job.task is not None]:
                    raise SpoolError(f"{tasks[0].key} is a task; only its whole sweep can be cleaned")
                if live := [job for job in jobs if not job.state.is_final]:
                    raise SpoolError(f"{live[0].name} is {live[0].state}; only a job that has ended can be cleaned")
                cleaning = Cleaning(self.site)
                jobs, spared = cleaning.choose(filter(matches, jobs))
                return {"jobs": desk.shown(jobs), "spared": desk.shown(spared), "sizes": await cleaning.sizes(jobs)}
        return None

    async def _change(self, request: Message, desk: Desk) -> Message | None:
        care = Care(self.site, self.dispatcher)
        match request["ask"]:
            case "accept":
                return {"jobs": desk.shown([await desk.accept(request["ticket"])])}
            case "kill":  # answers with the jobs as they were before
                grace = None if request["grace"] is None else parse_duration(request["grace"])
                jobs = desk.to_kill(request["jobs"])
                for job in jobs:
                    if job.id:
                        care.cancel(job, grace)
                    else:
                        desk.user.pickup.withdraw(job.drop)
                await desk.committed()
                return {"jobs": desk.shown(jobs)}
            case "cancel":  # only what is not running; answers with the job as it is afterwards
                (job,) = desk.to_act_on([request["job"]])
                if not job.started:
                    if job.id:
                        care.cancel(job, None)
                    else:
                        desk.user.pickup.withdraw(job.drop)
                elif job.tasks and request["waiting_tasks"] and not job.state.is_final:
                    care.cancel_waiting_tasks(job)
                await desk.committed()
                return {"jobs": desk.shown([desk.find(request["job"])])}
            case "hold" | "release" as ask:
                jobs = desk.to_act_on(request["jobs"])
                (care.hold if ask == "hold" else care.release)(jobs)
                return {"jobs": desk.shown(await desk.committed(job.key for job in jobs))}
            case "retry":
                named = request["jobs"]
                jobs = await desk.failures(named) if request["failed"] else desk.to_act_on(named)
                retry = Retry(self.site, self.dispatcher.backlog, parse_options(request["limits"]), bool(named))
                ids, left_out = await retry.carry_out(jobs, only_failed=bool(request["failed"]))
                return {"jobs": desk.shown(await desk.committed(ids)), "left_out": desk.shown(left_out)}
            case "clean":  # by id and by the end that was shown, since a job may have been retried meanwhile
                shown = dict(request["jobs"])
                cleaning = Cleaning(self.site)
                jobs = desk.to_act_on(map(str, shown))
                jobs = [job for job in jobs if job.task is None and job.ended == shown.get(job.id)]
                try:
                    jobs = cleaning.discard(jobs)
                except OSError:  # on a full disk, the room to record it is still in the trash
                    await cleaning.empty_trash(job.user for job in jobs)
                    jobs = cleaning.discard([job for job in jobs if self.site.books.get(job.key) == job])
                await cleaning.empty_trash(job.user for job in jobs)
                return {"jobs": desk.shown(jobs)}
        return None

    def _load(self) -> Message:
        capacity = self.site.resources.capacity()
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
        for name in sorted({*use, *(job.user for job in running), *+self.site.books.waiting}):
            jobs = [job for job in running if job.user == name]
            rows.append(
                {
                    "user": name,
                    "running": len(jobs),
                    "waiting": self.site.books.waiting[name],
                    "cpus": sum(job.booking.cpus for job in jobs),
                    "mem": sum(job.booking.mem or 0 for job in jobs),
                    "gpus": len({card for job in jobs for card in job.allocation.gpus}),
                    "use": use.get(name, 0.0),
                }
            )
        return rows

    async def _freshen_cards(self) -> None:
        """A sick card must not hang ``status``."""
        if self.site.resources.cards.age > BUSY_POLL:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CARDS_PATIENCE):
                    await self.patrol.next_look_at_cards()


def _read(outbox: Outbox, job: Status, attempt: int, file: str, position: int) -> Message:
    folder = outbox.folder(job) if attempt == job.attempt else outbox.folder(job).attempt(attempt)
    path = {path.name: path for path in (folder.stdout, folder.stderr, folder.result)}[file]
    with outbox.account.acting():
        start, data, end = log_rotation.piece(str(path), position, _PIECE)
    return {"start": start, "data": base64.b64encode(data).decode(), "end": end}
