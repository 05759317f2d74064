"""Fills an empty ledger from the job folders and the attempts' records.

It takes one commit, and changes no status and no record except to end leases, so after a crash it simply starts again.
What it finds running is adopted afterwards, as at any start. Folders are read with their owners' rights, and each job
must pass admission again.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from spooler.daemon.context import Context
from spooler.daemon.faults import is_transient
from spooler.daemon.inbox.admission import Admission
from spooler.daemon.launch.directory import with_directory
from spooler.daemon.recovery.ended_attempts import ended_attempts
from spooler.daemon.recovery.folder import FolderEvidence, read_anew, read_tasks, return_environments
from spooler.daemon.recovery.job_state import AdmissionResult, infer_status
from spooler.daemon.recovery.scan import FoundJob, OutboxScan
from spooler.daemon.recovery.sweep_state import CHANGED, SweepEvidence, infer_sweep
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.owed import owed_for
from spooler.daemon.store.spool_state import LAST_REBUILD
from spooler.daemon.store.sweep_tasks import UntouchedTasks
from spooler.model.errors import Refused, SpoolError
from spooler.model.events import IN_LINE, restore_entry
from spooler.model.options import Options, parse_options
from spooler.model.states import WAITING, ReasonCode, State
from spooler.model.status import Request, Status, timestamp
from spooler.model.target import Key
from spooler.model.units import plural
from spooler.model.update import Update, parse_update, value_in

log = logging.getLogger(__name__)

# The most rows for one user's tasks that have no folder. A few forged folders could ask for millions.
_MOST_SINGLED_OUT = 20_000
_UNLESS = "spoolctl release runs it all the same"
_AFTER_A_CRASH = f"the ledger was lost in a crash of the machine, and with it any start just before; {_UNLESS}"


class Rebuild:
    """One rebuild of the ledger. It logs a summary, which it also saves for ``spoolctl doctor``."""

    def __init__(self, context: Context, admission: Admission, on_progress: Callable[[], None]) -> None:
        self.scan = OutboxScan(context)
        self._context = context
        self._ledger = context.store.ledger
        self._admission = admission
        self._on_progress = on_progress
        self._states: Counter[State] = Counter()
        self._waiting: Counter[str] = Counter()
        self._singled_out: Counter[str] = Counter()

    def run(self) -> None:
        ledger, scan = self._ledger, self.scan
        is_news = ledger.file.marker.state.damage or not scan.is_empty
        if is_news:
            log.warning("rebuilding the ledger from the job folders")
        for user in self._context.users:
            with user.account.acting():
                return_environments(user.outbox.boxes, user.account, ledger.environments)
        with ledger.filling():
            for entry in scan.entries():
                self._restore(entry)
                self._on_progress()
            if scan.unlisted:
                ledger.owners.write(scan.unlisted)
            if is_news:
                ledger.set_spool_state(LAST_REBUILD, self._summary())
            ledger.set_origin(scan.last_id)
        if is_news:
            log.warning("the ledger was %s", self._summary())

    def _summary(self) -> str:
        marker = self._ledger.file.marker.state
        counts = ", ".join(f"{self._states[state]} {state}" for state in State if self._states[state])
        aside = self._context.layout.damaged / (marker.aside or "")
        parts = (
            f"rebuilt from the job folders at {timestamp()} ({marker.damage or 'it is missing or empty'})",
            plural(self._states.total(), "job") + (counts and f": {counts}"),
            (left := self.scan.left_alone.total()) and f"{plural(left, 'folder')} left alone, as err.log says",
            marker.aside and aside.exists() and f"what was left of the old one is in {aside}",
        )
        return "; ".join(str(part) for part in parts if part)

    def _restore(self, entry: FoundJob) -> None:
        try:
            status, spec, rest, tasks = self._judge(entry, *self._read(entry))
        except Exception as error:  # one user's folder must not keep the spool from starting
            if is_transient(error):
                raise
            log.exception("job %d: cannot make sense of its folder", entry.id)
            entry, unread = entry._replace(evidence=FolderEvidence()), JobSpec(obstacle="its folder could not be read")
            status, spec, rest, tasks = self._judge(entry, _described(entry), unread, {})
        self._ledger.insert(status, spec, rest, is_synced=entry.evidence.is_copy_of(status))
        for task, is_synced in tasks:
            self._ledger.insert_task(task, is_synced)
        jobs = [status, *(task for task, _ in tasks)]
        self._ledger.add_history((job.key, restore_entry(job)) for job in jobs)
        self._ledger.usage.add_rebuilt(attempt for job in jobs for attempt in ended_attempts(job))
        self._states[status.state] += 1
        self._waiting[status.user] += status.state in WAITING
        saved = entry.evidence.saved
        if saved:  # its status.json may lag behind an end whose on_end has run, so only a message is owed
            self._ledger.add_notifications(owed_for(saved, status._replace(on_end=None)))
        if status.state not in (State.RUNNING, State.QUEUED, saved and saved.state):
            log.warning("job %d (%s) %s: %s", status.id, status.name, status.state.predicate, status.reason)

    def _read(self, entry: FoundJob) -> tuple[Status, JobSpec, dict[int, FolderEvidence]]:
        status, saved, account = _described(entry), entry.evidence.saved, entry.outbox.account
        if saved and saved.state is State.REJECTED:
            return status, JobSpec(obstacle=saved.reason), {}
        folder = entry.outbox.folder(status)
        with account.acting():
            try:
                drop = read_anew(folder, status, account, self._ledger.environments)
                spec, command = drop.spec, status.command or drop.spec.script or drop.spec.options.command
                status = status._replace(kind=drop.kind, command=command, pool=drop.pool, git=status.git or drop.git)
                status = with_directory(status, spec, entry.outbox)
            except SpoolError as error:
                spec = JobSpec(obstacle=str(error))
            is_sweep = saved.tasks if saved else spec.options.is_sweep or spec.obstacle
            return status, spec, dict(read_tasks(folder)) if is_sweep else {}

    def _judge(
        self, entry: FoundJob, status: Status, spec: JobSpec, tasks: dict[int, FolderEvidence]
    ) -> tuple[Status, JobSpec, UntouchedTasks | None, list[tuple[Status, bool]]]:
        """Infers a job's status and spec, and for a sweep its untouched tasks and the tasks that get a row.

        Each of those tasks comes with whether its status.json says the same already.
        """
        saved = entry.evidence.saved
        tasks = {number: FolderEvidence() for number in entry.records if number >= 0} | tasks
        spare_rows = _MOST_SINGLED_OUT - self._singled_out[status.user]
        found = SweepEvidence(saved, tasks, entry.records, spare_rows, entry.evidence.leased)
        is_sweep = -1 not in entry.records and bool(tasks or (saved.tasks if saved else spec.options.is_sweep))
        if is_sweep and not found.fits(spec):
            spec = found.stand_in(spec)
        elif spec.options.is_sweep and not is_sweep:
            spec = JobSpec(obstacle=CHANGED)
        status, admission = self._admit(status, spec, saved)
        spec = replace(spec, obstacle=str(admission.refusal) if admission.refusal else None)
        if not is_sweep:
            return infer_status(status, entry.evidence, entry.records.get(-1), admission), spec, None, []
        status, rest, rows = infer_sweep(status, spec, found, admission)
        self._singled_out[status.user] += len(rows) - len(tasks)
        return (
            status,
            spec,
            rest,
            [(task, tasks.get(task.key.task, FolderEvidence()).is_copy_of(task)) for task in rows],
        )

    def _admit(self, status: Status, spec: JobSpec, saved: Status | None) -> tuple[Status, AdmissionResult]:
        """Admits a job as if it were submitted now, except that it keeps the dependencies that it was bound to."""
        options, doubt = spec.options, None
        if self._ledger.file.is_after_power_cut:
            doubt = _AFTER_A_CRASH
        if saved:
            is_known = {job: bool(self._ledger.get(Key.of(job))) for job in (*saved.after, *saved.after_any)}
            after, after_any = (tuple(str(j) for j in jobs if is_known[j]) for jobs in (saved.after, saved.after_any))
            options = options._replace(after=after, after_any=after_any)
            if (gone := [job for job in saved.after if not is_known[job]]) and saved.attempt == 1 and not saved.started:
                doubt = f"the ledger was rebuilt without job {gone[0]}, which had to complete first; {_UNLESS}"
        unfit = status._replace(request=saved.request) if saved else status  # it is shown, but gets no further attempt
        if spec.obstacle:
            return unfit, AdmissionResult(Refused(ReasonCode.REBUILT, f"when the ledger was rebuilt: {spec.obstacle}"))
        # An update or a retry may have changed the options, and their owner could as well have submitted those.
        updated = _with_updates(options, saved) if saved and saved.updated else options
        raised = _with_limits(updated, saved.request) if saved else options
        is_waiting = saved and any(state in WAITING for state in (saved.state, *(saved.tasks or ())))
        ahead = self._waiting[status.user] if is_waiting else -1  # the cap on the queue does not concern the others
        lowered = raised._replace(time=options.time)  # only an admin can have given it more than max_time
        for tried in (raised, lowered, lowered._replace(mem=options.mem)):
            try:
                admitted = self._admission.admit(status, replace(spec, options=tried), ahead, is_new_submit=False)
                return admitted._replace(notes=status.notes), AdmissionResult(doubt=doubt)
            except SpoolError as error:
                code = Refused.of(error, ReasonCode.BAD_DROP).code
                refusal = Refused(code, f"when the ledger was rebuilt: {error}")
        return unfit, AdmissionResult(refusal)


def _described(entry: FoundJob) -> Status:
    status = Status(
        entry.id, entry.name, entry.outbox.account.name, State.QUEUED, IN_LINE, ReasonCode.QUEUE, drop=entry.name
    )
    if saved := entry.evidence.saved:
        status = status._replace(
            drop=saved.drop, kind=saved.kind, command=saved.command, notes=saved.notes, cwd=saved.cwd
        )
        status = status._replace(updated=saved.updated, renamed_from=saved.renamed_from)
        status = status._replace(git=saved.git, snapshot=saved.snapshot, task_ids=saved.task_ids)
    return status._replace(submitted=(saved and saved.submitted) or timestamp())


def _with_updates(options: Options, saved: Status) -> Options:
    """The options with the values that a saved status has for those that were updated, unless any is not valid."""
    with contextlib.suppress(SpoolError, ValueError, TypeError):
        spelled = Update({key: value_in(saved, key) for key in saved.updated or ()}).spelled()
        values = dict(parse_update(spelled).values)
        if "array" in values:
            numbers = (options.array or "").partition("%")[0]
            values["array"] = (numbers + (spelled["array"] or "") or None) if options.is_sweep else None
        return options._replace(**values)
    return options


def _with_limits(options: Options, request: Request) -> Options:
    with contextlib.suppress(SpoolError):
        return options.overridden_by(parse_options(Options(mem=request.mem, time=request.time).spelled()))
    return options
