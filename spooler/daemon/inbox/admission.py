"""Decides whether a job may be queued, and settles what it books and which jobs it depends on."""

import time
from functools import partial

from spooler.daemon.backends import Backends
from spooler.daemon.context import Context
from spooler.daemon.inbox.url_checks import UrlChecks
from spooler.daemon.launch.job_ulimits import notes_on_ulimits
from spooler.daemon.resources import visible_devices
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.mail import why_no_mail
from spooler.daemon.store.owed import with_notifications
from spooler.daemon.store.task_ids import reserve_task_ids
from spooler.executor import protocol
from spooler.model import interactive
from spooler.model.errors import Refused, SpoolError
from spooler.model.moment import format_moment, seconds_at
from spooler.model.notify import occasions_in
from spooler.model.options import DEFAULT_GRACE, Options
from spooler.model.signal_option import why_never_sent
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, seconds_of, timestamp
from spooler.model.sweep import Shape
from spooler.model.target import find_target
from spooler.model.units import format_duration, plural

_LONG_PAST = 3600.0


class Admission:
    """The checks that a new job must pass. Each raises a SpoolError that says why it does not."""

    def __init__(self, context: Context, backends: Backends) -> None:
        self.url_checks = UrlChecks(context.job_cgroups)
        self._backends = backends
        self._kind = context.kind
        self._store = context.store
        self._resources = context.resources
        self._submits: dict[str, tuple[float, float]] = {}
        """For each user, how many of an hour's submits they had used, and when."""

    def admit(self, job: Status, spec: JobSpec, ahead: int, is_new_submit: bool = True) -> Status:
        """Checks a job, and returns it with what its options ask for.

        ``ahead`` is the number of its owner's jobs that are being queued just before it.
        """
        options = spec.options
        if spec.interactive:
            _check_interactive(job, spec)
        job = job._replace(preemptible=options.preemptible or None, interactive=bool(spec.interactive) or None)
        job = job._replace(slurm=spec.slurm.to_json() if spec.is_for_slurm else None)
        if spec.slurm.exclusive and options.cpus is None and self._backends.of(options).is_measured_here:
            options = options._replace(cpus=self._resources.most_cpus(job.user))
        job = self._with_request(_with_tasks(job, spec), options)
        job = self._with_notifications(_with_snapshot(_with_begin(job, options.begin), spec), spec)
        signal_notes = check_signal(spec, job.request.time)
        grace = self._grace(job.user, options.grace)
        self.check_room_in_queue(job.user, ahead + 1)
        if is_new_submit:
            self._count_submit(job.user)
        job = job._replace(
            notes=(*job.notes, *notes_on_ulimits(spec), *self._notes_on_cards(job, spec), *signal_notes),
            grace=grace,
            priority=options.priority or 0,
            after=self._bind(job.user, "after", options.after),
            after_any=self._bind(job.user, "after_any", options.after_any),
            retries_left=options.retries or 0,
            requeues_left=options.requeue or None,
        )
        if spec.is_for_slurm and job.tasks and not job.task_ids:
            numbers = Shape.of(options.array, options.param, len(spec.lines)).numbers
            job = job._replace(task_ids=list(reserve_task_ids(self._store.ledger, numbers)))
        return job

    def tried(self, job: Status, spec: JobSpec) -> Status:
        """As ``admit``, for a job that is not going to be queued, and so uses none of its owner's submits."""
        job = self.admit(job, spec, ahead=0, is_new_submit=False)
        before = self._submits.get(job.user)
        self._count_submit(job.user)
        self._submits[job.user] = before or (0.0, time.monotonic())
        return job

    def _with_notifications(self, job: Status, spec: JobSpec) -> Status:
        options, mail_on = spec.options, spec.slurm.mail_occasions
        if mail_on and (cause := why_no_mail(self._resources.settings)):
            job, mail_on = job._replace(notes=(*job.notes, f"#SBATCH --mail-type has no effect: {cause}")), ()
        if options.notify and (problem := self.url_checks.problem_with(job.user, options.notify)):
            raise SpoolError(f"notify: {problem}")
        if options.notify_on and not options.notify and occasions_in(options.notify_on):
            job = job._replace(notes=(*job.notes, "notify_on has no effect, since the job has no URL in notify"))
        return with_notifications(job, options, mail_on)

    def with_new_request(self, job: Status, spec: JobSpec, options: Options) -> Status:
        """A waiting job with the resources that these options ask for, under the checks of a submit.

        It may keep or lower a limit above ``max_time``, which an admin gave it in an earlier attempt.
        """
        changed = self._with_request(job, options, granted_time=job.request.time or 0)
        old = [*self._notes_on_cards(job, spec), why_never_sent(spec.options.signal, job.request.time)]
        new = [*self._notes_on_cards(changed, spec), *check_signal(spec, changed.request.time)]
        is_as_before = list(filter(None, old)) == new
        return changed if is_as_before else changed._replace(notes=(*(n for n in job.notes if n not in old), *new))

    def _with_request(self, job: Status, options: Options, granted_time: float = 0) -> Status:
        job = self._backends.of(options).with_request(job, options)
        is_granted = (job.request.time or 0) <= granted_time
        checked = job._replace(request=job.request._replace(time=None)) if is_granted else job
        if reason := self._resources.why_too_large(checked):
            raise Refused(ReasonCode.TOO_LARGE, reason)
        return job

    def _notes_on_cards(self, job: Status, spec: JobSpec) -> list[str]:
        cards = self._resources.capacity().cards if job.booking == job.request else ()  # or it runs on another machine
        warning = self._resources.visible_devices_warning() if job.booking.gpus else None
        note = visible_devices.note_on_jobs(spec, job.request.gpus, () if warning else cards)
        return [text for text in (warning, note) if text]

    def check_room_in_queue(self, user: str, more: int) -> None:
        most = self._resources.settings.limits_of(user).queued
        if most is not None and self._store.waiting[user] + more > most:
            raise Refused(ReasonCode.TOO_MANY, f"{user} may have {plural(most, 'job')} queued at a time")

    def _grace(self, user: str, asked: float | None) -> float:
        grace = DEFAULT_GRACE if asked is None else asked
        if grace <= (most := self._kind.max_grace(self._resources.settings.limits_of(user))):
            return grace
        if asked:
            reason = f"asks for a grace of {format_duration(grace)}, and a job may have {format_duration(most)}"
            raise Refused(ReasonCode.TOO_LARGE, reason)
        return most

    def _count_submit(self, user: str) -> None:
        """Counts a submit against the user's hourly limit, or refuses it.

        A user may use a whole hour's submits at once, and they come back evenly over the hour.
        """
        most, now = self._resources.settings.limits_of(user).submits_per_hour, time.monotonic()
        if most is None:
            return
        used, at = self._submits.get(user, (0.0, now))
        used = max(0.0, used - (now - at) / 3600 * most)
        if used + 1 > most:
            reason = f"{user} may submit {plural(most, 'job')} an hour; a sweep counts as one"
            raise Refused(ReasonCode.TOO_FAST, reason)
        self._submits[user] = used + 1, now

    def _bind(self, user: str, option: str, jobs: tuple[str, ...]) -> tuple[int | str, ...]:
        """Turns the names of dependencies into ids, so that a later job of the same name does not take their place."""
        ids = []
        for job in jobs:
            try:
                found = find_target(job, self._store.ledger.get, partial(self._store.ledger.find, user))
            except SpoolError as error:
                raise SpoolError(f"{option}: {error}") from None
            if found.user != user:
                raise SpoolError(f"{option}: job {found.id} is another user's")
            ids.append(found.key.plain())
        return tuple(dict.fromkeys(ids))


def _check_interactive(job: Status, spec: JobSpec) -> None:
    if spec.interactive not in protocol.INTERACTIVE or job.kind == "function":
        raise SpoolError("the drop is not one that spoolctl run makes")
    interactive.check_options(spec.options)


def _with_begin(status: Status, begin: str | None) -> Status:
    """Fixes the ``begin`` option as of the submit, unless a client has. A date long past may be a slip of the year."""
    if not begin:
        return status
    submitted = seconds_of(status.submitted or timestamp())
    at = seconds_at(begin, submitted)
    notes = [f"its begin time, {format_moment(at)}, had already passed"] if at < submitted - _LONG_PAST else []
    return status._replace(begin=timestamp(at), notes=(*status.notes, *notes))


def _with_snapshot(status: Status, spec: JobSpec) -> Status:
    """Only a client takes a snapshot, since that runs git and reads a user's folders."""
    if spec.options.snapshot and not spec.checkout:
        raise SpoolError("snapshot is for spoolctl submit, which makes the copy; a dropped folder is a copy already")
    return status._replace(snapshot=spec.checkout) if spec.options.snapshot else status


def check_signal(spec: JobSpec, limit: float | None) -> list[str]:
    """Returns a note if the job will not get its ``signal``, and raises if the two options contradict each other.

    Slurm accepts that, so a script for Slurm gets only the note.
    """
    problem = why_never_sent(spec.options.signal, limit)
    if problem and limit and not spec.is_for_slurm:
        raise SpoolError(problem)
    return [problem] if problem else []


def _with_tasks(status: Status, spec: JobSpec) -> Status:
    shape, notes = spec.command.checked_shape(len(spec.lines), is_function=status.kind == "function")
    if shape:
        grows = spec.options.has_auto_chunks and len(shape.numbers) > 1
        tasks = {State.QUEUED.value: 1 if grows else len(shape.numbers)}
        status = status._replace(tasks=tasks, at_once=shape.at_once, growing=grows or None)
    return status._replace(notes=(*status.notes, *notes))
