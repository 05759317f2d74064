"""The backend that runs a job on its owner's Dask cluster, through a relay process on this machine.

The relay itself is in ``executor/dask_relay/``.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from spooler.daemon.backends.dask_probe import Cluster, DaskProbes
from spooler.daemon.backends.local import Backend
from spooler.daemon.context import Context
from spooler.daemon.launch.launcher_pool import LauncherKey
from spooler.daemon.launch.prepare import Prepared
from spooler.daemon.scheduling.waits import GroupLimit, Wait
from spooler.daemon.store.attempt_record import POLL
from spooler.executor import protocol
from spooler.executor.protocol import Launch, Relay, RelayProgress
from spooler.model import threads
from spooler.model.errors import SpoolError, quote
from spooler.model.events import Change, Event
from spooler.model.option_parsers import is_scheduler_file
from spooler.model.options import Options
from spooler.model.states import ReasonCode, State
from spooler.model.status import Request, Status, seconds_of, timestamp
from spooler.model.text import decode, read_start

_MOST_PROGRESS = 300


class DaskBackend(Backend):
    """Runs a job on a Dask worker. Until it has started there, the job is ``running`` with the reason code ``dask``."""

    start = Change(Event.START, ReasonCode.DASK, "on its way to Dask")
    is_measured_here = False
    time_to_finish = protocol.FETCH_TIMEOUT
    why_limit_is_fixed = "runs on Dask, where a job keeps the time limit that it started with"

    def __init__(self, context: Context, tasks: asyncio.TaskGroup, on_change: Callable[[], None]) -> None:
        super().__init__(context)
        self._tasks = tasks
        self._probes = DaskProbes(context, tasks, on_change)

    def with_request(self, job: Status, options: Options) -> Status:
        """Gives a new job its request as written. This machine's defaults and limits do not apply to a cluster."""
        assert options.dask
        if options.gpu_mem:
            raise SpoolError("gpu_mem does not work with dask, which gives out whole GPUs")
        if options.snapshot:
            raise SpoolError("snapshot does not work with dask, since a worker may not see the project")
        if options.preemptible:
            raise SpoolError("preemptible does not work with dask, since no job gives way on a cluster")
        if is_scheduler_file(options.dask) and not options.dask.startswith(("/", "~")):
            raise SpoolError(f"dask = {quote(options.dask)} is a relative path; give the scheduler file's full one")
        return job._replace(request=Request.as_written(options), dask=options.dask)

    def group_limits(self, firsts: Sequence[Status]) -> dict[str, dict[int | str, GroupLimit]]:
        """Lets as many jobs start as their cluster has room for, and none while it does not answer."""
        limits: dict[str, dict[int | str, GroupLimit]] = {}
        for job, cluster in zip(firsts, self._probes.look_for(firsts), strict=True):
            assert job.backend_group
            cause = cluster.trouble or f"no worker of {job.dask} has room for it"
            most = 0 if cluster.trouble else _slots_for(job.request, cluster)
            wait = Wait(ReasonCode.DASK, f"waiting for Dask: {cause}")
            limits.setdefault(job.user, {})[job.backend_group] = GroupLimit(most, wait)
        return limits

    def launch(self, job: Status, options: Options, prepared: Prepared) -> tuple[LauncherKey, Launch]:
        assert job.dask
        launch, folder = prepared.launch, prepared.folder
        folder.relay_progress.unlink(missing_ok=True)  # left by a relay that was killed
        counts = threads.counts_for(prepared.given, max(1, job.request.cpus))
        remote_env = {"PYTHONUNBUFFERED": "1", **counts, **prepared.given, **prepared.own}
        del remote_env["SPOOL_DIR"]
        relay = Relay(
            cluster=job.dask,
            needs=_as_resources(job.request),
            priority=job.priority,
            argv=launch.argv,
            call=launch.call,
            env=remote_env,
            cwd=launch.cwd,
            python=prepared.python,
            is_python_chosen=bool(options.python),
            time=job.request.time,
            bundle=str(prepared.bundle.path),
            accepted=seconds_of(job.submitted or "") + 0.001,
            note=str(folder.relay_progress),
        )
        here = launch._replace(argv=[], call=list(prepared.files), env=prepared.own, cwd=str(folder.path))
        key = LauncherKey.for_functions(prepared.python, prepared.env, ["distributed"])
        return key, here._replace(relay=relay._asdict(), socket_prefix=None)

    def on_running(self, job: Status) -> None:
        self._tasks.create_task(self._poll_progress(job))

    async def _poll_progress(self, attempt: Status) -> None:
        """Copies what the relay is waiting for into the job's reason, until the job has started on a worker."""
        store, outbox = self._context.store, self._context.users[attempt.user].outbox
        while True:
            await asyncio.sleep(POLL)
            job = store.live.get(attempt.key)
            if not job or (job.state, job.reason_code, job.attempt) != (
                State.RUNNING,
                ReasonCode.DASK,
                attempt.attempt,
            ):
                return
            with contextlib.suppress(OSError, SpoolError), outbox.account.acting():
                progress = RelayProgress.parse(decode(read_start(outbox.folder(job).relay_progress, _MOST_PROGRESS)))
                if progress.has_started:
                    reason, fields = f"running on {progress.subject}", {"started": timestamp()}
                    store.apply(job.key, Change(Event.EXPLAIN, ReasonCode.RUNNING, reason, fields=fields))
                elif (reason := f"waiting for {progress.subject}") != job.reason:
                    store.apply(job.key, Change(Event.EXPLAIN, ReasonCode.DASK, reason))


def _as_resources(request: Request) -> dict[str, int]:
    """The request in the names of Dask's worker resources."""
    return {name: n for name, n in (("CPU", request.cpus), ("MEMORY", request.mem), ("GPU", request.gpus)) if n}


def _slots_for(request: Request, cluster: Cluster) -> int:
    """How many jobs with this request to send to a cluster.

    It is one more than fit, so that a cluster which grows with its work sees that there is more.
    """
    declared = {"GPU", *(name for _, has in cluster.workers for name in has)}
    needs = {name: amount for name, amount in _as_resources(request).items() if name in declared}
    return 1 + sum(min([n, *(has.get(name, 0) // needs[name] for name in needs)]) for n, has in cluster.workers)
