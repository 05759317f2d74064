"""Carries out ``spoolctl update``. The callers have checked that the jobs may be changed by whoever asked."""

import contextlib
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from spooler.daemon.control.actions import label
from spooler.daemon.control.caller_view import CallerView
from spooler.daemon.control.services import Services
from spooler.daemon.launch.directory import with_directory
from spooler.daemon.running import time_limit
from spooler.daemon.running.attempt import Attempt
from spooler.daemon.turns import COST_OF_A_CHANGE, in_turns
from spooler.model import api
from spooler.model.errors import SpoolError, explain
from spooler.model.events import Change, Event
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, timestamp
from spooler.model.target import Key
from spooler.model.units import format_duration, parse_time_limit, plural
from spooler.model.update import CARDS, RESOURCES, Update, describe, fields_for, value_in

log = logging.getLogger(__name__)

_COST_OF_A_RENAME = 0.005


class Updater:
    """One update request. If the user named the jobs, it changes none unless all of them can be changed.

    Many jobs are changed in turns, so each is read and checked again just before its change. One that has started or
    ended by then is left out, and the reply says so.
    """

    def __init__(self, daemon: Services, caller: CallerView, update: Update) -> None:
        self._store = daemon.context.store
        self._users = daemon.context.users
        self._settings = daemon.context.resources.settings
        self._admission = daemon.admission
        self._dispatcher = daemon.dispatcher
        self._inboxes = daemon.inboxes
        self._folders_in_use = daemon.cleaner.in_use
        self._caller = caller
        self._update = update
        self._time = timestamp()
        self._changes: dict[Key, str] = {}
        self._left_out: list[str] = []
        self._notes: list[str] = []

    async def carry_out(self, jobs: Sequence[Status], were_named: bool) -> api.Updated:
        sweeps = {job.id for job in jobs if job.tasks}
        jobs = [job for job in jobs if job.task is None or job.id not in sweeps]
        is_rename = "name" in self._update.values
        if is_rename:
            await self._folders_in_use.look({job.user for job in jobs})
        async for job in in_turns(jobs if were_named else ()):
            self._dispatcher.recall_leases(job.key)
            self._plan(self._store.get(job.key) or job, self._update)
        had_links: set[Key] = set()
        async for job in in_turns(jobs, _COST_OF_A_RENAME if is_rename else COST_OF_A_CHANGE):
            if is_rename and job.id and self._users[job.user].outbox.is_linked(job):
                had_links.add(job.key)
            self._dispatcher.recall_leases(job.key)
            if changed := self._apply(self._store.get(job.key) or job, self._update):
                log.info("job %s (%s) is updated by %s: %s", job.key, job.name, self._caller.name, changed)
                self._changes[job.key] = changed
                if job.tasks:
                    await self._update_tasks(job)
        if were_named and self._left_out and not self._changes:
            raise SpoolError(self._left_out[0])
        after = await self._caller.committed(self._changes)
        async for job in in_turns((job for job in after if job.key in had_links), _COST_OF_A_RENAME):
            self._pass_on_link(job)
        return api.Updated(jobs=after, changes=[*self._changes.values()], left_out=self._left_out, notes=self._notes)

    def _pass_on_link(self, renamed: Status) -> None:
        """Gives the link of a job's old name to the newest job that still has that name."""
        if renamed.renamed_from:
            user = self._users[renamed.user]
            with contextlib.suppress(OSError), user.account.acting():
                user.outbox.follow_rename(renamed)
                self._inboxes.of(user).intake.relink(renamed.renamed_from)

    async def _update_tasks(self, sweep: Status) -> None:
        """Updates the live tasks that have a status of their own. The untouched ones have changed with their sweep."""
        running = 0
        for_running = self._update.only(("time", "array"))
        async for number in in_turns(sorted(self._store.sweep_tasks(sweep.id).live), COST_OF_A_CHANGE):
            task = self._store.live.get(Key(sweep.id, number))
            if not task or self._time in (task.updated or {}).values():  # it was queued again, and has the new values
                continue
            running += task.state is State.RUNNING
            if (update := for_running if task.state is State.RUNNING else self._update).values:
                self._apply(task, update, is_with_sweep=True)
        if running and (kept := [key for key in self._update.values if key not in for_running.values]):
            self._notes.append(
                f"{label(sweep)} has {plural(running, 'running task')}, "
                f"whose {' and '.join(kept)} will change only for a further attempt"
            )

    def _apply(self, job: Status, update: Update, is_with_sweep: bool = False) -> str | None:
        """Changes a job and says how, or notes why it cannot be changed."""
        attempt = self._dispatcher.attempts.get(job.key)
        try:
            fields = self._plan(job, update, is_with_sweep)
            if attempt and "time" in update.values:
                time_limit.set_limit(self._store, attempt, fields["request"].time)
                self._note_effects(attempt)
                if not is_with_sweep:
                    self._note_further_attempts(job, fields["request"].time)
        except (SpoolError, OSError) as error:
            cause = explain(error)
            self._left_out.append(cause if isinstance(error, SpoolError) else f"{label(job)}: {cause}")
            return None
        changed = describe(job, job._replace(**fields), update.values)
        self._store.apply(job.key, Change(Event.UPDATE, reason=changed, by=self._caller.name, fields=fields))
        if attempt:
            attempt.follow_status()
        return changed

    def _plan(self, job: Status, update: Update, is_with_sweep: bool = False) -> dict[str, Any]:
        """The fields of the job's status that the update changes. Raises a SpoolError if it cannot be made."""
        try:
            if not is_with_sweep:
                _check_state(job, update)
            values = {**update.values, **({"time": _added_up(job, update)} if _adds_time(update) else {})}
            if attempt := self._dispatcher.attempts.get(job.key):
                if "time" in values:
                    values["time"] = self._limit_for(attempt, values["time"])
                after = job._replace(**fields_for(job, values))
            else:
                after = self._as_waiting(job, values)
        except SpoolError as error:
            raise SpoolError(f"{label(job)} {error}") from None
        # CPUs that only follow the cards do not count as chosen, so that they follow the next change of those too.
        keys = {*values, *(key for key in RESOURCES - {"cpus"} if value_in(after, key) != value_in(job, key))}
        after = after._replace(updated={**(job.updated or {}), **dict.fromkeys(sorted(keys), self._time)})
        fields = {name: new for name, old, new in zip(Status._fields, job, after, strict=True) if new != old}
        return fields | {"request": after.request}

    def _as_waiting(self, job: Status, values: dict[str, Any]) -> Status:
        """A waiting job or a sweep with these values, once they have passed the checks of a submit."""
        if asked := {key: value for key, value in values.items() if key in RESOURCES}:
            job = self._with_resources(job, asked)
        if "name" in values:
            job = self._renamed(job, values["name"])
        if "priority" in values:
            job = job._replace(priority=values["priority"] or 0)
        if "array" in values:
            job = job._replace(at_once=values["array"])
        if "begin" in values:  # this replaces a back-off
            job = job._replace(begin=values["begin"], retry_at=None)
        return job

    def _with_resources(self, job: Status, asked: dict[str, Any]) -> Status:
        spec, request = self._store.ledger.spec(job.id), job.request
        kept: dict[str, Any] = request._asdict() | {"gpus": request.gpus or None}
        if CARDS & asked.keys() and spec.options.cpus is None and "cpus" not in (job.updated or ()):
            kept["cpus"] = None
        if "gpus" in asked and not asked["gpus"]:
            kept["gpu_mem"] = None
        try:
            return self._admission.with_new_request(job, spec, spec.options._replace(**kept | asked))
        except SpoolError as error:
            most = max(self._settings.limits_of(job.user).max_time or math.inf, request.time or 0)
            is_too_long = (asked.get("time") or 0) > most
            way_out = "; an admin can give more to a job or a task once it runs" if is_too_long else ""
            raise SpoolError(f"cannot be updated: {error}{way_out}") from None

    def _renamed(self, job: Status, name: str) -> Status:
        """The job with a new name. Its folder follows once that is committed; see ``Outbox.follow_rename``."""
        if name == job.name:
            return job
        if job.tasks and self._store.sweep_tasks(job.id).left < sum(job.tasks.values()):
            raise SpoolError("can no longer be renamed, since one of its tasks has started or was changed by itself")
        if (recorded := self._store.ledger.get(job.key)) and recorded.name != job.name:
            raise SpoolError("has a new name that is not on the disk yet; try again later")
        if other := min(self._folders_in_use.named_by(job), default=None):
            raise SpoolError(f"cannot be renamed, since job {other} has the path of its folder or its link")
        renamed, outbox = job._replace(name=name, renamed_from=job.name), self._users[job.user].outbox
        if obstacle := outbox.why_not_renamed(job, renamed):
            raise SpoolError(f"cannot be renamed: {obstacle}")
        return with_directory(renamed, self._store.ledger.spec(job.id), outbox)

    def _limit_for(self, attempt: Attempt, asked: float | None) -> float | None:
        """The new limit of a running attempt. Only an admin may extend it past ``max_time``, or into maintenance."""
        job = attempt.status
        if obstacle := time_limit.why_fixed(attempt):
            raise SpoolError(obstacle)
        limits = self._settings.limits_of(job.user)
        limit = asked or limits.time_for(job.interactive)
        if limit and not asked and limit < (job.request.time or math.inf):  # whoever says "none" does not mean less
            raise SpoolError(
                f"would be cut to the default limit of {format_duration(limit)} by a time of none; "
                "give the time that it should have"
            )
        if self._caller.is_admin or (limit or math.inf) <= (job.request.time or math.inf):
            return limit
        if limit and limits.max_time and limit > limits.max_time:
            raise SpoolError(
                f"cannot have {format_duration(limit)}: a job may have {format_duration(limits.max_time)}, "
                "and only an admin can give it more"
            )
        deadline = attempt.deadline(attempt.record.read())._replace(limit=limit)
        if self._meets_window(deadline.kill_at):
            raise SpoolError(f"would run into the {self._dispatcher.maintenance}; only an admin can allow that")
        return limit

    def _meets_window(self, ends_by: float) -> bool:
        window = self._dispatcher.window(time.monotonic())
        return bool(window and ends_by > window.start)

    def _note_effects(self, attempt: Attempt) -> None:
        """Tells the caller what a new limit means that they may not have expected."""
        job, deadline = label(attempt.status), attempt.deadline(attempt.record.read())
        if deadline.term_at <= time.monotonic():
            self._notes.append(f"{job} has already run for longer than that, so it is being stopped")
        elif self._meets_window(deadline.kill_at):
            self._notes.append(f"{job} may run into the {self._dispatcher.maintenance}")

    def _note_further_attempts(self, job: Status, limit: float | None) -> None:
        """A limit that was cut only to end this attempt early would use up the job's requeues in short runs."""
        if limit and limit < (job.request.time or math.inf) and (job.requeues_left or job.retries_left):
            self._notes.append(
                f"{label(job)} keeps the limit of {format_duration(limit)} in its further attempts; "
                "update it again once it is queued to give those more"
            )


def _check_state(job: Status, update: Update) -> None:
    """Raises a SpoolError, whose text follows the job's label, if a job in this state cannot get this update."""
    keys = update.values.keys()
    if not job.id:
        raise SpoolError("has not been accepted yet; try again when it has an id")
    if job.state.is_final:
        way_out = "" if job.state is State.REJECTED else "; spoolctl retry takes a new --mem and --time"
        raise SpoolError(f"{job.state.predicate}, and only a job that waits or runs can be updated{way_out}")
    if job.reason_code == ReasonCode.STOPPING:
        raise SpoolError("is being stopped")
    if job.task is not None and (whole := keys & {"name", "array"}):
        raise SpoolError(f"is a task, so its {min(whole)} is that of its sweep; update job {job.id}")
    if "array" in keys and not job.tasks:
        raise SpoolError("is not a sweep, so it has no array to limit")
    if job.state is State.RUNNING and not job.tasks and keys - {"time"}:
        raise SpoolError("is running, so only its time can be changed")


def _adds_time(update: Update) -> bool:
    return update.adds_time and "time" in update.values


def _added_up(job: Status, update: Update) -> float:
    if not job.request.time:
        raise SpoolError("has no time limit to change by an amount; give it one, as in --time 2h")
    try:
        return parse_time_limit(f"{job.request.time + update.values['time']:.3f}s")
    except ValueError:
        limit = format_duration(job.request.time)
        raise SpoolError(f"has a time limit of {limit}, which cannot be changed by that much") from None
