"""Each request that the control socket takes, and who carries it out."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spooler.daemon import doctor
from spooler.daemon.attempt import Site
from spooler.daemon.cards import BUSY_POLL
from spooler.daemon.care import Care
from spooler.daemon.cleaning import Cleaning
from spooler.daemon.desk import Desk
from spooler.daemon.dispatch import Dispatcher
from spooler.daemon.patrol import Patrol
from spooler.daemon.pickup import Pickup
from spooler.daemon.scheduler import condition
from spooler.model.errors import SpoolError
from spooler.model.options import parse_options
from spooler.model.status import Status
from spooler.model.units import parse_count, parse_duration

log = logging.getLogger(__name__)

_CARDS_PATIENCE = 2.0


@dataclass(frozen=True)
class Requests:
    site: Site
    desk: Desk
    pickup: Pickup
    dispatcher: Dispatcher
    patrol: Patrol
    tasks: asyncio.TaskGroup
    stop: Callable[[], None]

    async def carry_out(self, request: dict[str, Any], uid: int) -> dict[str, Any]:
        site = self.site
        match request["ask"]:
            case "ping":
                return {"pid": os.getpid()}
            case "stop":
                log.info("uid %d asks the daemon to stop", uid)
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
                return {"lines": list(filter(None, [hindrance and hindrance.reason, *cards]))}
            case "doctor":
                await self._freshen_cards()
                return {"rows": doctor.report(site.resources, site.confinement, self.dispatcher.hindrance())}
            case "retry":
                named = request["jobs"]
                jobs = self.desk.failures(named) if request["failed"] else self.desk.to_act_on(named)
                ids, left_out = Care(site, self.dispatcher).retry(jobs, parse_options(request["limits"]), bool(named))
                return _lists(jobs=await self.desk.committed(ids), left_out=left_out)
            case "cleanable":
                jobs = self.desk.to_act_on(request["jobs"]) if request["jobs"] else self.desk.finished()
                cleaning = Cleaning(site.books, site.outbox)
                if live := [job for job in jobs if not job.state.is_final]:
                    raise SpoolError(f"{live[0].name} is {live[0].state}; only a job that has ended can be cleaned")
                jobs, spared = cleaning.choose(jobs, set(request["states"]), parse_duration(request["older_than"]))
                return _lists(jobs=jobs, spared=spared)
        return _lists(jobs=await self._jobs(request))

    async def _jobs(self, request: dict[str, Any]) -> list[Status]:
        desk, care = self.desk, Care(self.site, self.dispatcher)
        match request["ask"]:
            case "list":
                return desk.listing(bool(request["all"]))
            case "find":
                return [desk.find(job) for job in request["jobs"]]
            case "accept":
                return [await desk.accept(request["ticket"])]
            case "wait":
                return [await desk.wait(parse_count(request["id"], most=2**62))]
            case "kill":  # answers with the jobs as they were before
                grace = None if request["grace"] is None else parse_duration(request["grace"])
                jobs = desk.to_kill(request["jobs"])
                for job in jobs:
                    care.cancel(job, grace) if job.id else self.pickup.withdraw(job.drop)
                await desk.committed()
                return jobs
            case "hold" | "release" as ask:
                jobs = desk.to_act_on(request["jobs"])
                (care.hold if ask == "hold" else care.release)(jobs)
                return await desk.committed(job.id for job in jobs)
            case "clean":
                shown = [(parse_count(job_id, most=2**62), ended) for job_id, ended in request["jobs"]]
                return Cleaning(self.site.books, self.site.outbox).remove(shown)
        raise KeyError(request["ask"])

    async def _freshen_cards(self) -> None:
        """A sick card must not hang ``status``."""
        if self.site.resources.cards.age > BUSY_POLL:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CARDS_PATIENCE):
                    await self.patrol.next_look_at_cards()


def _lists(**lists: list[Status]) -> dict[str, Any]:
    return {key: [job.to_json() for job in jobs] for key, jobs in lists.items()}
