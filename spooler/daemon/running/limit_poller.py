"""Enforces the limits on memory and processes by polling, for jobs that have no cgroup.

These limits lapse while the daemon is down. It also looks for attempts that are stalled.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from functools import partial

from spooler.daemon.resources.capacity import Resources
from spooler.daemon.running import stalls
from spooler.daemon.running.attempt import Attempt
from spooler.daemon.running.attempt_pids import pids_of
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.running.stalls import Stall
from spooler.executor import protocol
from spooler.executor.protocol import Record
from spooler.executor.system import procfs
from spooler.host import processes

_SHORTEST_PAUSE, _LONGEST_REST = 0.2, 10.0
_REST_PER_WORK = 30  # keeps polling to about 3% of a core, however many processes there are
_STALLS_EVERY = 5.0


class LimitPoller:
    """Measures the running attempts at intervals, and stops an attempt that is over a limit."""

    def __init__(self, dispatcher: Dispatcher, resources: Resources) -> None:
        self._dispatcher = dispatcher
        self._resources = resources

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


def _stalls(attempts: Sequence[Attempt]) -> dict[Attempt, tuple[Record, Stall | None]]:
    def pids_of_one(attempt: Attempt) -> list[int]:
        return pids_of([attempt]).get(attempt, [])

    found = {}
    for attempt in attempts:
        with contextlib.suppress(OSError):
            record = attempt.record.read()
            found[attempt] = record, stalls.find(record, partial(pids_of_one, attempt))
    return found


def _measure(limits: Mapping[Attempt, int | None]) -> tuple[float, dict[Attempt, tuple[int, int]]]:
    """Returns the CPU time that measuring took, and each attempt's memory and number of threads."""
    began = time.thread_time()
    measures = {}
    for attempt, pids in pids_of(list(limits)).items():
        memory = procfs.memory_of(pids)
        if len(pids) > 1 and memory > min(attempt.peak_mem * 1.5, limits[attempt] or memory):
            time.sleep(0.02)  # between vfork and exec a child shows all its parent's memory as its own
            memory = min(memory, procfs.memory_of(pids))
        measures[attempt] = memory, processes.threads_of(pids)
    return time.thread_time() - began, measures
