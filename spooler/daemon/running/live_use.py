"""Measures what the running jobs use right now, for ``status JOB`` and ``top``, and only when somebody asks."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from spooler.daemon.running.attempt import Attempt
from spooler.daemon.running.attempt_pids import pids_of
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.executor.system import cgroup, procfs
from spooler.host import processes
from spooler.model import api
from spooler.model.target import Key

_SHORTEST_SPAN, _LONGEST_SPAN = 0.25, 5.0
"""The bounds on the time over which a job's CPU use is worked out."""
_PATIENCE = 2.0


class _Reading(NamedTuple):
    """One look at an attempt's processes."""

    at: float
    cpu_seconds: float
    mem: int


class LiveUse:
    """Keeps the last two readings of each attempt. Callers share one measurement, however many ask at once."""

    def __init__(self, dispatcher: Dispatcher, tasks: asyncio.TaskGroup) -> None:
        self._attempts = dispatcher.attempts
        self._tasks = tasks
        self._before: dict[Attempt, _Reading] = {}
        self._latest: dict[Attempt, _Reading] = {}
        self._read_at = -math.inf
        self._measuring: asyncio.Task[None] | None = None

    async def of_all(self) -> list[api.JobUse]:
        """A row for each running job and task, and one for each sweep with the sum of its tasks."""
        await self._refresh()
        now, groups = time.monotonic(), dict[Key, list[Attempt]]()
        for attempt in self._attempts.values():
            if attempt in self._latest and now - self._latest[attempt].at < _LONGEST_SPAN:
                for key in {attempt.key, Key(attempt.key.id)}:
                    groups.setdefault(key, []).append(attempt)
        return [self._sum(key, attempts, now) for key, attempts in groups.items()]

    async def cpu_seconds(self) -> dict[Attempt, float]:
        """The CPU time so far of each attempt for which that is known."""
        await self._refresh()
        oldest = time.monotonic() - _LONGEST_SPAN
        return {attempt: reading.cpu_seconds for attempt, reading in self._latest.items() if reading.at > oldest}

    async def _refresh(self) -> None:
        if not self._measuring or self._measuring.done():
            self._measuring = self._tasks.create_task(self._measure())
        await asyncio.wait([self._measuring], timeout=_PATIENCE)  # reading /proc can hang on a job's filesystem

    async def _measure(self) -> None:
        if (age := time.monotonic() - self._read_at) < _SHORTEST_SPAN:
            return
        with contextlib.suppress(OSError):
            await self._read()
            if age > _LONGEST_SPAN or self._latest.keys() - self._before.keys():
                await asyncio.sleep(_SHORTEST_SPAN)
                await self._read()

    async def _read(self) -> None:
        attempts = [attempt for attempt in self._attempts.values() if attempt.is_measured_here]
        self._before, self._latest = self._latest, await asyncio.to_thread(_readings, attempts)
        self._read_at = time.monotonic()

    def _sum(self, key: Key, attempts: Sequence[Attempt], now: float) -> api.JobUse:
        samples = [sample for attempt in attempts if (sample := attempt.gpu_use.latest(now))]
        loads = [sample.busy for sample in samples if sample.busy is not None]
        rates = [rate for attempt in attempts if (rate := self._cpus(attempt)) is not None]
        return api.JobUse(
            job=str(key),
            cpus=sum(rates) if rates else None,
            mem=sum(self._latest[attempt].mem for attempt in attempts),
            gpu_busy=sum(loads) / len(loads) if loads else None,
            gpu_mem=max((sample.mem for sample in samples if sample.mem is not None), default=None),
        )

    def _cpus(self, attempt: Attempt) -> float | None:
        before, latest = self._before.get(attempt), self._latest[attempt]
        return before and max(0.0, latest.cpu_seconds - before.cpu_seconds) / (latest.at - before.at)


def _readings(attempts: Sequence[Attempt]) -> dict[Attempt, _Reading]:
    found = {}
    for attempt in attempts:
        if group := attempt.cgroup:
            with contextlib.suppress(OSError):
                found[attempt] = _Reading(time.monotonic(), cgroup.cpu_seconds(group), cgroup.memory_in_use(group))
    for attempt, pids in pids_of([attempt for attempt in attempts if not attempt.cgroup]).items():
        found[attempt] = _Reading(time.monotonic(), processes.cpu_seconds_of(pids), procfs.memory_of(pids))
    return found
