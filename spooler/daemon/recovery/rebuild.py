"""Filling an empty ledger from the job folders and the attempts' records.

It takes one commit, and changes no status and no record, so after a crash it simply starts again. What it finds running
is adopted afterwards, as at any start.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from spooler.daemon.context import Site
from spooler.daemon.faults import may_pass
from spooler.daemon.inbox.admission import admit
from spooler.daemon.recovery.folder import Remains, read_anew, read_tasks, return_environments
from spooler.daemon.recovery.job_state import REBUILT, Ruling, fate_of
from spooler.daemon.recovery.scan import Census, Entry
from spooler.daemon.recovery.sweep_state import CHANGED, Found, recount
from spooler.daemon.store.job_spec import Plan
from spooler.daemon.store.spool_state import LAST_REBUILD
from spooler.daemon.store.sweep_tasks import Rest
from spooler.model.errors import Refused, SpoolError
from spooler.model.options import Options, parse_options
from spooler.model.states import State
from spooler.model.status import IN_LINE, Request, Status, timestamp
from spooler.model.target import Key
from spooler.model.units import plural

log = logging.getLogger(__name__)

_WAITING = (State.QUEUED, State.HELD)
_MOST_SINGLED_OUT = 20_000  # of each user's tasks: each costs a row, and a few forged folders could ask for millions
_UNLESS = "spoolctl release runs it all the same"
_AFTER_A_CRASH = f"the ledger was lost in a crash of the machine, and with it any start just before; {_UNLESS}"


class Rebuild:
    def __init__(self, site: Site, on_progress: Callable[[], None]) -> None:
        self.census = Census(site)
        self._site = site
        self._ledger = site.books.ledger
        self._on_progress = on_progress
        self._states: Counter[State] = Counter()
        self._waiting: Counter[str] = Counter()
        self._singled_out: Counter[str] = Counter()

    def run(self) -> None:
        ledger, census = self._ledger, self.census
        is_news = ledger.database.tally.notes.damage or not census.is_empty
        if is_news:
            log.warning("rebuilding the ledger from the job folders")
        for user in self._site.users:
            with user.account.acting():
                return_environments(user.outbox.boxes, user.account, ledger.environments)
        with ledger.filling():
            for entry in census.entries():
                self._restore(entry)
                self._on_progress()
            if census.unlisted:
                ledger.owners.write(census.unlisted)
            if is_news:
                ledger.set_fact(LAST_REBUILD, self._story())
            ledger.set_origin(census.last_id)
        if is_news:
            log.warning("the ledger was %s", self._story())

    def _story(self) -> str:
        notes = self._ledger.database.tally.notes
        counts = ", ".join(f"{self._states[state]} {state}" for state in State if self._states[state])
        aside = self._site.layout.damaged / (notes.aside or "")
        parts = (
            f"rebuilt from the job folders at {timestamp()} ({notes.damage or 'it is missing or empty'})",
            plural(self._states.total(), "job") + (counts and f": {counts}"),
            (left := self.census.left_alone.total()) and f"{plural(left, 'folder')} left alone, as err.log says",
            notes.aside and aside.exists() and f"what was left of the old one is in {aside}",
        )
        return "; ".join(str(part) for part in parts if part)

    def _restore(self, entry: Entry) -> None:
        try:
            status, plan, rest, tasks = self._judge(entry, *self._read(entry))
        except Exception as error:  # one user's folder must not keep the spool from starting
            if may_pass(error):
                raise
            log.exception("job %d: cannot make sense of its folder", entry.id)
            entry, unread = entry._replace(remains=Remains()), Plan(obstacle="its folder could not be read")
            status, plan, rest, tasks = self._judge(entry, _described(entry), unread, {})
        self._ledger.insert(status, plan, rest, is_copied=entry.remains.is_copy_of(status))
        for task, is_copied in tasks:
            self._ledger.insert_task(task, is_copied)
        self._states[status.state] += 1
        self._waiting[status.user] += status.state in _WAITING
        claim = entry.remains.claim
        if status.state not in (State.RUNNING, State.QUEUED, claim and claim.state):
            log.warning("job %d (%s) is %s: %s", status.id, status.name, status.state, status.reason)

    def _read(self, entry: Entry) -> tuple[Status, Plan, dict[int, Remains]]:
        status, claim, account = _described(entry), entry.remains.claim, entry.outbox.account
        if claim and claim.state is State.REJECTED:
            return status, Plan(obstacle=claim.reason), {}
        folder = entry.outbox.folder(status)
        with account.acting():
            try:
                drop = read_anew(folder, status, account, self._ledger.environments)
                plan, command = drop.plan, status.command or drop.plan.script or drop.plan.options.command
                status = status._replace(kind=drop.kind, command=command, pool=drop.pool)
            except SpoolError as error:
                plan = Plan(obstacle=str(error))
            is_sweep = claim.tasks if claim else plan.options.is_sweep or plan.obstacle
            return status, plan, dict(read_tasks(folder)) if is_sweep else {}

    def _judge(
        self, entry: Entry, status: Status, plan: Plan, tasks: dict[int, Remains]
    ) -> tuple[Status, Plan, Rest | None, list[tuple[Status, bool]]]:
        """With each task that gets a row, whether its status.json says the same already."""
        claim = entry.remains.claim
        tasks = {number: Remains() for number in entry.traces if number >= 0} | tasks
        found = Found(claim, tasks, entry.traces, _MOST_SINGLED_OUT - self._singled_out[status.user])
        is_sweep = -1 not in entry.traces and bool(tasks or (claim.tasks if claim else plan.options.is_sweep))
        if is_sweep and not found.fits(plan):
            plan = found.stand_in(plan)
        elif plan.options.is_sweep and not is_sweep:
            plan = Plan(obstacle=CHANGED)
        status, ruling = self._admit(status, plan, claim)
        plan = replace(plan, obstacle=str(ruling.refusal) if ruling.refusal else None)
        if not is_sweep:
            return fate_of(status, entry.remains, entry.traces.get(-1), ruling), plan, None, []
        status, rest, rows = recount(status, plan, found, ruling)
        self._singled_out[status.user] += len(rows) - len(tasks)
        return status, plan, rest, [(task, tasks.get(task.key.task, Remains()).is_copy_of(task)) for task in rows]

    def _admit(self, status: Status, plan: Plan, claim: Status | None) -> tuple[Status, Ruling]:
        """As if it were submitted now, but that it follows the jobs that it was bound to."""
        options, doubt = plan.options, None
        if self._ledger.database.follows_a_power_cut:
            doubt = _AFTER_A_CRASH
        if claim:
            is_known = {job: bool(self._ledger.get(Key.of(job))) for job in (*claim.after, *claim.after_any)}
            after, after_any = (tuple(str(j) for j in jobs if is_known[j]) for jobs in (claim.after, claim.after_any))
            options = options._replace(after=after, after_any=after_any)
            if (gone := [job for job in claim.after if not is_known[job]]) and claim.attempt == 1 and not claim.started:
                doubt = f"the ledger was rebuilt without job {gone[0]}, which had to complete first; {_UNLESS}"
        unfit = status._replace(request=claim.request) if claim else status  # it is shown, but gets no further attempt
        if plan.obstacle:
            return unfit, Ruling(Refused(REBUILT, f"when the ledger was rebuilt: {plan.obstacle}"))
        # A retry may have raised these two, and its owner could as well have asked for them from the start.
        raised = _with_limits(options, claim.request) if claim else options
        is_waiting = claim and any(state in _WAITING for state in (claim.state, *(claim.tasks or ())))
        ahead = self._waiting[status.user] if is_waiting else -1  # the cap on the queue does not concern the others
        for tried in (raised, options):
            try:
                admitted = admit(status, replace(plan, options=tried), ahead, self._site.resources, self._site.books)
                return admitted._replace(notes=status.notes), Ruling(doubt=doubt)
            except SpoolError as error:
                code = error.code if isinstance(error, Refused) else "bad_drop"
                refusal = Refused(code, f"when the ledger was rebuilt: {error}")
        return unfit, Ruling(refusal)


def _described(entry: Entry) -> Status:
    status = Status(entry.id, entry.name, entry.outbox.account.name, State.QUEUED, IN_LINE, "queue", drop=entry.name)
    if claim := entry.remains.claim:
        status = status._replace(drop=claim.drop, kind=claim.kind, command=claim.command, notes=claim.notes)
    return status._replace(submitted=(claim and claim.submitted) or timestamp())


def _with_limits(options: Options, request: Request) -> Options:
    with contextlib.suppress(SpoolError):
        return options.overridden_by(parse_options(Options(mem=request.mem, time=request.time).spelled()))
    return options
