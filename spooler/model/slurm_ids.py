"""Maps between a job or a task and the ids by which Slurm's commands and variables know it.

A job's id is its own, and a task is written ``ID_TASK``. Slurm also gives each task a plain number, its **raw id**,
which scripts use as a seed or to name files. The daemon sets a block of those aside for each ``#SBATCH`` array, from a
range above the jobs' ids. As in Slurm, they start over at the end of the range.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from spooler.model.status import Status
from spooler.model.target import Key

TASK_IDS = range(40_000_000, 0x03FF0000)
"""It ends at Slurm's highest id, a little below 2**26."""
_STRIDE = 100_003


class TaskIds(NamedTuple):
    """The fields of ``Status.task_ids``: the raw id of an array's lowest task, and its lowest and highest numbers."""

    first_id: int
    lowest: int
    highest: int


def slurm_id(key: Key) -> str:
    """Returns ``7`` for a job or a whole array, and ``7_3`` for a task."""
    return f"{key.id}_{key.task}" if key.is_task else str(key.id)


def raw_id(job: Status) -> int:
    """Returns ``SLURM_JOB_ID``, which is also ``%j`` and JobIDRaw.

    A task of a sweep that has no block of ids, such as one of ``--param``, gets a number that is only very likely to be
    its own.
    """
    if job.task is None:
        return job.id
    if not job.task_ids:
        return TASK_IDS[-1 - (job.id * _STRIDE + job.task) % len(TASK_IDS)]
    block = TaskIds(*job.task_ids)
    return block.first_id + job.task - block.lowest


def parse_id(text: str) -> Key | None:
    """Parses ``7`` or ``7_3``. If ``is_raw_task_id`` says so of the result, pass it to ``find_task``."""
    match = re.fullmatch(r"0*([1-9][0-9]{0,17})(?:_([0-9]{1,9}))?", text)
    return Key(int(match[1]), int(match[2] or -1)) if match else None


def is_raw_task_id(key: Key) -> bool:
    return not key.is_task and key.id in TASK_IDS


def find_task(number: int, jobs: Iterable[Status]) -> Key | None:
    """Returns the task with this raw id. Of two arrays that have had it, the caller's own wins, and then the newer."""
    found = [
        (not job.is_redacted, Key(job.id, task))
        for job in jobs
        if job.task_ids
        and (block := TaskIds(*job.task_ids)).lowest
        <= (task := block.lowest + number - block.first_id)
        <= block.highest
    ]
    return max(found)[1] if found else None


def possible_tasks(number: int, sweeps: Iterable[Status]) -> Iterator[Key]:
    """Yields, for each sweep with no block of ids, the task that has this raw id if the sweep has such a task."""
    for sweep in sweeps:
        if not sweep.task_ids:
            yield Key(sweep.id, (TASK_IDS[-1] - number - sweep.id * _STRIDE) % len(TASK_IDS))
