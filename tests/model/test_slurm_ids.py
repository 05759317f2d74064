"""A task's raw id leads back to it, and stays within Slurm's range."""

from contextlib import closing

from spooler.daemon.store.ledger import Ledger
from spooler.daemon.store.task_ids import reserve_task_ids
from spooler.model.layout import Layout
from spooler.model.slurm_ids import TASK_IDS, find_task, raw_id
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.sweep import MAX_TASKS
from spooler.model.target import Key

JOB = Status(430, "fit", "ada", State.RUNNING, "", "", drop="fit")


def test_ids_start_over_at_the_end_of_the_range_and_the_newer_array_then_wins(tmp_path):
    (layout := Layout(tmp_path)).state.mkdir()
    with closing(Ledger(layout)) as ledger:
        arrays = [JOB._replace(id=n, task_ids=reserve_task_ids(ledger, range(5, MAX_TASKS))) for n in (1, 2, 3)]
    ids = [[raw_id(array._replace(task=task)) for task in (5, MAX_TASKS - 1)] for array in arrays]
    assert ids == [[40_000_000, 49_999_994], [49_999_995, 59_999_989], [40_000_000, 49_999_994]]
    found = [find_task(number, arrays) for number in (40_000_001, 49_999_995, 59_999_990)]
    assert found == [Key(3, 6), Key(2, 5), None]
    assert find_task(40_000_001, [arrays[0], arrays[2].public()]) == Key(1, 6)


def test_tasks_of_an_array_from_an_earlier_release_differ_within_the_range():
    ids = {raw_id(JOB._replace(id=job, task=task)) for job in (430, 431) for task in range(1000)}
    assert len(ids) == 2000 and all(number in TASK_IDS for number in ids)
