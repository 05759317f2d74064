"""Defines ``SpoolCluster``, a dask-jobqueue cluster whose workers are jobs on the spool."""

# mypy: allow-untyped-calls

import asyncio
import contextlib
import fcntl
import math
import os
import pickle
import shutil
import tempfile
import time
from functools import partial
from typing import Any

from spooler.client.spool_client import POLL, SpoolClient
from spooler.client.subscriber import log
from spooler.integrations.dask_job import WorkerJob
from spooler.integrations.dask_tls import TolerantSecurity
from spooler.model.errors import SpoolError
from spooler.model.extras import needs
from spooler.model.layout import find_spool

with needs("dask"):
    import cryptography  # noqa: F401  # Dask asks for it only once a cluster is half made
    import dask.config
    from dask.utils import parse_bytes
    from dask_jobqueue.core import JobQueueCluster
    from distributed import Adaptive, Scheduler, Security
    from distributed.deploy.utils import nprocesses_nthreads
    from tornado.ioloop import PeriodicCallback

__all__ = ["SpoolCluster"]

_LOOPBACK = "127.0.0.1"


class SpoolCluster(JobQueueCluster):
    """A Dask cluster whose scheduler is in this process, and whose workers take their turn in the queue.

        cluster = SpoolCluster(cores=4, memory="8GB")
        cluster.scale(jobs=2)
        client = distributed.Client(cluster)

    ``cores``, ``memory``, ``gpus`` and ``walltime`` are what each job asks for. ``spool`` is a path, as for ``Spool``.
    Other keywords are those of dask-jobqueue. By default the cluster listens on loopback only, and admits only holders
    of its temporary TLS key.
    """

    job_cls = WorkerJob
    scheduler: Any

    def __init__(
        self,
        n_workers: int = 0,
        *,
        cores: int | None = None,
        memory: str | int | None = None,
        gpus: int | None = None,
        walltime: str | None = None,
        spool: str | os.PathLike[str] | None = None,
        security: Security | bool | None = True,
        **keywords: Any,
    ) -> None:
        def setting(name: str, given: Any = None) -> Any:
            given = keywords.pop(name, given)
            section = keywords.get("config_name") or WorkerJob.config_name
            return dask.config.get(f"jobqueue.{section}.{name}", None) if given is None else given

        cores, memory, gpus = setting("cores", cores), setting("memory", memory), setting("gpus", gpus)
        if not cores or not memory:
            raise ValueError('say what each job needs, as in SpoolCluster(cores=4, memory="8GB")')
        # dask-jobqueue knows which workers share a job only if it is given their number.
        processes = setting("processes") or (1 if gpus else nprocesses_nthreads(cores)[0])
        if processes > cores:
            raise ValueError(f"processes = {processes} is more than cores = {cores}; give each at least one")
        scheduler, worker = dict(setting("scheduler_options") or {}), list(setting("worker_extra_args") or [])
        if not (interface := setting("interface")):
            if "interface" not in scheduler:
                scheduler.setdefault("host", _LOOPBACK)
            worker = ["--host", _LOOPBACK, *worker]
        lock_folder = tempfile.mkdtemp(prefix="spooler-dask-")
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(shutil.rmtree, lock_folder, ignore_errors=True)
        lock = os.open(lock_folder, os.O_RDONLY)
        self._cleanup.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            super().__init__(
                n_workers,
                cores=cores,
                memory=memory,
                processes=processes,
                gpus=gpus,
                walltime=setting("walltime", walltime),
                client=SpoolClient(find_spool(os.fspath(spool or "")), partial(log.warning, "%s")),
                lock_folder=lock_folder,
                security=TolerantSecurity.temporary() if security is True else security or None,
                shared_temp_directory=setting("shared_temp_directory") or lock_folder,
                interface=interface,
                scheduler_cls=keywords.pop("scheduler_cls", _scheduler),
                scheduler_options={
                    "dashboard": bool(scheduler.get("dashboard_address")),
                    **scheduler,
                    "dashboard_address": scheduler.get("dashboard_address") or f"{_LOOPBACK}:0",
                },
                worker_extra_args=["--no-dashboard", "--dashboard-address", f"{_LOOPBACK}:0", *worker],
                **keywords,
            )
        except BaseException:
            self._remove_temporary_files()
            raise

    def scale(  # type: ignore[override]
        self, n: int | None = None, jobs: int = 0, memory: str | None = None, cores: int | None = None
    ) -> Any:
        """Grows or shrinks the cluster to ``n`` workers, or to so many jobs, so much memory or so many cores.

        Jobs that failed are replaced. When it shrinks, the jobs that are still waiting are cancelled first.
        """
        each = self._job_kwargs
        wanted = max(
            jobs if n is None else math.ceil(n / each["processes"]),
            math.ceil(parse_bytes(memory or 0) / parse_bytes(each["memory"])),
            math.ceil((cores or 0) / each["cores"]),
        )
        known = self._jobs()
        healthy = [name for name in list(self.worker_spec) if name not in known or not known[name].failure]
        healthy.sort(key=lambda name: not (name in known and known[name].has_connected))
        for name in set(self.worker_spec) - set(healthy[:wanted]):
            self.worker_spec.pop(name, None)
        return super().scale(jobs=wanted)

    def adapt(self, *args: Any, **keywords: Any) -> Any:
        """Scales the cluster with its load, as dask-jobqueue does, but always by whole jobs."""
        if self._job_kwargs["processes"] > 1 and not args:
            keywords = {"Adaptive": _ByWholeJobs, "worker_key": _job_of} | keywords
        return super().adapt(*args, **keywords)

    def new_worker_spec(self) -> Any:
        """Returns the specification of a new job, under a name that has never been used.

        Dask would use a name again, and mistake the job that had it for the new one.
        """
        spec = super().new_worker_spec()
        self._i += 1
        return spec

    async def _start(self) -> None:
        self.periodic_callbacks.setdefault("spool", PeriodicCallback(self._check_jobs, POLL * 1000))
        await super()._start()

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            self._remove_temporary_files()

    def _remove_temporary_files(self) -> None:
        for part in ("ca_file", "cert", "key"):  # dask-jobqueue's files, which complain if they are removed first
            if file := vars(self).pop(f"_job_{part}", None):
                file.close()
        self._cleanup.close()

    async def _correct_state_internal(self) -> None:
        """Retires the workers of the jobs that are to go, before Dask closes those jobs.

        Dask does not find a job's workers by the job's name, and so would lose the results that they hold.
        """
        leaving = self.workers.keys() - set(self.worker_spec)
        names = [worker.name for worker in self.scheduler.workers.values() if self._job_name(worker.name) in leaving]
        if names and self.worker_spec:
            await self.scheduler.retire_workers(names=names)
        await super()._correct_state_internal()

    async def _wait_for_workers(self, n_workers: int = 0, timeout: float | None = None) -> None:
        """Waits as Dask does, but raises once too many jobs have failed for the workers ever to come."""
        waiting = asyncio.ensure_future(super()._wait_for_workers(n_workers, timeout))
        try:
            while not (await asyncio.wait([waiting], timeout=POLL))[0]:
                if failure := self._reason_for_fewer(n_workers):
                    raise SpoolError(*failure.args)
            waiting.result()
        finally:
            waiting.cancel()

    def _update_worker_status(self, op: str, msg: Any) -> None:
        for worker in msg["workers"].values() if op == "add" else ():
            if job := self.workers.get(self._job_name(worker["name"])):
                job.has_connected = True
        super()._update_worker_status(op, msg)

    def _job_name(self, worker: object) -> str:
        return str(worker).rpartition("-")[0] if self._job_kwargs["processes"] > 1 else str(worker)

    def _jobs(self) -> dict[str, WorkerJob]:
        """Returns the jobs that are still wanted, by name."""
        return {name: job for name, job in list(self.workers.items()) if name in self.worker_spec}

    def _check_jobs(self) -> None:
        """Runs on a timer: deals with the jobs that have ended, and fails waiting tasks if no worker can come."""
        for name, job in self._jobs().items():
            if job.failure or not job.has_ended():
                continue
            # A job that failed keeps its place, or adapt would submit another every second.
            if not job.has_connected:
                job.fail(f"did not start: {job.ending()}")
            elif job.has_failed() and not (self._adaptive and self._adaptive.periodic_callback):
                job.fail(f"is gone: {job.ending()}")
            else:
                self.worker_spec.pop(name, None)
                self._correct_state()
        if failure := self._reason_for_fewer(1):
            self._fail_tasks(failure)

    def _reason_for_fewer(self, workers: int) -> SpoolError | None:
        """Returns the failure because of which there will never be so many workers, or None."""
        failures = [job.failure for job in self._jobs().values() if job.failure]
        to_come = (len(self.worker_spec) - len(failures)) * self._job_kwargs["processes"]
        return failures[0] if failures and max(to_come, len(self.scheduler.workers)) < workers else None

    def _fail_tasks(self, failure: SpoolError) -> None:
        """Fails every task that waits for a worker.

        The scheduler does the same at its no-workers-timeout, but that cannot tell a wait in the queue from a failure.
        """
        scheduler, stimulus, error = self.scheduler, f"spool-{time.time()}", pickle.dumps(failure)
        for task in [*scheduler.unrunnable, *scheduler.queued]:
            if task.state in ("no-worker", "queued"):  # an earlier one's failure may have released it
                after = scheduler.transition(task.key, "erred", stimulus, exception=error, cause=task.key)
                scheduler.transitions(after, stimulus)


class _ByWholeJobs(Adaptive):
    """Adaptive scaling that rounds its target up to whole jobs.

    Asked for half a job, Dask would cancel the whole one as it waits, and submit it again, for ever.
    """

    async def safe_target(self) -> int:
        each: int = self.cluster._job_kwargs["processes"]  # type: ignore[attr-defined]
        return math.ceil(await super().safe_target() / each) * each


def _job_of(worker: Any) -> str:
    """Returns the name of a worker's job. It is not a method, since Dask pickles it for the scheduler."""
    return str(worker.name).rpartition("-")[0]


def _scheduler(**options: Any) -> Scheduler:
    """Makes a scheduler whose web server has no pages, unless a dashboard was asked for.

    The server cannot be turned off, and would show tasks and logs to every local user.
    """
    with dask.config.set({} if options["dashboard"] else {"distributed.scheduler.http.routes": []}):
        return Scheduler(**options)
