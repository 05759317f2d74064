"""Works out what to ask for next time, for a job that used far less than it booked.

Advice that is too tight would kill the next job, so every figure gets a margin, and a doubtful one gets no advice.
"""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from spooler.daemon.control.services import Services
from spooler.daemon.turns import in_turns
from spooler.model import api
from spooler.model.options import Options
from spooler.model.signal_option import number_and_seconds
from spooler.model.states import ReasonCode, State
from spooler.model.status import Request, Status, seconds_of
from spooler.model.units import format_duration, format_size, plural

SHORTEST_RUN = 60.0
_MOST_TASKS, _PAGE = 10_000, 200
_MARGIN, _TIME_MARGIN = 1.5, 2.0
_M, _G = 1 << 20, 1 << 30
_LEAST_MEM, _LEAST_GPU_MEM, _LEAST_SAVED, _LEAST_TIME = 256 * _M, _G, 512 * _M, 600
_LEAST_SAMPLED = 0.9
"""The part of a run for which its cards must have been sampled."""
_MOST_BUSY_TO_SHARE = 0.3
_DAEMON_STARTED = time.time()


class Run(NamedTuple):
    """What a job or one task used. None means that there is no measurement to trust."""

    seconds: float
    cpu_seconds: float | None
    mem: int | None
    gpu_busy: float | None = None
    gpu_mem: int | None = None

    @classmethod
    def of(cls, job: Status, has_cgroups: bool) -> "Run":
        assert job.started and job.ended
        usage, seconds = job.usage, max(0.001, seconds_of(job.ended) - seconds_of(job.started))
        # Without cgroups only a running daemon adds up the memory of several processes.
        mem = usage.peak_mem if has_cgroups or seconds_of(job.started) > _DAEMON_STARTED else None
        is_sampled = (usage.gpu_sampled or 0) >= _LEAST_SAMPLED * seconds - 2
        return cls(seconds, usage.cpu_seconds, mem, *((usage.gpu_busy, usage.peak_gpu_mem) if is_sampled else ()))


class _Saving(NamedTuple):
    """One resource: how little of it was used, in words, and the flags that ask for less."""

    used: str
    flags: str


async def advice_for(job: Status, daemon: Services) -> api.Advice:
    """Returns the advice for a job, a task or a sweep. It is empty unless every attempt was a first that completed."""
    context, ledger, none = daemon.context, daemon.context.store.ledger, api.Advice(used=[], flags=[])
    count = sum((job.tasks or {}).values())
    if (
        job.state is not State.COMPLETED
        or job.interactive  # what one session happened to do says nothing of the next
        or job.booking != job.request
        or count > _MOST_TASKS
        or ledger.is_cleaned(job.id)
    ):
        return none
    if not job.started or not job.ended or seconds_of(job.ended) - seconds_of(job.started) < SHORTEST_RUN:
        return none
    options, parts = ledger.spec(job.id).options, [] if job.tasks else [job]
    async for _ in in_turns(range(0, count, _PAGE)):
        parts += ledger.tasks(job.id, parts[-1].key.task + 1 if parts else 0, _PAGE)
    parts = [part for part in parts if part.started or part.reason_code != ReasonCode.NO_CALLS_LEFT]
    # A later attempt may have gone on from a checkpoint, and so says nothing of a whole run.
    if not parts or not all(part.attempt == 1 and part.started and part.ended for part in parts):
        return none
    runs = [Run.of(part, bool(context.job_cgroups.cgroups)) async for part in in_turns(parts)]
    card_size = min((card.size for card in context.resources.capacity().cards), default=0)
    unasked = context.resources.resolve(Options(gpus=job.request.gpus, gpu_mem=job.request.gpu_mem), job)
    return advise(job.request, _asked(job, options, unasked), runs, card_size, options.signal)


def _asked(job: Status, options: Options, unasked: Request) -> set[str]:
    """Returns the options that the user chose, at submit or by an update. ``unasked`` is what the spool would give."""
    updated = set(job.updated or ())
    changed = {key for key in Request._fields if getattr(job.request, key) != getattr(unasked, key)}
    return (options.given().keys() - updated) | (updated & changed)


def advise(
    booked: Request, asked: Collection[str], runs: Sequence[Run], card_size: int = 0, signal: str | None = None
) -> api.Advice:
    """Returns the advice for these runs, by the hungriest. ``asked`` are the options that the user chose."""
    savings = []
    if (longest := max(run.seconds for run in runs)) >= SHORTEST_RUN:
        savings = list(
            _savings(booked, asked, runs, longest, card_size, number_and_seconds(signal)[1] if signal else 0)
        )
    return api.Advice(used=[each.used for each in savings if each.used], flags=[each.flags for each in savings])


def _savings(
    booked: Request, asked: Collection[str], runs: Sequence[Run], longest: float, card_size: int, lead: float
) -> Iterator[_Saving]:
    """``lead`` is how long before its time limit the job gets its signal."""
    busy = _highest([None if run.cpu_seconds is None else run.cpu_seconds / run.seconds for run in runs])
    cpus = booked.cpus if busy is None else max(1, math.ceil(busy * _MARGIN))
    # A mean hides bursts. At worst, all the CPU time came in bursts, which fewer CPUs stretch to this.
    slowest = max(run.seconds + (run.cpu_seconds or 0) * max(0, 1 / cpus - 1 / max(1, booked.cpus)) for run in runs)
    fits = not booked.time or slowest * _MARGIN + lead <= booked.time
    # With others on its card a job runs slower, so only one with time to spare is told to share.
    can_share = not booked.time or longest * _TIME_MARGIN + lead <= booked.time
    cards = _saving_of_cards(booked, runs, card_size if can_share else 0)
    if "cpus" in asked and busy is not None and 2 * cpus <= booked.cpus and fits:
        yield _Saving(f"{busy:.1f} of {plural(booked.cpus, 'CPU')}", f"--cpus {cpus}")
        longest = slowest
    elif "cpus" not in asked and cards and booked.cpus > 1 and (cpus > 1 or not fits):
        yield _Saving("", f"--cpus {booked.cpus}")  # its CPUs came with its cards, and would go too
    peak = _highest([run.mem for run in runs])
    if "mem" in asked and booked.mem and peak and (size := _smaller(peak, booked.mem, _LEAST_MEM)):
        yield _Saving(f"{format_size(peak)} of {format_size(booked.mem)} of memory", f"--mem {size}")
    if cards:
        yield cards
    limit = _round_time(longest * _TIME_MARGIN + lead)
    # Nobody knows how much slower it runs with others on its card.
    if "time" in asked and booked.time and 2 * limit <= booked.time and not cards:
        ran = format_duration(max(run.seconds for run in runs))
        yield _Saving(f"{ran} of {format_duration(booked.time)}", f"--time {format_duration(limit)}")


def _saving_of_cards(booked: Request, runs: Sequence[Run], card_size: int) -> _Saving | None:
    busy, peak = _highest([run.gpu_busy for run in runs]), _highest([run.gpu_mem for run in runs])
    if not booked.gpus or busy is None or peak is None or (busy and not peak):  # then its processes were not seen
        return None
    count = f"--gpus {booked.gpus} " if booked.gpus > 1 else ""
    if booked.gpu_mem:
        size = _smaller(peak, booked.gpu_mem, _LEAST_GPU_MEM)
        used = f"{format_size(peak)} of {format_size(booked.gpu_mem)} of GPU memory"
        return _Saving(used, f"{count}--gpu-mem {size}") if size else None
    if not peak:
        return _Saving(f"none of its {plural(booked.gpus, 'GPU')}" if count else "no GPU", "--gpus 0")
    if busy <= _MOST_BUSY_TO_SHARE and (size := _smaller(peak, card_size, _LEAST_GPU_MEM)):
        return _Saving(f"{busy:.0%} of a GPU's time and {format_size(peak)} of its memory", f"{count}--gpu-mem {size}")
    return None


def _highest(values: Sequence[float | None]) -> float | None:
    """Returns the highest value, or None if any is unknown, since that one may be higher."""
    known = [value for value in values if value is not None]
    return max(known) if len(known) == len(values) else None


def _smaller(peak: float, booked: int, least: int) -> str | None:
    """Returns a round size with a margin over the peak, if that is at most half the booking and worth the change."""
    needed = max(least, peak * _MARGIN)
    step = _G if needed > _G else _LEAST_MEM
    size = math.ceil(needed / step) * step
    is_far_less = 2 * size <= booked and booked - size >= _LEAST_SAVED
    return (f"{size // _G}G" if size >= _G else f"{size // _M}M") if is_far_less else None


def _round_time(seconds: float) -> int:
    step = _LEAST_TIME if seconds <= 3600 else 3600
    return math.ceil(seconds / step) * step
