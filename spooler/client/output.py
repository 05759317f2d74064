"""A job's logs and its result."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from spooler.client.queue import POLL, Queue
from spooler.model.errors import SpoolError
from spooler.model.layout import JobFolder
from spooler.model.status import Status

STDOUT, STDERR = 1, 2


def read_logs(queue: Queue, status: Status, follow: bool) -> Iterator[tuple[int, bytes]]:
    """Pieces of stdout and of stderr; with ``follow``, as they come, until the job has ended."""
    offsets = {STDOUT: 0, STDERR: 0}
    while True:
        if status.id:
            folder = folder_of(queue, status)
            for stream, path in ((STDOUT, folder.stdout), (STDERR, folder.stderr)):
                for piece in pieces(path, offsets[stream]):
                    offsets[stream] += len(piece)
                    yield stream, piece
        if status.state.is_final or not follow:
            return
        time.sleep(POLL)
        status = queue.refresh(status)


def folder_of(queue: Queue, status: Status) -> JobFolder:
    folder = queue.folder(status)
    if not folder.path.is_dir():
        raise SpoolError(f"the folder of job {status.id} is gone: {folder.path}")
    return folder


def pieces(path: Path, offset: int = 0) -> Iterator[bytes]:
    """Up to the size that the file has now, so that a fast writer cannot keep us here."""
    if path.is_file():
        with path.open("rb") as file:
            end = os.fstat(file.fileno()).st_size
            file.seek(offset)
            while file.tell() < end and (piece := file.read(1 << 16)):
                yield piece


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
