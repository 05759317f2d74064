"""Finds out whether the Dask clusters that queued jobs name can be reached, and what workers they have.

The daemon opens no connection itself. A probe process does, as the user, and what it reports affects only that user's
own jobs.
"""

import asyncio
import contextlib
import json
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from spooler.daemon.context import Context
from spooler.daemon.launch.prepare import surroundings
from spooler.executor.paths import BOOT
from spooler.host import helper
from spooler.model.status import Status

_KEPT_FOR = 30.0
_AGAIN_AFTER = 5.0
_MOST_EACH = 16


class Cluster(NamedTuple):
    """What is known of a Dask cluster."""

    trouble: str | None = "it has not answered yet"
    workers: tuple[tuple[int, Mapping[str, int]], ...] = ()
    """The threads and the resources of each worker."""


class DaskProbes:
    """Keeps one probe process for each cluster that a user's queued jobs name."""

    def __init__(self, context: Context, tasks: asyncio.TaskGroup, on_change: Callable[[], None]) -> None:
        self._context = context
        self._tasks = tasks
        self._on_change = on_change
        self._clusters: dict[str, dict[str, Cluster]] = {}
        self._wanted: set[tuple[str, str]] = set()

    def look_for(self, jobs: Sequence[Status]) -> list[Cluster]:
        """What is known of each of these jobs' clusters. Probes start as needed, and the others end in a while."""
        self._wanted = set()
        for job in jobs:
            assert job.dask
            self._wanted.add((job.user, job.dask))
            known = self._clusters.setdefault(job.user, {})
            if job.dask not in known and len(known) < _MOST_EACH and not self._context.users[job.user].barred:
                known[job.dask] = Cluster()
                self._tasks.create_task(self._probe(job, job.dask))
        return [self._clusters[job.user].get(job.dask or "", Cluster()) for job in jobs]

    async def _probe(self, job: Status, cluster: str) -> None:
        try:
            with contextlib.suppress(Exception):  # whatever the user's process says must not stop the daemon
                await self._listen(job, cluster)
                return
            # The probe cannot run. A job's own relay will say why, or do without it.
            self._clusters[job.user][cluster] = Cluster(trouble=None)
            self._on_change()
            await asyncio.sleep(_AGAIN_AFTER)
        finally:
            del self._clusters[job.user][cluster]
            self._on_change()

    async def _listen(self, job: Status, cluster: str) -> None:
        context, user = self._context, self._context.users[job.user]
        spec = context.store.ledger.spec(job.id)

        def on_wait(reason: str) -> None:
            self._clusters[job.user][cluster] = Cluster(reason)
            self._on_change()

        # Each job has paths of its own, so after a while the others may go on without a probe.
        async with asyncio.timeout(_KEPT_FOR):
            setup = await context.logins.for_job(job, spec, user.outbox, on_wait)
        _, python, env = surroundings(job, spec, setup, user.outbox)
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 20)
        process = None
        try:
            with theirs:
                quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
                join_cgroups = context.job_cgroups.joiner_for(user.account)
                process = user.account.start(
                    [python, BOOT, "--probe", cluster], env, join_cgroups, stdin=theirs, **quiet
                )
            wanted_at = time.monotonic()
            while time.monotonic() < wanted_at + _KEPT_FOR:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_AGAIN_AFTER):
                        self._clusters[job.user][cluster] = _parsed(await reader.readline())
                    self._on_change()
                    await asyncio.sleep(0.2)  # the user's interpreter may print without end
                if (job.user, cluster) in self._wanted:
                    wanted_at = time.monotonic()
        finally:
            writer.close()
            if process:
                process.kill()
                helper.reap(process)


def _parsed(line: bytes) -> Cluster:
    found = json.loads(line)
    if "trouble" in found:
        return Cluster(str(found["trouble"])[:300])
    workers = ((int(threads), {str(name): int(n) for name, n in has.items()}) for threads, has in found["workers"])
    return Cluster(None, tuple(workers)[:1000])
