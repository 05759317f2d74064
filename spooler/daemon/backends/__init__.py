"""Where a job runs: on this machine, or on a Dask cluster.

The rest of the daemon asks a job's backend, and the scheduler sees only ``Status.booking`` and ``Status.groups``. The
one other place that tells the two apart is an attempt's record, whose first line says whether it is remote.
"""

import asyncio
from collections.abc import Callable, Iterable

from spooler.daemon.backends.dask import DaskBackend
from spooler.daemon.backends.local import Backend
from spooler.daemon.context import Context
from spooler.daemon.scheduling.waits import GroupLimit
from spooler.model.options import Options
from spooler.model.status import Status

__all__ = ["Backend", "Backends"]


class Backends:
    """Chooses each job's backend."""

    def __init__(self, context: Context, tasks: asyncio.TaskGroup, on_change: Callable[[], None]) -> None:
        """``on_change`` is called when ``group_limits`` may give another answer."""
        self._local = Backend(context)
        self._dask = DaskBackend(context, tasks, on_change)

    def of(self, job: Status | Options) -> Backend:
        return self._dask if job.dask else self._local

    def group_limits(self, firsts: Iterable[Status]) -> dict[str, dict[int | str, GroupLimit]]:
        """By user, how many jobs of each ``Status.backend_group`` may run. It is given the first job of each lane."""
        return self._dask.group_limits([job for job in firsts if job.dask])
