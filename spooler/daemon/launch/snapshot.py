"""The daemon's part in the ``snapshot`` option: it tells the launcher where things are, and reports what that did."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from spooler.executor.protocol import Launch, Record, SnapshotLaunch
from spooler.model.events import Change, Event
from spooler.model.layout import Boxes
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status

_LONGEST_LIST = 500


def with_snapshot(
    launch: Launch, job: Status, boxes: Boxes, dependencies: Sequence[str], tasks: Mapping[str, int]
) -> Launch:
    """Returns the launch for a copy. It starts in the job's folder, since the real directory may be gone by now.

    ``tasks`` has how many tasks of the job's sweep are in each state.
    """
    folder = boxes.folder(job.name, job.id)
    plan = SnapshotLaunch(
        folder=folder.where,
        base=boxes.copy_base(job.key),
        cwd=launch.cwd,
        makes_cwd=launch.makes_cwd,
        kept=_of_attempt(folder.kept, job),
        dependencies=[*dependencies],
        task=job.task,
        attempt=job.attempt,
        spares=boxes.spare_copies(job.id) if tasks else "",
        leaves_spare=tasks.get(State.QUEUED, 0) > tasks.get(State.RUNNING, 0),
        replaced=_of_attempt(folder.replaced, job),
    )
    return launch._replace(snapshot=plan, cwd=folder.where, makes_cwd=False)


def _of_attempt(folder: Path, job: Status) -> str:
    return f"{folder}/{'' if job.task is None else f'task-{job.task}-'}attempt-{job.attempt}"


def unless_undelivered(ending: Change, job: Status, record: Record) -> Change:
    """Turns a success into a failure if the job's files are not in its project, so that no job goes on without them."""
    if not job.snapshot or ending.event is not Event.COMPLETE or (record.delivery and not record.delivery.fault):
        return ending
    cause = record.delivery.fault[:_LONGEST_LIST] if record.delivery else "the move was cut short"
    reason = f"it exited with code 0, but its files did not all reach the project: {cause}"
    return ending._replace(event=Event.FAIL, code=ReasonCode.NOT_DELIVERED, reason=reason)


def notes_on_delivery(job: Status, record: Record, boxes: Boxes) -> list[str]:
    """Says where the files are that an attempt wrote in its copy."""
    if not job.snapshot or (record.boot and not record.started):
        return []
    if not record.delivery:
        return [f"what it wrote was not moved to the project; look in {boxes.copy_base(job.key)}{job.snapshot}"]
    moved, kept, replaced, _ = (text[:_LONGEST_LIST] for text in record.delivery)
    folder = boxes.folder(job.name, job.id)
    notes = [
        moved and f"moved to {job.snapshot}: {moved}",
        kept and f"its version of {kept} could not go to the project, and is in {_of_attempt(folder.kept, job)}",
        replaced and f"it replaced {replaced}; what was there is in {_of_attempt(folder.replaced, job)}",
    ]
    return list(filter(None, notes))


def notes_for_sweep(task: Status, record: Record, boxes: Boxes) -> tuple[str, ...]:
    """Says the same of a task for its sweep, in words that all such tasks share."""
    if task.task is None or not notes_on_delivery(task, record, boxes):
        return ()
    if not record.delivery:
        return (f"what some tasks wrote was not moved to the project; look in {boxes.copies}",)
    kept = boxes.folder(task.name, task.id).kept
    return (f"some of the tasks' files could not go to the project, and are in {kept}",) if record.delivery.kept else ()
