"""The self-test's checks of GPUs: which cards a job sees through CUDA, and whether ``gpu_mem`` holds.

The daemon knows the cards through NVML, and jobs use them through CUDA. The two can number them differently, so cards
are compared by UUID. Only cards that are free are tried, each for a few seconds.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from spooler.client.self_test import probe
from spooler.client.self_test.jobs import Job, M, Runner
from spooler.client.self_test.probe import Probe
from spooler.client.self_test.results import Failed, NotTried, Outcome, Result, result_of
from spooler.model import api
from spooler.model.states import ReasonCode, State
from spooler.model.units import format_size, plural

_MEM_TO_LIST, _MEM_FOR_CONTEXT = 512 * M, 1024 * M
# Each job also has a context, of 300 to 600M. What the modest job books and does not use covers the greedy one's
# overrun, so that no other job on the card goes short, even if the overrun is not stopped.
_MODEST_BOOKS, _MODEST_TAKES = 2048 * M, 16 * M
_GREEDY_BOOKS, _GREEDY_TAKES = 1024 * M, 1088 * M
_STOP_PATIENCE = 10.0


class _View(NamedTuple):
    """The cards that CUDA showed to one process."""

    uuids: list[str]
    error: str | None
    """Why CUDA did not start, unless that was for lack of a card."""


def check_all(runner: Runner) -> Iterator[Result]:
    if not (cards := runner.load().cards):
        yield Result("gpus", Outcome.NOT_TRIED, "the spool has no GPU")
        return
    checks = _CardChecks(runner, cards)
    yield from checks.each_card()
    yield result_of("2 GPUs", checks.two_cards)
    yield result_of("no GPU", checks.no_card)
    yield result_of("other GPUs", checks.other_cards)
    yield result_of("gpu_mem", partial(_gpu_mem, runner))


class _CardChecks:
    """Checks which cards jobs see. The later checks use what the earlier ones' jobs have reported."""

    def __init__(self, runner: Runner, cards: Sequence[api.CardLoad]) -> None:
        self._runner = runner
        self._cards = cards
        free, cap = sum(not card.jobs and not card.note for card in cards), runner.caps.gpus
        self._most_cards = free if cap is None else min(free, cap)
        self._reported: list[Job] = []
        self._cuda_works: bool | None = None
        """Whether CUDA has shown a card to any job. It is None until a job with a card has asked."""

    def each_card(self) -> list[Result]:
        """Runs a job on every free card. A job cannot choose its card, so each keeps its own until all have one."""
        jobs: dict[int, Job] = {}
        why_no_more = "it was not free"
        if self._most_cards == self._runner.caps.gpus:
            why_no_more = f"this user may have {plural(self._most_cards, 'GPU')} at a time"
        with contextlib.ExitStack() as stack:
            try:
                for _ in range(self._most_cards):
                    job = stack.enter_context(self._job(gpus=1))
                    jobs[job.status.allocation.gpus[0]] = job
            except NotTried as error:
                why_no_more = str(error)

            def check(card: api.CardLoad) -> str:
                if card.index not in jobs:
                    raise NotTried(card.note or (f"job {card.jobs[0]} has it" if card.jobs else why_no_more))
                return f"a job that was given it saw only {self._check_sees_its_own(jobs[card.index])}"

            return [result_of(f"GPU {card.index}", partial(check, card)) for card in self._cards]

    def two_cards(self) -> str:
        if len(self._cards) < 2:
            raise NotTried("the spool has only one GPU")
        if self._most_cards < 2:
            raise NotTried("this user cannot have two GPUs now")
        with self._job(gpus=2) as job:
            seen = self._check_sees_its_own(job)
        return f"a job that was given GPUs {' and '.join(map(str, job.status.allocation.gpus))} saw only {seen}"

    def no_card(self) -> str:
        with self._job(gpus=0) as job:
            view = self._view(job)
        if view.uuids:
            raise Failed(f"a job that was given no GPU saw {_listed(view.uuids)}")
        if self._cuda_works is False or (view.error and not self._cuda_works):
            raise NotTried("CUDA showed no card to any job, so it proves nothing that this one saw none")
        return "a job that was given no GPU saw none" + (f" ({view.error})" if view.error else "")

    def other_cards(self) -> str:
        """Checks that the device rule holds, by what the jobs saw without CUDA_VISIBLE_DEVICES."""
        if not self._runner.enforcement.denies_devices:
            raise NotTried("as doctor says, a job can override CUDA_VISIBLE_DEVICES here")
        for job in self._reported:
            if gained := [uuid for uuid in _View(*job.seen["unset"]).uuids if uuid not in _given(job)]:
                has = plural(job.status.request.gpus, "GPU")
                raise Failed(f"a job with {has} unset CUDA_VISIBLE_DEVICES, and then saw {_listed(gained)}")
        if not any(_View(*job.seen["unset"]).uuids for job in self._reported):
            raise NotTried("it needs a job that CUDA shows a card to, and there was none")
        return f"{plural(len(self._reported), 'job')} unset CUDA_VISIBLE_DEVICES, and none gained a card"

    def _job(self, gpus: int) -> contextlib.AbstractContextManager[Job]:
        return self._runner.job(Probe.CARDS, int(self._runner.enforcement.denies_devices), gpus=gpus, mem=_MEM_TO_LIST)

    def _view(self, job: Job) -> _View:
        view = _View(*self._runner.report_of(job, "cards"))
        self._reported.append(job)
        return view

    def _check_sees_its_own(self, job: Job) -> str:
        """Returns the UUIDs that the job saw."""
        view, given = self._view(job), _given(job)
        self._cuda_works = self._cuda_works or bool(view.uuids)
        if view.error:
            raise Failed(f"CUDA did not start in a job with {plural(job.status.request.gpus, 'GPU')}: {view.error}")
        if not given and len(view.uuids) == job.status.request.gpus:
            raise NotTried(f"a job saw {_listed(view.uuids)}, but without NVML the daemon has no UUID to compare")
        if not given or sorted(view.uuids) != sorted(given):
            named = _listed(given) if given else plural(job.status.request.gpus, "GPU")
            raise Failed(f"a job that was given {named} saw {_listed(view.uuids)}")
        return _listed(view.uuids)


def _given(job: Job) -> list[str]:
    """The UUIDs of the job's cards. Without NVML the daemon has none, and gives their numbers instead."""
    return [uuid for uuid in job.seen["given"].split(",") if uuid and not uuid.isdecimal()]


def _listed(uuids: Sequence[str]) -> str:
    return ", ".join(uuids) or "no card"


def _gpu_mem(runner: Runner) -> str:
    _need_polling(runner)
    with runner.job(Probe.GPU_MEM, _MODEST_TAKES, gpu_mem=_MODEST_BOOKS, mem=_MEM_FOR_CONTEXT) as modest:
        _allocate(runner, modest)
        _check_still_runs(runner, modest)
        with runner.job(Probe.GPU_MEM, _GREEDY_TAKES, gpu_mem=_GREEDY_BOOKS, mem=_MEM_FOR_CONTEXT) as greedy:
            _need_safe_card(runner, greedy, modest)
            _allocate(runner, greedy)
            runner.wait(greedy, patience=_STOP_PATIENCE)
        overrun = f"a job that booked {format_size(_GREEDY_BOOKS)} and allocated {format_size(_GREEDY_TAKES)}"
        if greedy.status.state is State.RUNNING and "allocated" in greedy.seen:
            _need_polling(runner)  # the spool may have been paused meanwhile
            raise Failed(f"{overrun} was not stopped")
        if greedy.status.reason_code != ReasonCode.GPU_MEM:
            raise greedy.surprise()
        _check_still_runs(runner, modest)
    return f"{overrun} was stopped ({greedy.status.reason}); one within its {format_size(_MODEST_BOOKS)} ran on"


def _need_polling(runner: Runner) -> None:
    if not runner.current_enforcement().polls_cards:
        raise NotTried("as doctor says, the daemon does not poll the cards now")


def _need_safe_card(runner: Runner, greedy: Job, modest: Job) -> None:
    if greedy.status.allocation.gpus == modest.status.allocation.gpus:
        return
    for card in runner.load().cards:
        if card.index in greedy.status.allocation.gpus and len(card.jobs) > 1:
            raise NotTried(f"an overrun on GPU {card.index} could take memory that another job has booked")


def _allocate(runner: Runner, job: Job) -> None:
    """Tells a job to allocate, and waits until it has, or has ended."""
    runner.report_of(job, "is_ready")
    (runner.client.folder(job.status).path / probe.GO_FILE).touch()
    runner.wait(job, "allocated", "cuda_error")
    if error := job.seen.get("cuda_error"):
        raise Failed(f"a job that booked {format_size(job.status.request.gpu_mem or 0)} could not use it: {error}")


def _check_still_runs(runner: Runner, modest: Job) -> None:
    runner.refresh(modest)
    if modest.status.reason_code == ReasonCode.GPU_MEM:
        raise Failed(f"a job that allocated only {format_size(_MODEST_TAKES)} was stopped: {modest.status.reason}")
    if modest.status.state is not State.RUNNING or "allocated" not in modest.seen:
        raise modest.surprise()
