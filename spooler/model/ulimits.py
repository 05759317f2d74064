"""The limits of a submitter's shell that a job inherits: those on open files and on locked memory."""

import resource
from typing import Any, NamedTuple

UNLIMITED = 2**63 - 1
"""Stands for no limit, so that limits can be compared. Python's own value for that is -1."""


class Ulimits(NamedTuple):
    """The values of ``ulimit -n`` and ``ulimit -l``."""

    open_files: int
    locked_memory: int
    """In bytes."""

    @classmethod
    def soft(cls) -> "Ulimits":
        """The limits that hold for this process."""
        return cls.from_json([resource.getrlimit(limit)[0] for limit in _RESOURCES])

    @classmethod
    def hard(cls) -> "Ulimits":
        """The most that this process, and those that it starts, can raise them to."""
        return cls.from_json([resource.getrlimit(limit)[1] for limit in _RESOURCES])

    @classmethod
    def from_json(cls, values: Any) -> "Ulimits":
        """Raises a TypeError unless they are integers. Values that a later release has added are left out."""
        if any(type(value) is not int for value in values):
            raise TypeError("a limit must be an integer")
        return cls(*(value if 0 <= value < UNLIMITED else UNLIMITED for value in values[: len(cls._fields)]))


_RESOURCES = resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK
