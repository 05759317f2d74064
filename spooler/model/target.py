"""Parses the JOB argument of commands, which is an id, ID.TASK, or the name of a job or of its drop."""

import re
from typing import NamedTuple

from spooler.model.errors import SpoolError, quote

TICKET_PREFIX = "ticket-"
RECENT = 20  # finished jobs in a listing that does not ask for all

_KEY = re.compile(r"([1-9][0-9]{0,17})(?:\.(0|[1-9][0-9]{0,8}))?")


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
    return Key.of(text) if _KEY.fullmatch(text) else text.removesuffix("@")


def no_such_job(text: str) -> SpoolError:
    if isinstance(target := parse_target(text), str):
        # Slurm writes a task as ID_TASK.
        hint = f"; a task is {target.replace('_', '.')}" if re.fullmatch(r"[1-9]\d*_\d+", target) else ""
        return SpoolError(f"no job is named {quote(target)}{hint}")
    return SpoolError(f"there is no {'task' if target.is_task else 'job'} {target}")
