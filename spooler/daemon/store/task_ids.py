"""Sets aside a block of Slurm's raw ids for each ``#SBATCH`` array. ``model/slurm_ids.py`` says what those are."""

from collections.abc import Sequence

from spooler.daemon.store.ledger import Ledger
from spooler.daemon.store.spool_state import NEXT_TASK_ID
from spooler.host.rights import acting_as
from spooler.model.slurm_ids import TASK_IDS, TaskIds


def reserve_task_ids(ledger: Ledger, numbers: Sequence[int]) -> TaskIds:
    """Returns the next block for tasks with these numbers. It is on the disk first, so no crash gives it out twice."""
    size = numbers[-1] - numbers[0] + 1
    with acting_as(None):
        first = ledger.spool_state(NEXT_TASK_ID)
        if type(first) is not int or first not in TASK_IDS or first + size > TASK_IDS.stop:
            first = TASK_IDS.start
        ledger.set_spool_state(NEXT_TASK_ID, first + size)
    return TaskIds(first, numbers[0], numbers[-1])
