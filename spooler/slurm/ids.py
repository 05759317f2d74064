"""Finds the job or the task that an id on a command line stands for."""

import contextlib
import os
from functools import cache

from spooler.client.connection import DaemonDown, send
from spooler.client.spool_client import SpoolClient, in_batches
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.slurm_ids import find_task, is_raw_task_id, parse_id, possible_tasks, slurm_id
from spooler.model.status import Status
from spooler.model.target import Key


def resolve(client: SpoolClient, text: str) -> Key | None:
    """Takes ``7``, ``7_3`` or a task's raw id, and returns None for other text. The job may not exist."""
    key = parse_id(text)
    if not key or not is_raw_task_id(key):
        return key
    return _own_task(key.id) or _search(client, key.id, False) or _search(client, key.id, True) or key


def _own_task(number: int) -> Key | None:
    """Spares a task that names itself a listing of the whole queue."""
    if os.environ.get("SLURM_JOB_ID") != str(number):
        return None
    return parse_id(f"{os.environ.get('SLURM_ARRAY_JOB_ID')}_{os.environ.get('SLURM_ARRAY_TASK_ID')}")


def _search(client: SpoolClient, number: int, everything: bool) -> Key | None:
    sweeps = _sweeps(client, everything)
    found = {*filter(None, [find_task(number, sweeps)])}
    with contextlib.suppress(DaemonDown):
        for batch in in_batches(list(map(str, possible_tasks(number, sweeps)))):
            found |= {task.key for task in send(client.layout, api.Find(jobs=batch, skips_unknown=True)).jobs}
    own = {sweep.id for sweep in sweeps if not sweep.is_redacted}
    if len(found := {key for key in found if key.id in own} or found) > 1:
        raise SpoolError(f"{number} is the raw id of {' and '.join(map(slurm_id, sorted(found)))}; write one of those")
    return next(iter(found), None)


@cache  # a command may name thousands of tasks
def _sweeps(client: SpoolClient, everything: bool) -> list[Status]:
    return [job for job in client.listing(everything) if job.tasks]
