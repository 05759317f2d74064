"""What is settled about a job when it is accepted: what it books, and which jobs it follows."""

from dataclasses import replace

from spooler.daemon.books import Books
from spooler.daemon.resources import Resources
from spooler.model.errors import Refused, SpoolError
from spooler.model.options import DEFAULT_GRACE, Options
from spooler.model.status import Status
from spooler.model.target import no_such_job, parse_target
from spooler.model.units import format_duration, plural


def check_room_in_queue(user: str, more: int, resources: Resources, books: Books) -> None:
    most = resources.settings.limits_of(user).queued
    if most is not None and books.waiting[user] + more > most:
        raise Refused("too_many", f"{user} may have {plural(most, 'job')} queued at a time")


def admit(status: Status, options: Options, ahead: int, resources: Resources, books: Books) -> Status:
    """``ahead`` is how many of the user's drops are being accepted just before this one."""

    def bind(option: str, jobs: tuple[str, ...]) -> tuple[int, ...]:
        ids = []
        for job in jobs:
            if not (found := books.ledger.find(status.user, parse_target(job))):
                raise SpoolError(f"{option}: {no_such_job(job)}")
            if found.user != status.user:
                raise SpoolError(f"{option}: job {found.id} is another user's")
            ids.append(found.id)
        return tuple(dict.fromkeys(ids))

    request = resources.resolve(options, status.user)
    if reason := resources.misfit(request, status.user):
        raise Refused("too_large", reason)
    grace = DEFAULT_GRACE if options.grace is None else options.grace
    if resources.settings.shared and grace > (most := resources.settings.limits_of(status.user).max_grace):
        if options.grace:
            raise Refused(
                "too_large", f"asks for a grace of {format_duration(grace)}, and a job may have {format_duration(most)}"
            )
        grace = most
    check_room_in_queue(status.user, ahead + 1, resources, books)
    return replace(
        status,
        request=request,
        grace=grace,
        priority=options.priority or 0,
        after=bind("after", options.after),
        after_any=bind("after_any", options.after_any),
        retries_left=options.retries or 0,
    )
