"""Has the daemon delete the folders of finished jobs."""

import time
from collections.abc import Sequence

from spooler.client.spool_client import SpoolClient, in_batches
from spooler.model import api
from spooler.model.status import Status

_NOTIFYING_TAKES, _PAUSE = 10.0, 0.25


def clean_jobs(client: SpoolClient, jobs: Sequence[Status]) -> tuple[list[Status], list[str]]:
    """Returns the jobs that are gone, and a sentence on each of the others.

    The daemon keeps a job that has a message to send or its ``on_end`` to run. That mostly takes a moment, so it waits.
    """
    removed: list[Status] = []
    passed_over: list[str] = []
    deadline = time.monotonic() + _NOTIFYING_TAKES
    while True:
        batches = in_batches([(job.id, job.ended) for job in jobs])
        answers = [client.send(api.Clean(jobs=batch), patience=None) for batch in batches]
        removed += (job for answer in answers for job in answer.jobs)
        passed_over += (line for answer in answers for line in answer.passed_over)
        notifying = {job_id for answer in answers for job_id in answer.notifying}
        if not (jobs := [job for job in jobs if job.id in notifying]) or time.monotonic() > deadline:
            passed_over += (
                f"job {job.id} still has a message to send or on_end to run; clean it later" for job in jobs
            )
            return removed, list(dict.fromkeys(passed_over))
        time.sleep(_PAUSE)
