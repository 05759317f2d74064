"""Which jobs start now. A pure function: no I/O and no clock."""

from collections.abc import Iterable
from dataclasses import dataclass

from spooler.model.status import Allocation, Request, Status
from spooler.model.units import plural


@dataclass(frozen=True)
class Capacity:
    cpus: int


@dataclass(frozen=True)
class Start:
    job: Status
    allocation: Allocation


@dataclass(frozen=True)
class Wait:
    job: Status
    reason_code: str
    reason: str


def misfit(request: Request, capacity: Capacity) -> str | None:
    """Why a request could not be met even on an idle machine."""
    if request.cpus > capacity.cpus:
        return f"asks for {plural(request.cpus, 'CPU')}, and the spool has {capacity.cpus}"
    return None


def schedule(queue: Iterable[Status], running: Iterable[Status], capacity: Capacity) -> list[Start | Wait]:
    """In order of arrival, up to the first job that must wait. Those behind it are not looked at."""
    taken = {slot for job in running for slot in job.allocation.cpus}
    free = [slot for slot in range(capacity.cpus) if slot not in taken][: max(0, capacity.cpus - len(taken))]
    decisions: list[Start | Wait] = []
    for job in queue:
        cpus = job.request.cpus
        if reason := misfit(job.request, capacity):  # the capacity was lowered after the job was accepted
            decisions.append(Wait(job, "too_large", reason))
        elif cpus <= len(free):
            decisions.append(Start(job, Allocation(cpus=tuple(free[:cpus]))))
            del free[:cpus]
        else:
            decisions.append(Wait(job, "cpus", f"waiting for {plural(cpus, 'CPU')}"))
            break
    return decisions
