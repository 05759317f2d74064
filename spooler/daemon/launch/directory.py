"""Finds the directory that a job runs in, both for its launch and for its status."""

import os

from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.outbox import Outbox
from spooler.model.directory import Directory
from spooler.model.status import Status, shared_text


def directory_of(job: Status, spec: JobSpec, outbox: Outbox) -> Directory:
    folder, pattern = outbox.boxes.folder(job.name, job.id).where, spec.cwd_pattern
    start = (spec.options.cwd or "").removesuffix(pattern)
    if not start and pattern.startswith("~"):
        start, _, pattern = pattern.partition("/")
    start = os.path.join(folder, outbox.account.expand(start)) if start not in ("", ".") else folder
    return Directory(start, pattern, folder)


def with_directory(job: Status, spec: JobSpec, outbox: Outbox) -> Status:
    """Returns the status of a job or a sweep with its directory."""
    directory = directory_of(job, spec, outbox)
    return job._replace(
        cwd=shared_text(os.path.normpath(directory.of(job.id))),
        task_directory=directory if directory.pattern and spec.options.is_sweep else None,
    )
