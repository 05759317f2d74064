"""Kills the jobs of a program that is ending, and so will not be there to take their results."""

from collections.abc import Callable, Sequence
from typing import Any

from spooler.client.job import Job
from spooler.model.errors import SpoolError


def kill_all(jobs: Sequence[Job[Any]], warn: Callable[[str], None]) -> list[Job[Any]]:
    """Kills the jobs that are still live, and returns them, so that the caller can wait until they are gone."""
    killed, left, cause = [], [], None
    for job in sorted(jobs, key=lambda job: job.running()):  # waiting jobs first, or they would start in the freed room
        try:
            if not job.done():
                job.kill()
                killed.append(job)
        except SpoolError as error:
            left.append(str(job.id))
            cause = error
    if left:
        warn(f"some jobs could not be killed ({cause}); run spoolctl kill {' '.join(left)}")
    return killed
