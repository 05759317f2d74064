"""What is settled about a job when it is accepted: what it books, and which jobs it follows."""

import time

from spooler.daemon.resources.capacity import Resources
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.jobs import JobStore
from spooler.model.errors import Refused, SpoolError, quote
from spooler.model.option_parsers import is_scheduler_file
from spooler.model.options import DEFAULT_GRACE, Options
from spooler.model.placeholders import fill_command, uses
from spooler.model.states import State
from spooler.model.status import Request, Status
from spooler.model.sweep import BUILT_IN, EACH, Shape, variable_of
from spooler.model.target import no_such_job, parse_target
from spooler.model.units import format_duration, plural


def check_room_in_queue(user: str, more: int, resources: Resources, store: JobStore) -> None:
    most = resources.settings.limits_of(user).queued
    if most is not None and store.waiting[user] + more > most:
        raise Refused("too_many", f"{user} may have {plural(most, 'job')} queued at a time")


class SubmitRateLimit:
    """One user's submits. They may use a whole hour's at once, and those come back evenly."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._used, self._at = 0.0, time.monotonic()

    def count(self, user: str) -> None:
        most, now = self._resources.settings.limits_of(user).submits_per_hour, time.monotonic()
        self._used, self._at = max(0.0, self._used - (now - self._at) / 3600 * most), now
        if self._used + 1 > most:
            raise Refused("too_fast", f"{user} may submit {plural(most, 'job')} an hour; a sweep counts as one")
        self._used += 1


def asked_for(options: Options) -> Request:
    """As it is written, without this machine's defaults."""
    cpus = 1 if options.cpus is None else options.cpus
    return Request(cpus, options.mem, options.gpus or int(bool(options.gpu_mem)), options.time, options.gpu_mem)


def admit(
    status: Status,
    spec: JobSpec,
    ahead: int,
    resources: Resources,
    store: JobStore,
    rate_limit: SubmitRateLimit | None = None,
) -> Status:
    """``ahead`` is how many of the user's drops are being accepted just before this one."""
    options = spec.options

    def bind(option: str, jobs: tuple[str, ...]) -> tuple[int | str, ...]:
        ids = []
        for job in jobs:
            if not (found := store.ledger.find(status.user, parse_target(job))):
                raise SpoolError(f"{option}: {no_such_job(job)}")
            if found.user != status.user:
                raise SpoolError(f"{option}: job {found.id} is another user's")
            ids.append(found.key.plain())
        return tuple(dict.fromkeys(ids))

    status = _with_tasks(status, spec)
    if options.dask:
        status = _for_dask(status, options)
    else:
        status = status._replace(request=resources.resolve(options, status.user))
    if reason := resources.why_too_large(status.booking, status.user):
        raise Refused("too_large", reason)
    grace = DEFAULT_GRACE if options.grace is None else options.grace
    if resources.settings.shared and grace > (most := resources.settings.limits_of(status.user).max_grace):
        if options.grace:
            raise Refused(
                "too_large", f"asks for a grace of {format_duration(grace)}, and a job may have {format_duration(most)}"
            )
        grace = most
    check_room_in_queue(status.user, ahead + 1, resources, store)
    if rate_limit:
        rate_limit.count(status.user)
    return status._replace(
        grace=grace,
        priority=options.priority or 0,
        after=bind("after", options.after),
        after_any=bind("after_any", options.after_any),
        retries_left=options.retries or 0,
    )


def _for_dask(status: Status, options: Options) -> Status:
    """What it asks for is the cluster's to give, so this machine's defaults and limits do not apply."""
    assert options.dask
    if options.gpu_mem:
        raise SpoolError("gpu_mem does not work with dask, which gives out whole GPUs")
    if is_scheduler_file(options.dask) and not options.dask.startswith(("/", "~")):
        raise SpoolError(f"dask = {quote(options.dask)} is a relative path; give the scheduler file's full one")
    return status._replace(request=asked_for(options), dask=options.dask)


def _with_tasks(status: Status, spec: JobSpec) -> Status:
    options, is_function = spec.options, status.kind == "function"
    if name := options.inapplicable(is_function):
        way_out = "commands and scripts; use spool.sweep" if is_function else "Python functions, not commands"
        raise SpoolError(f"{name} is for {way_out}")
    if not options.is_sweep:
        return status
    shape = Shape.of(options.array, options.param, len(spec.lines))
    words = spec.words()
    if options.each and not uses([*words, *options.env.values()], EACH):
        raise SpoolError("a task's line cannot be added to the end of this command; write {} where it goes")
    notes = [
        f"{{{name}}} is not in the command; a task has it as ${variable_of(name)}"
        for name in options.param
        if not uses([*words, *options.env.values()], name) and not spec.script
    ]
    fill_command(words, dict.fromkeys((*BUILT_IN, *options.param, *[EACH] * bool(spec.lines)), ""))  # may refuse it
    tasks = {State.QUEUED.value: len(shape.numbers)}
    return status._replace(tasks=tasks, at_once=shape.at_once, notes=(*status.notes, *notes))
