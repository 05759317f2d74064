"""Defines the job that a ``SpoolCluster`` submits to get workers."""

# mypy: allow-untyped-calls

import asyncio
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from spooler.client.drops.write import drop_script
from spooler.client.job import Job
from spooler.client.output import EVIDENCE_BYTES, evidence, state_in_words, tails
from spooler.client.spool_client import POLL, SpoolClient
from spooler.client.subscriber import log
from spooler.model.errors import SpoolError, explain, quote
from spooler.model.extras import needs
from spooler.model.options import Options
from spooler.model.status import Status
from spooler.model.text import printable
from spooler.model.units import parse_count, parse_time_limit

with needs("dask"):
    import dask.config
    import dask_jobqueue.core
    from distributed.deploy.spec import ProcessInterface

_GRACE = 5  # at a program's exit Dask gives a cluster 10 s to close
_KILL_TIMEOUT = 60

# dask-jobqueue reads each of these, and has no default of its own for any.
_UNSET = "cores memory processes gpus walltime interface extra env-extra local-directory log-directory"
_DEFAULTS = {
    "name": "dask-worker",
    "python": shlex.quote(sys.executable),
    "shebang": "#!/usr/bin/env bash",
    "death-timeout": 60,
    "worker-command": "distributed.cli.dask_worker",
    "worker-extra-args": [],
    "job-script-prologue": [],
    "job-extra": None,
}
dask.config.update_defaults({"jobqueue": {"spool": dict.fromkeys(_UNSET.split()) | _DEFAULTS}})


class WorkerJob(dask_jobqueue.core.Job):
    """One job of a ``SpoolCluster``: a script that starts Dask workers.

    The cluster keeps ``lock_folder`` locked for as long as it lives. The script waits for that lock in the background,
    and kills the job when it gets it.
    """

    config_name = "spool"

    def __init__(
        self,
        scheduler: str,
        name: str,
        *,
        client: SpoolClient,
        lock_folder: str,
        gpus: int | None,
        walltime: str | None,
        **keywords: Any,
    ) -> None:
        super().__init__(scheduler, shlex.quote(name), **keywords)
        self.name = name
        self.has_connected = False
        self.failure: SpoolError | None = None
        self._client = client
        self._job: Job[Any] | None = None
        self.job_header = "\n".join(f"#SPOOL {line}" for line in self._directives(gpus, walltime))
        # Left to itself, a worker would hold its cores for up to a minute while it calls a scheduler that is gone.
        kill_if_orphaned = (
            f'{{ flock -s 0 && echo "its cluster is gone" >&2 && kill -KILL $$; }} <{shlex.quote(lock_folder)} &'
        )
        self._command_template: str = f"{kill_if_orphaned}\nexec {self._command_template}"

    @property
    def worker_process_memory(self) -> str:
        """The memory of each worker process in exact bytes, where the base class would round it."""
        return f"{self.worker_memory // self.worker_processes}B"

    async def start(self) -> None:
        """Submits the job. An error is kept in ``failure`` and not raised, since Dask would only log it."""
        try:
            status = await asyncio.to_thread(self._submit)
        except (SpoolError, OSError) as error:
            self.fail(f"cannot start: {explain(error)}")
        else:
            self._job = Job(self._client, status)
            self.job_id = str(self._job.id)
        await ProcessInterface.start(self)

    async def close(self) -> None:
        """Kills the job and waits for it to end. It uses no thread, since none can be started at a program's exit."""
        if self._job and not self._job.done():
            try:
                self._job.kill()
            except SpoolError as error:
                log.warning("cannot cancel job %s, which will end by itself with its cluster: %s", self.job_id, error)
            else:
                deadline = time.monotonic() + _KILL_TIMEOUT
                while not self._job.done() and time.monotonic() < deadline:
                    await asyncio.sleep(POLL / 5)
        await ProcessInterface.close(self)

    def has_ended(self) -> bool:
        return bool(self._job and self._job.done())

    def has_failed(self) -> bool:
        """Returns whether the job has ended without completing and without being cancelled."""
        return bool(self._job and self._job.done() and not self._job.cancelled() and self._job.exception())

    def ending(self) -> str:
        """Returns a message that says how the job ended, with the end of its log."""
        try:
            (status,) = self._client.find([str(self.job_id)])
            lines = [line for _, text in tails(self._client, status, EVIDENCE_BYTES) for line in text.splitlines()]
        except (SpoolError, OSError) as error:
            return f"job {self.job_id} has ended: {explain(error)}"
        summary = printable(f"job {status.key} {state_in_words(status)}")
        return "\n".join([summary, *evidence("its log", lines)])

    def fail(self, what: str) -> None:
        """Records and logs why this job gives no workers."""
        self.failure = SpoolError(f"the Dask worker {self.name} {what}")
        log.warning("%s", self.failure)

    def _submit(self) -> Status:
        with self.job_file() as script:
            return self._client.submitted(drop_script(self._client.layout, Options(), Path(script), []))

    def _directives(self, gpus: int | None, walltime: str | None) -> list[str]:
        """Returns the flags for the script's #SPOOL lines."""
        own = {
            "name": self.job_name,
            "cpus": self.worker_cores,
            "mem": f"{self.worker_memory}B",  # a GB is 10^9 bytes to Dask, and 2^30 to the spool
            "gpus": gpus,
            "time": walltime,
            "grace": _GRACE,
            "output": self.log_directory and f"{self.log_directory}/{self.job_name}-{{id}}.log",
        }
        for key, value, parse in (("gpus", gpus, parse_count), ("walltime", walltime, parse_time_limit)):
            try:
                if value is not None:
                    parse(value)
            except ValueError as error:
                raise SpoolError(f"{key} = {quote(value)} {error}") from None
        lines = [f"--{key} {shlex.quote(str(value))}" for key, value in own.items() if value]
        kept = [line for line in lines if not any(skipped in line for skipped in self.job_directives_skip)]
        return [*kept, *self.job_extra_directives]
