"""Waits for jobs and says how they ended, for ``wait`` and ``submit --wait``."""

import sys
import time
from collections.abc import Sequence

from spooler.cli.terminal import is_in_foreground, warn
from spooler.cli.views import plain
from spooler.cli.views.advice import retry_advice, use_advice
from spooler.client.spool_client import SpoolClient
from spooler.model.states import State
from spooler.model.status import Status

NOT_ENDED = 124
"""The exit code of a command that leaves before its job has ended, as timeout(1) has it."""
_MOST_ADVISED = 3  # the longest of the jobs


def wait_and_report(client: SpoolClient, jobs: Sequence[Status], timeout: float | None = None) -> list[Status]:
    """Waits for the jobs for ``timeout`` seconds in all, warns of each that has not completed, and returns them."""
    deadline = None if timeout is None else time.monotonic() + timeout
    if is_in_foreground(sys.stderr):
        from spooler.cli.views.progress import wait_with_progress

        jobs = wait_with_progress(client, jobs, deadline)
    after = []
    for job in jobs:
        left = None if deadline is None else deadline - time.monotonic()
        job = (
            client.refresh(job) if left is not None and left <= 0 and not job.state.is_final else client.wait(job, left)
        )
        if job.state is not State.COMPLETED:
            warn(plain.outcome(job) + retry_advice(client, job))
        after.append(job)
    for job in sorted(after, key=plain.seconds_run, reverse=True)[:_MOST_ADVISED]:
        if advice := use_advice(client, job):
            warn(f"{plain.label(job)} {advice}")
    return after


def exit_code_of(job: Status) -> int:
    """Returns the code that a shell would have for an ended job. It is 0 only if the job completed."""
    if job.state is State.COMPLETED:
        return 0
    return 128 + job.signal if job.signal else job.exit_code or 1
