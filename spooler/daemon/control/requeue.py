"""Carries out a request to run jobs again under their ids, be they running or ended."""

from collections.abc import Sequence

from spooler.daemon.control.actions import label
from spooler.daemon.control.caller_view import CallerView
from spooler.daemon.control.retry import Retry
from spooler.daemon.control.services import Services
from spooler.daemon.turns import COST_OF_A_CHANGE, in_turns
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.slurm_job import SlurmJob
from spooler.model.states import WAITING, State
from spooler.model.status import Status
from spooler.model.target import Key


async def requeue(jobs: Sequence[Status], caller: CallerView, daemon: Services) -> None:
    """Stops the running jobs, to be queued again, and retries the ended ones. It changes none if one is refused.

    A sweep stands for all of its tasks that have started.
    """
    store, attempts = daemon.context.store, daemon.dispatcher.attempts
    running: list[Key] = []
    current: list[Status] = []
    async for named in in_turns(jobs):
        daemon.dispatcher.recall_leases(named.key)
        current.append(job := store.get(named.key) or named)
        if reason := _obstacle(job):
            raise SpoolError(f"{label(job)} {reason}")
        parts = store.live_tasks(job.id) if job.tasks and job.key in store.live else [job]
        running += [part.key for part in parts if part.state is State.RUNNING]
    async for key in in_turns(running):
        if key in attempts and (reason := attempts[key].why_not_requeued()):
            raise SpoolError(f"job {key} {reason}")
    ended = [job for job in current if job.state.is_final or any(State(state).is_final for state in job.tasks or ())]
    retry = Retry(daemon, Options(), were_named=True, caller=caller, takes_all_tasks=True)
    await retry.carry_out(ended, only_failed=False)
    async for key in in_turns(running, COST_OF_A_CHANGE):
        if attempt := attempts.get(key):
            attempt.requeue(caller.name)
        elif (job_now := store.get(key)) and job_now.state.is_final:  # it has ended meanwhile
            await retry.carry_out([job_now], only_failed=False)


def _obstacle(job: Status) -> str | None:
    if SlurmJob.of(job.slurm).requeue is False:
        return "was submitted with --no-requeue"
    if job.interactive:
        return "is interactive, and cannot be queued again"
    if not job.id or all(state in WAITING for state in job.tasks or [job.state]):
        return "is waiting to start already"
    return None
