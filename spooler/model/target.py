"""Parses the JOB argument of commands, which is an id, the name of a job or of its drop, or either with .TASK."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from spooler.model.errors import SpoolError, quote

if TYPE_CHECKING:
    from spooler.model.status import Status

TICKET_PREFIX = "ticket-"
RECENT = 20  # finished jobs in a listing that does not ask for all

_KEY = r"([1-9][0-9]{0,17})(?:\.(0|[1-9][0-9]{0,8}))?"
_NAMED_TASK = r"(?s)(.+)\.(0|[1-9][0-9]{0,8})"


class NoSuchJob(SpoolError):
    """Raised when a JOB argument names nothing."""


class Key(NamedTuple):
    """Identifies a job, or one task of a sweep. A sweep sorts just before its tasks."""

    id: int
    task: int = -1

    @property
    def is_task(self) -> bool:
        return self.task >= 0

    def __str__(self) -> str:
        return f"{self.id}.{self.task}" if self.is_task else str(self.id)

    def plain(self) -> int | str:
        """Returns the key as JSON has it: a number for a job, and the text ID.TASK for a task."""
        return str(self) if self.is_task else self.id

    @classmethod
    def of(cls, plain: int | str) -> "Key":
        return cls(*map(int, str(plain).split(".")))


def parse_target(text: str) -> Key | str:
    return Key.of(text) if re.fullmatch(_KEY, text) else text.removesuffix("@")


def named_task(text: str) -> tuple[str, int] | None:
    """Returns the name and the number in NAME.TASK. The text means that only if no job has all of it as its name."""
    match = None if re.fullmatch(_KEY, text) else re.fullmatch(_NAMED_TASK, text)
    return (match[1].removesuffix("@"), int(match[2])) if match else None


def find_target(
    text: str, by_key: Callable[[Key], "Status | None"], by_name: Callable[[str], "Status | None"]
) -> "Status":
    """Returns the job, task or drop that a JOB argument names, or raises a SpoolError that says there is none."""
    target = parse_target(text)
    if found := by_key(target) if isinstance(target, Key) else by_name(target):
        return found
    if not (task := named_task(text)) or not (sweep := by_name(task[0])):
        raise _no_such_job(target)
    if not sweep.id:
        raise SpoolError(f"{quote(sweep.name)} has no tasks yet, since it is still in the inbox")
    if found := by_key(Key(sweep.id, task[1])):
        return found
    lack = f"has no task {task[1]}" if sweep.tasks else "is not a sweep"
    raise SpoolError(f"no job is named {quote(target)}, and job {sweep.id} ({sweep.name}) {lack}")


def _no_such_job(target: Key | str) -> NoSuchJob:
    if isinstance(target, str):
        # Slurm writes a task as ID_TASK.
        hint = f"; a task is {target.replace('_', '.')}" if re.fullmatch(r"[1-9]\d*_\d+", target) else ""
        return NoSuchJob(f"no job is named {quote(target)}{hint}")
    return NoSuchJob(f"there is no {'task' if target.is_task else 'job'} {target}")
