"""Fills the placeholders into the paths of a job's ``output`` and ``error`` files."""

import os
import re
from collections.abc import Mapping

from spooler.model.directory import placeholder_values
from spooler.model.layout import JobFolder
from spooler.model.placeholders import fill
from spooler.model.slurm_ids import raw_id
from spooler.model.slurm_job import SlurmJob
from spooler.model.status import Status

_FROM_SLURM = re.compile(r"\{(id|task|raw_id):0([0-9]{1,2})\}")


def fill_log_path(pattern: str, job: Status, values: Mapping[str, str]) -> str:
    """Besides the usual placeholders, it knows those that Slurm's patterns become: ``%4j`` is ``{raw_id:04}``."""
    numbers = {"id": job.id, "task": job.task, "raw_id": raw_id(job) if not job.tasks else None}

    def padded(match: re.Match[str]) -> str:
        return match[0] if numbers[match[1]] is None else str(numbers[match[1]]).zfill(int(match[2]))

    return fill(_FROM_SLURM.sub(padded, pattern), values)


def log_files(job: Status, whole: JobFolder) -> tuple[str, str]:
    """Returns the files that take the stdout and the stderr of one of the caller's own jobs or tasks.

    ``whole`` is the job's folder, which for a task is its sweep's.
    """
    slurm, folder = SlurmJob.of(job.slurm), whole if job.task is None else whole.task(job.task)
    values = placeholder_values(whole.where, job.id, job.task, job.inputs)
    output, error = (
        pattern
        and os.path.normpath(os.path.join(job.cwd or "", fill_log_path(os.path.expanduser(pattern), job, values)))
        for pattern in (slurm.output, slurm.error)
    )
    return output or str(folder.stdout), error or output or str(folder.stderr)
