"""Finds the job or the task that an id on a command line stands for."""

from spooler.client.spool_client import SpoolClient
from spooler.model.slurm_ids import find_task, is_raw_task_id, parse_id
from spooler.model.target import Key


def resolve(client: SpoolClient, text: str) -> Key | None:
    """Takes ``7``, ``7_3`` or a task's raw id, and returns None for other text. The job may not exist."""
    key = parse_id(text)
    if not key or not is_raw_task_id(key):
        return key
    return find_task(key.id, client.listing(everything=False)) or find_task(key.id, client.listing(True)) or key
