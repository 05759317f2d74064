"""A job's logs and its result."""

import base64
import math
import os
import time
from collections.abc import Iterator

from spooler.client.queue import POLL, Queue
from spooler.executor import rotation
from spooler.model.errors import SpoolError
from spooler.model.layout import JobFolder
from spooler.model.status import Status
from spooler.model.units import format_size

STDOUT, STDERR = 1, 2


def read_logs(queue: Queue, status: Status, follow: bool) -> Iterator[tuple[int, bytes]]:
    """Pieces of stdout and of stderr; with ``follow``, as they come, through retries, until the job has ended."""
    attempt, positions = status.attempt, {STDOUT: 0, STDERR: 0}
    while True:
        if status.id:
            folder = queue.folder(status)
            for stream, path in ((STDOUT, folder.stdout), (STDERR, folder.stderr)):
                for position, piece in pieces(queue, status, path.name, attempt, positions[stream]):
                    positions[stream] = position
                    yield stream, piece
        if attempt < status.attempt:
            attempt, positions = attempt + 1, {STDOUT: 0, STDERR: 0}
            continue
        if status.state.is_final or not follow:
            return
        time.sleep(POLL)
        status = queue.refresh(status)


def folder_of(queue: Queue, status: Status) -> JobFolder:
    folder = queue.folder(status)
    if not folder.path.is_dir():
        raise SpoolError(f"the folder of job {status.id} is gone: {folder.path}")
    return folder


def pieces(queue: Queue, status: Status, file: str, attempt: int, position: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each with the position after it. Ends where the file ends now, so that a fast writer cannot keep us here."""
    end = math.inf
    while position < end:
        if queue.is_anothers(status):
            answer = queue.command("read", id=status.id, attempt=attempt, file=file, position=position)
            start, piece, end_now = answer["start"], base64.b64decode(answer["data"]), answer["end"]
        else:
            folder = folder_of(queue, status)
            path = (folder if attempt == status.attempt else folder.attempt(attempt)).path / file
            start, piece, end_now = rotation.piece(str(path), position, 1 << 16)
        if start > position:
            queue.warn(f"{format_size(start - position)} of {file} were rotated away here")
        position, end = start + len(piece), min(end, end_now)
        yield position, piece
        if not piece:
            break


def load_result(folder: JobFolder) -> object:
    """Unpickling runs code, so only a file that no one else can have written is loaded."""
    from spooler.executor import failures, pickles

    with open(os.open(folder.result, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        if {os.fstat(file.fileno()).st_uid, folder.path.stat().st_uid} != {os.geteuid()}:
            raise SpoolError(f"{folder.result} belongs to another user, and loading it could run their code as you")
        try:
            return pickles.load_from(file)
        except Exception as error:
            cause = failures.summary(error)
            raise SpoolError(f"cannot load {folder.result} here ({cause}); load it in the job's own Python") from None
