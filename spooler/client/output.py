"""Reads a job's logs and result file, and words what a message says about a job: its state and its log's end."""

import math
import re
import time
from collections.abc import Iterator, Sequence

from spooler.client.spool_client import POLL, SpoolClient
from spooler.executor.system import log_rotation
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.layout import JobFolder
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status
from spooler.model.text import printable
from spooler.model.units import format_duration, format_size

STDOUT, STDERR = 1, 2
EVIDENCE_BYTES, EVIDENCE_LINES = 4000, 20
"""How much of the end of a log is quoted in an error."""


def read_logs(
    client: SpoolClient, status: Status, follow: bool, first: int | None = None
) -> Iterator[tuple[int, bytes]]:
    """Yields (stream, bytes) for the job's stdout and stderr, from the attempt ``first`` or else the current one.

    With ``follow`` it yields new output as it comes, through retries, until the job has ended.
    """
    attempt, positions = first or status.attempt, {STDOUT: 0, STDERR: 0}
    while True:
        if status.id and (status.task is None or status.started or status.attempt > 1):
            folder = client.folder(status)
            for stream, path in ((STDOUT, folder.stdout), (STDERR, folder.stderr)):
                for position, piece in pieces(client, status, path.name, attempt, positions[stream]):
                    positions[stream] = position
                    yield stream, piece
        if attempt < status.attempt:
            attempt, positions = attempt + 1, {STDOUT: 0, STDERR: 0}
            continue
        if status.state.is_final or not follow:
            return
        time.sleep(POLL)
        status = client.refresh(status)


def check_is_own(client: SpoolClient, status: Status) -> None:
    """Raises a SpoolError if the job is another user's."""
    if client.is_anothers(status):
        raise SpoolError(f"job {status.key} belongs to {status.user}, whose outbox is private")


def folder_of(client: SpoolClient, status: Status) -> JobFolder:
    """Returns the job's folder, and raises a SpoolError if it is gone."""
    folder = client.folder(status)
    if not folder.path.is_dir():
        raise SpoolError(f"the folder of job {status.key} is gone: {folder.path}")
    return folder


def pieces(
    client: SpoolClient, status: Status, file: str, attempt: int, position: int = 0
) -> Iterator[tuple[int, bytes]]:
    """Yields the contents of one of the job's files in pieces, each with the position after it.

    It stops where the file ended when it was first read, so that a fast writer cannot keep it going for ever.
    """
    end = math.inf
    while position < end:
        start, piece, end_now = _piece(client, status, file, attempt, position)
        if start > position:
            client.warn(f"{format_size(start - position)} of {file} were rotated away here")
        position, end = start + len(piece), min(end, end_now)
        yield position, piece
        if not piece:
            break


def _piece(client: SpoolClient, status: Status, file: str, attempt: int, position: int) -> tuple[int, bytes, int]:
    """Reads one piece, and returns where it starts, its bytes and where the file ends.

    Another user's file is read through the daemon, which decides whether the caller may see it.
    """
    if client.is_anothers(status):
        try:
            piece = client.send(api.Read(id=str(status.key), attempt=attempt, file=file, position=position))
        except SpoolError as error:
            raise SpoolError(f"job {status.key} belongs to {status.user}: {error}") from None
        return piece.start, piece.data, piece.end
    folder = folder_of(client, status)
    path = (folder if attempt == status.attempt else folder.attempt(attempt)).path / file
    return log_rotation.piece(str(path), position, 1 << 16)


def tails(client: SpoolClient, status: Status, most: int) -> Iterator[tuple[str, str]]:
    """Yields the name and the last ``most`` bytes, as text, of each log that is not empty."""
    folder = client.folder(status)
    for file in (folder.stdout.name, folder.stderr.name):
        end = _piece(client, status, file, status.attempt, 1 << 60)[2]
        if data := _piece(client, status, file, status.attempt, max(0, end - most))[1]:
            yield file, data.decode(errors="replace").removesuffix("\n")


def state_in_words(job: Status) -> str:
    """Returns the words that follow a job's name in a sentence: its state, and the reason if that adds anything.

    A reason may begin by repeating the state, as "cancelled before it started" does. The two are then merged.
    """
    predicate = job.state.predicate
    if job.reason == job.state:
        return predicate
    if job.state is State.TIMEOUT and job.reason_code == ReasonCode.TIME and job.request.time:
        return f"reached its time limit of {format_duration(job.request.time)}"
    if job.state is State.RUNNING and job.reason_code == ReasonCode.STOPPING:
        return "is being stopped"
    if job.state is State.OUT_OF_MEMORY and job.reason_code == ReasonCode.MACHINE_MEM:
        return f"was {job.reason}"  # "killed when the machine ran out of memory"
    verb = predicate.removeprefix("is ").removeprefix("was ")
    if repeated := re.match(rf"{verb}\b", job.reason):
        return predicate + job.reason[repeated.end() :]
    return f"{predicate}: {job.reason}"


def evidence(log: str, lines: Sequence[str]) -> list[str]:
    """Returns the last lines of a log under a heading, to print below an error. An empty log gives no lines."""
    quoted = [f"  {line.expandtabs()}" for line in lines[-EVIDENCE_LINES:]]
    return [printable(line) for line in (f"The end of {log}:", *quoted)] if quoted else []
