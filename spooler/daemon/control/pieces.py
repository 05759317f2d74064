"""Reads a piece of a job's log or result for a client, with the rights of the job's owner."""

import asyncio
import os
from typing import BinaryIO

from spooler.daemon.context import Context
from spooler.executor.system import output_span
from spooler.host.mounts import Resolver
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.following import Following
from spooler.model.status import Status

_PIECE = 1 << 20


async def read_piece(context: Context, job: Status, attempt: int, file: str, position: int) -> api.Piece:
    """A piece of one of an attempt's two logs or of its result, as ``output_span.piece`` gives it.

    A log's span can be asked for too. It comes whole, and as its ``output`` or ``error`` file now bears it out.
    """
    outbox = context.users[job.user].outbox
    account, folder = outbox.account, outbox.folder(job)
    folder = folder if attempt == job.attempt else folder.attempt(attempt)
    paths = {path.name: path for path in (folder.stdout, folder.stderr, folder.result)}
    spans = {folder.span.name: folder.stdout, folder.error_span.name: folder.stderr}
    path = str((paths | spans)[file])
    arguments = path, file in spans, position, attempt < job.attempt or job.state.is_final

    def read_here() -> tuple[int, bytes, int]:
        with account.acting():
            return _read(*arguments)

    with account.acting():
        where = Resolver(context.paths.mounts).crossing(path)
    if not where:
        start, data, end = await asyncio.to_thread(read_here)
        return api.Piece(start=start, data=data, end=end)
    with open(account.private_file(), "rb") as bulk:
        try:
            async with asyncio.timeout(None) as wait:  # the caller's other requests wait behind this one
                start, end = await context.paths.in_worker(
                    account, where, lambda _: wait.reschedule(0), write_piece, *arguments, bulk=bulk.fileno()
                )
        except TimeoutError:
            raise SpoolError(f"{where.path} does not answer") from None
        return api.Piece(start=int(start), data=os.pread(bulk.fileno(), _PIECE, 0), end=int(end))


def write_piece(path: str, is_span: bool, position: int, is_over: bool, bulk: BinaryIO) -> tuple[int, int]:
    """Runs in the path worker."""
    with Following(path):
        start, data, end = _read(path, is_span, position, is_over)
    bulk.write(data)
    return start, end


def _read(path: str, is_span: bool, position: int, is_over: bool) -> tuple[int, bytes, int]:
    if not is_span:
        return output_span.piece(path, position, _PIECE, is_over)
    data = span.encode() if (span := output_span.current(path, is_over)) else b""
    return 0, data, len(data)
