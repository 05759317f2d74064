"""Enforces limits by polling: GPU memory always, and memory and processes for jobs that have no cgroup.

These limits lapse while the daemon is down. It also looks for attempts that are stalled.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from functools import partial

from spooler.daemon.resources.capacity import Resources
from spooler.daemon.resources.gpu_inventory import BUSY_POLL, IDLE_POLL
from spooler.daemon.running import stalls
from spooler.daemon.running.attempt import Attempt
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.running.stalls import Stall
from spooler.executor import protocol
from spooler.executor.protocol import Record
from spooler.executor.system import cgroup, procfs
from spooler.host import processes
from spooler.model.status import Status

_SHORTEST_PAUSE, _LONGEST_REST = 0.2, 10.0
_REST_PER_WORK = 30  # keeps polling to about 3% of a core, however many processes there are
_STALLS_EVERY = 5.0
_CARDS_PATIENCE = 2.0
_GPU_GRACE = 5.0  # short, since the card's other jobs lack the memory that this one took


class LimitPoller:
    """Measures the running attempts and the cards at intervals, and stops an attempt that is over a limit."""

    def __init__(self, dispatcher: Dispatcher, resources: Resources) -> None:
        self._dispatcher = dispatcher
        self._resources = resources
        self._cards = resources.cards
        self._look_at_cards = dispatcher.wants_card_check
        self._looked_at_cards = asyncio.Event()

    async def keep_finding_stalls(self) -> None:
        attempts = self._dispatcher.attempts
        pause = 0.0 if attempts else _STALLS_EVERY  # an adopted attempt may have been waiting for a long time
        while await self._dispatcher.has_attempts.wait():
            await asyncio.sleep(pause)
            pause = _STALLS_EVERY
            for attempt, (record, stall) in (await asyncio.to_thread(_stalls, list(attempts.values()))).items():
                if attempts.get(attempt.key) is attempt:
                    before = attempt.running
                    attempt.handle_stall(record, stall)
                    if attempt.running != before:
                        self._dispatcher.wake()

    async def refresh_cards(self) -> None:
        """Waits briefly for a new check of the cards if the last is old. A faulty card can hang the driver."""
        if self._cards.age > BUSY_POLL:
            self._look_at_cards.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CARDS_PATIENCE):
                    await self._looked_at_cards.wait()

    async def check_cards(self) -> None:
        if self._dispatcher.pause is not None:
            await self._cards.close_nvml()
            return
        await self._cards.check(self._jobs_by_pid)
        for key, used in self._cards.use.items():
            attempt = self._dispatcher.attempts.get(key)
            if attempt and used > (attempt.status.request.gpu_mem or used):
                attempt.stop_over_limit(protocol.GPU_MEMORY, used, min(attempt.status.grace, _GPU_GRACE))
        self._dispatcher.wake()

    async def keep_checking_cards(self) -> None:
        try:
            while True:
                await self._look_at_cards.wait(BUSY_POLL if self._dispatcher.needs_cards else IDLE_POLL)
                await self.check_cards()
                self._look_at_cards.clear()
                self._looked_at_cards.set()
                self._looked_at_cards = asyncio.Event()
        finally:
            await self._cards.close_nvml()

    async def keep_measuring_jobs(self) -> None:
        while True:
            await self._dispatcher.has_started.wait()
            await asyncio.sleep(_SHORTEST_PAUSE)
            attempts = self._dispatcher.attempts
            if not (unconfined := [attempt for attempt in attempts.values() if not attempt.cgroup]):
                self._dispatcher.has_started.clear()
                continue
            limits = {attempt: attempt.status.booking.mem for attempt in unconfined}
            cost, measures = await asyncio.to_thread(_measure, limits)
            for attempt, (memory, threads) in measures.items():
                if attempts.get(attempt.key) is attempt:
                    attempt.peak_mem = max(attempt.peak_mem, memory)
                    if memory > (limits[attempt] or memory):
                        attempt.stop_over_limit(protocol.MEMORY, memory, grace=0)
                    elif threads > self._resources.settings.limits_processes:
                        attempt.stop_over_limit(protocol.PROCESSES, threads, grace=0)
            await asyncio.sleep(min(cost * _REST_PER_WORK, _LONGEST_REST))

    async def _jobs_by_pid(self) -> dict[int, Status]:
        jobs = {attempt: attempt.status for attempt in self._dispatcher.attempts.values()}
        found = await asyncio.to_thread(_pids, list(jobs))
        return {pid: jobs[attempt] for attempt, pids in found.items() for pid in pids}


def _pids(attempts: Sequence[Attempt]) -> dict[Attempt, list[int]]:
    found, launchers = {}, {}
    for attempt in attempts:
        with contextlib.suppress(OSError):
            if attempt.cgroup:
                found[attempt] = cgroup.members(attempt.cgroup)
            elif attempt.orphan:
                found[attempt] = attempt.orphan.pids
            elif (launcher := attempt.record.spawned()) and procfs.is_alive(launcher):
                launchers[launcher.pid] = attempt
    descendants = processes.descendants_by_root(launchers) if launchers else {}
    return found | {launchers[pid]: pids for pid, pids in descendants.items()}


def _stalls(attempts: Sequence[Attempt]) -> dict[Attempt, tuple[Record, Stall | None]]:
    def pids_of(attempt: Attempt) -> list[int]:
        return _pids([attempt]).get(attempt, [])

    found = {}
    for attempt in attempts:
        with contextlib.suppress(OSError):
            record = attempt.record.read()
            found[attempt] = record, stalls.find(record, partial(pids_of, attempt))
    return found


def _measure(limits: Mapping[Attempt, int | None]) -> tuple[float, dict[Attempt, tuple[int, int]]]:
    """Returns the CPU time that measuring took, and each attempt's memory and number of threads."""
    began = time.thread_time()
    measures = {}
    for attempt, pids in _pids(list(limits)).items():
        memory = procfs.memory_of(pids)
        if len(pids) > 1 and memory > min(attempt.peak_mem * 1.5, limits[attempt] or memory):
            time.sleep(0.02)  # between vfork and exec a child shows all its parent's memory as its own
            memory = min(memory, procfs.memory_of(pids))
        measures[attempt] = memory, processes.threads_of(pids)
    return time.thread_time() - began, measures
