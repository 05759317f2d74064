"""What the daemon and a notifier tell each other.

A **notification** is a message that a job's owner is owed, or a run of the job's ``on_end`` command. A **notifier** is
the process of the owner's that carries it out. It reads a ``NotifierRequest`` from its stdin, and appends JSON lines to
its stdout, which is its **record**. Those lines add up to a ``Progress``.
"""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from spooler.model.states import FAILURES, ReasonCode, State
from spooler.model.status import Status

ON_END = "on_end"
"""The kind of a notification that runs the command. The kind of a message is its ``Occasion``."""
MOST_LISTED = 15
"""How many jobs a summary names."""

_LONGEST_CAUSE = 300


def is_failure(job: Status) -> bool:
    """Whether a job has ended without completing, and not because its owner killed it."""
    if job.state is State.CANCELLED:
        return bool(job.locked_by) or job.reason_code not in (ReasonCode.CANCELLED, ReasonCode.TASKS)
    return job.state in FAILURES or job.state is State.REJECTED


class NotifierRequest(NamedTuple):
    """What a notifier is to do: run ``command`` if there is one, and otherwise send one message to ``urls``."""

    spool: str
    env: Mapping[str, str]
    seconds: float
    """How long it may take."""
    memory: int
    news: Sequence[tuple[str, Mapping[str, Any]]]
    """Each notification's kind, with its job's status as JSON. Several are sent as one summary."""
    counts: Mapping[str, int] = {}
    """For a summary, how many jobs did what. It covers those too that ``news`` leaves out."""
    urls: Sequence[tuple[int, str]] = ()
    """The URLs that have not had the message, each with its position in the option, from 1."""
    command: Sequence[str] = ()
    cwd: str = ""
    umask: int = 0o022

    def __repr__(self) -> str:
        return "NotifierRequest(...)"  # it holds secrets


class Progress(NamedTuple):
    """What a record says. The notifier is the user's process, so only short, plain values are taken from it."""

    has_begun: bool = False
    """Whether the command has been started, or was about to be."""
    has_ended: bool = False
    problem: str = ""
    """What was wrong with the command's run, or with the notifier itself."""
    causes: Mapping[int, str] = {}
    """For each URL that has been tried, by position, why the last try failed. It is empty for one that succeeded."""

    @classmethod
    def parse(cls, record: bytes) -> "Progress":
        progress, causes = cls(), {}
        for line in record.splitlines():
            with contextlib.suppress(ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
                if "begun" in (entry := json.loads(line)):
                    progress = progress._replace(has_begun=True)
                elif "ended" in entry:
                    progress = progress._replace(has_ended=True, problem=str(entry["ended"])[:_LONGEST_CAUSE])
                else:
                    causes[int(entry["url"])] = str(entry["cause"])[:_LONGEST_CAUSE]
        return progress._replace(causes=causes)

    def is_sent_to(self, position: int) -> bool:
        return self.causes.get(position) == ""


def record(**entry: object) -> None:
    """Appends a line to the record of this process, a notifier. The line is on the disk when this returns."""
    os.write(1, json.dumps(entry).encode() + b"\n")
    os.fsync(1)
