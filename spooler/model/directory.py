"""Works out a job's directory from a ``cwd`` option that may have placeholders, such as ``case{task}``.

A folder may really have braces in its name. So the option is split once, when the job is submitted, into a start that
is taken as it is and a **pattern** that is filled in.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from spooler.model.layout import JobFolder
from spooler.model.placeholders import fill

_IN_BRACES = re.compile(r"(?<!\$)\{[\w-]{0,80}\}")


def pattern_in(cwd: str, is_folder: Callable[[str], bool], here: str | None = None) -> str:
    """Returns the end of ``cwd`` that is to be filled in. It is empty if no placeholder is there.

    The pattern starts after ``here``, the submitter's directory, and after each folder that exists with its braces.
    """
    parts = cwd.split("/")
    start = len(above) if here and parts[: len(above := here.rstrip("/").split("/"))] == above else 0
    for end in range(start + 1, len(parts) + 1):
        if "{" in parts[end - 1]:
            if not is_folder("/".join(parts[:end])):
                break
            start = end
    pattern = "/".join(parts[start:])
    return pattern if _IN_BRACES.search(pattern) else ""


def is_in(pattern: str, name: str) -> bool:
    """Tells whether the pattern has a placeholder for the input ``name``."""
    return fill(pattern, {name: ""}) != pattern


def unknown_in(pattern: str, names: Collection[str]) -> list[str]:
    """Returns the pattern's placeholders that stand for none of ``names``."""
    return list(dict.fromkeys(_IN_BRACES.findall(fill(pattern, dict.fromkeys(names, "-")))))


def placeholder_values(folder: str, job_id: int, task: int | None, inputs: Mapping[str, str] | None) -> dict[str, str]:
    """Returns what each placeholder stands for in a job or a task. For a task, ``folder`` is its sweep's."""
    values = {"id": str(job_id)}
    if task is not None:
        values |= {"task": str(task), "dir": JobFolder(folder).task(task).where, **(inputs or {})}
    return values


class Directory(NamedTuple):
    """Where a job runs, or where the tasks of a sweep do."""

    start: str
    """An absolute path, which is taken as it is."""
    pattern: str
    folder: str
    """The job's own folder."""

    def of(self, job_id: int, task: int | None = None, inputs: Mapping[str, str] | None = None) -> str:
        """Returns the directory of a job or a task. For a whole sweep, the tasks' placeholders stay in it."""
        if not self.pattern:
            return self.start
        return os.path.join(self.start, fill(self.pattern, placeholder_values(self.folder, job_id, task, inputs)))
