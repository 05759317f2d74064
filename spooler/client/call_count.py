"""Tells how far a growing sweep has got. The count of its tasks cannot, since it is always nearly complete."""

from typing import NamedTuple

from spooler.client.spool_client import SpoolClient
from spooler.executor import results
from spooler.executor.system import claims
from spooler.model.status import Status


class CallCount(NamedTuple):
    """How many of a sweep's calls have been claimed by a task, and how many it has."""

    begun: int
    total: int


def call_count(client: SpoolClient, sweep: Status) -> CallCount | None:
    """Returns None for another user's sweep, and for one whose files cannot be read. It unpickles nothing."""
    if client.is_anothers(sweep):
        return None
    try:
        with results.inputs_of(folder := client.folder(sweep).where) as inputs:
            return CallCount(claims.count(folder, inputs.count), inputs.count) if inputs else None
    except (OSError, ValueError, results.NotOwn):
        return None
