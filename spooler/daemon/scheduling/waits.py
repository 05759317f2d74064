"""The reasons that the scheduler gives for a job's wait, and the limits that come with a reason of their own."""

from typing import NamedTuple

from spooler.daemon.scheduling.bookings import MAX_WITHOUT_CPUS, Capacity, why_unavailable
from spooler.host.gpus import Card
from spooler.model.states import ReasonCode
from spooler.model.status import Request
from spooler.model.units import format_size, plural


class Wait(NamedTuple):
    """Why a queued job does not start."""

    code: ReasonCode
    reason: str


class Window(NamedTuple):
    """A time for maintenance, in which no job may run, and what the jobs that could run into it are told."""

    start: float
    end: float
    """It is infinite if the window lasts until someone resumes the spool."""
    wait: Wait


class GroupLimit(NamedTuple):
    """How many jobs of one of ``Status.groups`` may run at once, and what the others are told."""

    most: int
    wait: Wait


def _outside_use(card: Card) -> str | None:
    """It is rounded up to a power of two, or the reason of every waiting job would be rewritten at each look."""
    if not card.outside_mem:
        return None
    return (
        f"up to {format_size(1 << (card.outside_mem - 1).bit_length())} of GPU {card.index} is used outside the queue"
    )


def shortage(resource: ReasonCode, request: Request, capacity: Capacity) -> Wait:
    if resource == ReasonCode.GPUS:
        causes = (why_unavailable(card) or (request.gpu_mem and _outside_use(card)) for card in capacity.cards)
        return Wait(resource, "; ".join([f"waiting for {request.cards_in_words}", *map(str, filter(None, causes))]))
    if resource == ReasonCode.MEM:
        return Wait(resource, f"waiting for {format_size(request.mem or 0)} of memory")
    if resource == ReasonCode.CPUS:
        return Wait(resource, f"waiting for {plural(request.cpus, 'CPU')}")
    return Wait(resource, f"waiting at the limit of {MAX_WITHOUT_CPUS} running jobs that book no CPU")
