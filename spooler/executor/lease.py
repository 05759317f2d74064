"""What the daemon and a launcher tell each other about a lease: a run of a sweep's tasks that one slot may start.

A lease comes with the attempt of an ordinary task, and uses that attempt's record and cgroup. Each time a task
completes plainly, the launcher's side appends a **step**, which says that this task has ended and the next one starts.
So the attempt moves from task to task, and the task at which it stays ends as any other does.

The daemon takes a lease back by appending the **recall** mark. Appends have one order, so both sides agree without
waiting for each other: the steps before the mark count, and a step after it starts nothing.
"""

from __future__ import annotations

import re
import time
from typing import Any, NamedTuple

RECALL = b'\n"recalled"\n'
MOST_TASKS = 200
"""How many tasks a lease may have. Their steps must leave half of ``protocol.MAX_RECORD`` to other lines."""

_STEP = re.compile(rb"\n\[(\d{1,15}),(\d{1,15}),(\d{1,18})\]")


class LeasedTask(NamedTuple):
    """What sets the launch of a leased task apart from that of the lease's first task."""

    number: int
    folder: str
    argv: list[str]
    env: dict[str, str]
    """The variables that have another value."""
    socket_prefix: str
    inputs: str
    """The JSON of its status's ``inputs``."""


class Lease(NamedTuple):
    """The tasks that a launcher may start after the one that it was sent. It travels as ``Launch.lease``."""

    seconds: float
    """No task starts later than this after the first."""
    folder: str
    """That of the first task."""
    tasks: list[Any]
    """The fields of each ``LeasedTask``, in the order in which they are to run."""
    status: str
    """The status.json of a completed task, as a format with the fields of ``status_text``."""
    umask: int
    """The daemon's, for the folders and the status files."""


class Step(NamedTuple):
    """The end of a task that has completed plainly, which is also the start of the next. All are whole numbers."""

    time: int
    """In milliseconds since 1970."""
    cpu: int
    """In milliseconds."""
    peak_mem: int

    def line(self) -> bytes:
        return b"\n[%d,%d,%d]\n" % self


def steps_in(record: bytes) -> list[Step]:
    """Returns the steps that count. The job's owner can write to the record, so there may be more than tasks."""
    return [Step(int(at), int(cpu), int(peak)) for at, cpu, peak in _STEP.findall(record.partition(RECALL)[0])]


def stamp(milliseconds: int) -> str:
    """Spells a step's time as a status does."""
    return "%04d-%02d-%02dT%02d:%02d:%02d.%03dZ" % (*time.gmtime(milliseconds // 1000)[:6], milliseconds % 1000)  # noqa: UP031


def status_text(lease: Lease, task: LeasedTask, started: int, end: Step) -> bytes:
    times = {"started": stamp(started), "ended": stamp(end.time)}
    usage = {"cpu_seconds": end.cpu / 1000, "peak_mem": end.peak_mem}
    return (lease.status % {"task": task.number, "inputs": task.inputs, **times, **usage}).encode()
