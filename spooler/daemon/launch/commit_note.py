"""Notices that a job which runs in its owner's checkout finds another commit there than it was submitted from."""

import contextlib

from spooler.daemon.launch.user_paths import OnWait, UserPaths
from spooler.daemon.store.job_spec import JobSpec
from spooler.host.account import Account
from spooler.model.checkout import head_of, is_commit, short
from spooler.model.errors import SpoolError
from spooler.model.status import Status


def commit_of(root: str) -> str | None:
    return head_of(root).commit


async def notes_on_commit(job: Status, spec: JobSpec, paths: UserPaths, owner: Account, on_wait: OnWait) -> list[str]:
    """Returns a note if the commit has changed since the submit. It only reads the checkout's files."""
    if spec.checkout and job.git and job.git.commit and not job.snapshot:
        with contextlib.suppress(SpoolError):  # the job may well run without the look
            now = await paths.call(owner, on_wait, commit_of, spec.checkout)
            if now != job.git.commit and is_commit(now):
                change = f"from {short(job.git.commit)} at the submit to {short(now)} at the start"
                return [f"the commit of {spec.checkout} changed {change}"]
    return []
