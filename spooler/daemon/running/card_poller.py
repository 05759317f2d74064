"""Asks NVML about the cards at intervals, and acts on what the jobs use of them. None of it happens under a pause."""

import asyncio
import contextlib
import time

from spooler.daemon.context import Context
from spooler.daemon.running.attempt_pids import pids_of
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.running.idle_gpus import IdleGpus
from spooler.executor import protocol
from spooler.model.status import Status

_OFTEN, _STEADILY, _SELDOM = 1.0, 5.0, 60.0
_YOUNG = 60.0
_STARTING = 1.0
"""For this long, a job that has nothing on its cards is not sampled: their load is still that of the job before."""
_PATIENCE = 2.0
_GPU_GRACE = 5.0  # short, since the card's other jobs lack the memory that this one took


class CardPoller:
    """Keeps the inventory fresh, adds up each job's use, and stops a job that is over its ``gpu_mem``."""

    def __init__(self, context: Context, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._resources = context.resources
        self._cards = context.resources.cards
        self._idle_gpus = IdleGpus(context, dispatcher)
        self._is_wanted = dispatcher.wants_card_check
        self._has_checked = asyncio.Event()

    async def run(self) -> None:
        try:
            while True:
                await self._is_wanted.wait(self._interval())
                await self.check()
                self._is_wanted.clear()
                self._has_checked.set()
                self._has_checked = asyncio.Event()
        finally:
            await self._cards.close_nvml()

    def _interval(self) -> float:
        """Jobs that only have whole cards need fewer looks, once they have run long enough to have had some."""
        ages = [attempt.age for attempt in self._dispatcher.attempts.values() if attempt.status.allocation.gpus]
        if self._dispatcher.needs_cards or any(age < _YOUNG for age in ages):
            return _OFTEN
        return _STEADILY if ages else _SELDOM

    async def refresh(self) -> None:
        """Waits briefly for a new check if the last is old. A faulty card can hang the driver."""
        if self._cards.age > _OFTEN:
            self._is_wanted.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    await self._has_checked.wait()

    async def check(self) -> None:
        if self._dispatcher.pause is not None:
            await self._cards.close_nvml()
            self._idle_gpus.review()
            return
        attempts = {
            key: attempt for key, attempt in self._dispatcher.attempts.items() if attempt.running.allocation.gpus
        }
        with_cards = [attempt.status for attempt in attempts.values()]
        samples = await self._cards.check(self._resources.settings, with_cards, self._jobs_by_pid)
        for key, sample in samples.items():
            if self._dispatcher.attempts.get(key) is (attempt := attempts[key]):
                if sample.mem or attempt.age >= _STARTING:
                    attempt.gpu_use.add(sample, time.monotonic())
                if sample.mem and sample.mem > (attempt.status.request.gpu_mem or sample.mem):
                    attempt.stop_over_limit(protocol.GPU_MEMORY, sample.mem, min(attempt.status.grace, _GPU_GRACE))
        self._idle_gpus.review()
        self._dispatcher.wake()

    async def _jobs_by_pid(self) -> dict[int, Status]:
        jobs = {attempt: attempt.status for attempt in self._dispatcher.attempts.values()}
        found = await asyncio.to_thread(pids_of, list(jobs))
        return {pid: jobs[attempt] for attempt, pids in found.items() for pid in pids}
