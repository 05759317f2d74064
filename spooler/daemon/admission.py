"""What is settled about a job when it is accepted: what it books, and which jobs it follows."""

from dataclasses import replace

from spooler.daemon.books import Books
from spooler.daemon.resources import Resources
from spooler.model.errors import SpoolError
from spooler.model.options import DEFAULT_GRACE, Options
from spooler.model.status import Status
from spooler.model.target import no_such_job, parse_target


class TooLarge(SpoolError):
    """The request could never be met."""


def admit(status: Status, options: Options, resources: Resources, books: Books) -> Status:
    def bind(option: str, jobs: tuple[str, ...]) -> tuple[int, ...]:
        ids = []
        for job in jobs:
            if not (found := books.ledger.find(status.user, parse_target(job))):
                raise SpoolError(f"{option}: {no_such_job(job)}")
            ids.append(found.id)
        return tuple(dict.fromkeys(ids))

    request = resources.resolve(options)
    if reason := resources.misfit(request):
        raise TooLarge(reason)
    return replace(
        status,
        request=request,
        grace=DEFAULT_GRACE if options.grace is None else options.grace,
        priority=options.priority or 0,
        after=bind("after", options.after),
        after_any=bind("after_any", options.after_any),
        retries_left=options.retries or 0,
    )
