"""Reads a job's logs and result file, and words what a message says about a job: its state and its log's end."""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator, Sequence

from spooler.client.spool_client import POLL, SpoolClient
from spooler.executor.system import output_span
from spooler.executor.system.output_span import Doubt, Span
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
_FIRST_BLOCK, _PIECE, _PAST_THE_END = 1 << 16, 1 << 20, 1 << 60
_LOGS = {STDOUT: JobFolder.stdout.name, STDERR: JobFolder.stderr.name}
_SPANS = {JobFolder.stdout.name: JobFolder.span.name, JobFolder.stderr.name: JobFolder.error_span.name}


def read_logs(
    client: SpoolClient,
    status: Status,
    follow: bool,
    first: int | None = None,
    *,
    only_first: bool = False,
    tail: int | None = None,
) -> Iterator[tuple[int, bytes]]:
    """Yields (stream, bytes) for the job's stdout and stderr, from the attempt ``first`` or else the current one.

    With ``follow`` it yields new output as it comes, through retries, until the job has ended. If the job's share of an
    ``output`` file is in doubt, or gone, it warns once. With ``only_first`` it ends when that attempt does. With
    ``tail``, each stream begins that many lines before its present end.
    """
    attempt, positions = first or status.attempt, {STDOUT: 0, STDERR: 0}
    rewrites, warned = {STDOUT: 0, STDERR: 0}, set[tuple[int, int, Doubt]]()
    while True:
        if status.id and (status.task is None or status.started or status.attempt > 1):
            for stream, file in _LOGS.items():
                if (span := _span(client, status, file, attempt)) and span.rewrites != rewrites[stream]:
                    rewrites[stream], positions[stream] = span.rewrites, 0
                end = math.inf
                if tail is not None:
                    positions[stream], end = _last_lines(client, status, file, attempt, tail)
                for position, piece in _pieces(client, status, file, attempt, positions[stream], end):
                    positions[stream] = position
                    yield stream, piece
                span = span and _span(client, status, file, attempt)
                if span and span.doubt and (attempt, stream, span.doubt) not in warned:
                    warned.add((attempt, stream, span.doubt))
                    client.warn(_doubt_in_words(status, span))
        tail = None
        if attempt < status.attempt:
            if only_first:
                return
            attempt, positions, rewrites = attempt + 1, {STDOUT: 0, STDERR: 0}, {STDOUT: 0, STDERR: 0}
            continue
        if status.state.is_final or not follow:
            return
        time.sleep(POLL)
        status = client.refresh(status)


def text_of_logs(client: SpoolClient, status: Status, stream: str | None, tail: int | None, attempt: int | None) -> str:
    """Returns an attempt's stdout and then its stderr, or one of them. Between attempts it takes the last that ran."""
    if attempt is not None:
        check_attempt(client, status, attempt)
    elif not status.started and status.attempt > 1:
        attempt = status.attempt - 1
    logs = {STDOUT: bytearray(), STDERR: bytearray()}
    for which, piece in read_logs(client, status, False, attempt, only_first=True, tail=tail):
        logs[which] += piece
    out, err = (log.decode(errors="replace") for log in logs.values())
    if stream:
        return out if stream == "stdout" else err
    return out + "\n" * bool(out and err and not out.endswith("\n")) + err


def check_attempt(client: SpoolClient, status: Status, attempt: int) -> None:
    """Raises a SpoolError if the job has had no such attempt, or if that has left no logs."""
    if not 1 <= attempt <= status.attempt:
        raise SpoolError(f"job {status.key} has no attempt {attempt}; its latest is attempt {status.attempt}")
    if attempt < status.attempt and not client.is_anothers(status):
        folder = folder_of(client, status).attempt(attempt)
        if not any(map(os.path.lexists, (folder.stdout, folder.stderr))):
            raise SpoolError(f"attempt {attempt} of job {status.key} has no logs: it never started, or they are gone")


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
    client: SpoolClient, status: Status, file: str, attempt: int, last: int | None = None
) -> Iterator[tuple[int, bytes]]:
    """Yields one of the job's files, or its ``last`` bytes, in pieces, each with the position after it.

    Of an ``output`` file it yields the job's own share. It warns if that is in doubt, and raises if it is gone.
    """
    start = 0 if last is None else max(0, _piece(client, status, file, attempt, _PAST_THE_END)[2] - last)
    yield from _pieces(client, status, file, attempt, start)
    if (span := _span(client, status, file, attempt)) and span.doubt:
        if span.doubt is Doubt.GONE:
            raise SpoolError(_doubt_in_words(status, span))
        client.warn(_doubt_in_words(status, span))


def length_of(client: SpoolClient, status: Status, file: str, attempt: int) -> int:
    """Returns the position at which a log ends for now, which counts what was rotated away. With no log it is 0."""
    return _piece(client, status, file, attempt, _PAST_THE_END)[2] % _PAST_THE_END


def log_that_is_no_file(client: SpoolClient, status: Status, file: str, attempt: int) -> str | None:
    """Returns the path of a log that the job has replaced by a FIFO, a folder or a device, and that reads as empty."""
    path = _locate(client, status, file, attempt)[0]
    is_odd = os.path.lexists(path) and not os.path.isfile(path)
    return path if is_odd and not _span(client, status, file, attempt) else None


def between(client: SpoolClient, status: Status, file: str, attempt: int, start: int, stop: int) -> tuple[int, bytes]:
    """Returns the position of a log's first byte from ``start`` on that is still there, and its bytes up to ``stop``.

    It warns of what was rotated away, and if the job's share of an ``output`` file is in doubt.
    """
    found = list(_pieces(client, status, file, attempt, start, stop))
    if (span := _span(client, status, file, attempt)) and span.doubt:
        client.warn(_doubt_in_words(status, span))
    data = b"".join(piece for _, piece in found)
    return (found[-1][0] - len(data) if found else start), data


def stdout_of(client: SpoolClient, status: Status) -> str:
    """Returns the stdout of a command that has ended. It warns and raises as ``pieces`` does."""
    data = b"".join(piece for _, piece in pieces(client, status, JobFolder.stdout.name, status.attempt))
    return data.decode(errors="replace")


def end_of_stderr(client: SpoolClient, status: Status) -> str:
    """Returns the end of a job's stderr, to quote in an error. That may be its share of ``error`` or ``output``."""
    try:
        linked = (file for file in (_LOGS[STDERR], _LOGS[STDOUT]) if _span(client, status, file, status.attempt))
        return _tail(client, status, next(linked, _LOGS[STDERR]), EVIDENCE_BYTES)
    except (SpoolError, OSError):  # the error is of use without it
        return ""


def _span(client: SpoolClient, status: Status, file: str, attempt: int) -> Span | None:
    """Returns an attempt's share of the file that a log is a link to, as it is now. An ordinary file has none."""
    if file not in _SPANS:
        return None
    if not client.is_anothers(status):
        return output_span.current(*_locate(client, status, file, attempt))
    with contextlib.suppress(SpoolError):  # a daemon of 0.1.0 knows no spans, and a refusal comes again for the log
        return Span.parse(_piece(client, status, _SPANS[file], attempt, 0)[1])
    return None


def _doubt_in_words(status: Status, span: Span) -> str:
    return printable(f"job {status.key}: {output_span.words_for(span)}")


def _last_lines(client: SpoolClient, status: Status, file: str, attempt: int, count: int) -> tuple[int, int]:
    """Returns the positions at which the last ``count`` lines of a log start and end. It reads backwards.

    If some of those lines were rotated away, they start at 0, so that whoever reads them is told of the loss.
    """
    stop, end, size = _piece(client, status, file, attempt, _PAST_THE_END)[2], 0, _FIRST_BLOCK
    while 0 < stop < _PAST_THE_END:  # a log that is not there seems to end wherever it is read
        start, block = max(0, stop - size), b""
        stop_before, size = start, min(2 * size, _PIECE)
        while start + len(block) < stop:  # a piece ends where the log's older part does
            at, piece, _ = _piece(client, status, file, attempt, start + len(block))
            start, block = (start, block + piece) if at == start + len(block) else (at, piece)
            if not piece:
                break
        block = block[: max(0, stop - start)]
        if block and not end:  # a rotated log with holes holds less than its size says
            end, block = start + len(block), block.removesuffix(b"\n")
        if end and not count:
            return end, end
        if (breaks := block.count(b"\n")) >= count > 0:
            return start + len(block.rsplit(b"\n", count)[0]) + 1, end
        count, stop = count - breaks, stop_before if start == stop_before else 0
    return 0, end


def _pieces(
    client: SpoolClient, status: Status, file: str, attempt: int, position: int, stop: float = math.inf
) -> Iterator[tuple[int, bytes]]:
    """Yields a file from ``position`` to ``stop`` in pieces, each with the position after it.

    It stops where the file ended when it was first read, so that a fast writer cannot keep it going for ever.
    """
    end = stop
    while position < end:
        start, piece, end_now = _piece(client, status, file, attempt, position)
        piece = piece if start + len(piece) <= stop else piece[: max(0, int(stop) - start)]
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
    path, is_over = _locate(client, status, file, attempt)
    return output_span.piece(path, position, _PIECE, is_over)


def _locate(client: SpoolClient, status: Status, file: str, attempt: int) -> tuple[str, bool]:
    """Returns the path of an attempt's file, and whether that attempt has ended.

    A retry may have moved the file to ``attempts/`` since the status was read.
    """
    folder = folder_of(client, status)
    earlier = folder.attempt(attempt).path / file
    if attempt != status.attempt or os.path.lexists(earlier):
        return str(earlier), True
    return str(folder.path / file), status.state.is_final


def tails(client: SpoolClient, status: Status, most: int) -> Iterator[tuple[str, str]]:
    """Yields the name and the last ``most`` bytes, as text, of each log that is not empty."""
    folder = client.folder(status)
    for file in (folder.stdout.name, folder.stderr.name):
        if text := _tail(client, status, file, most):
            yield file, text.removesuffix("\n")


def _tail(client: SpoolClient, status: Status, file: str, most: int) -> str:
    """Returns the last ``most`` bytes of a log as text. A doubt about an ``output`` file follows as a last line."""
    end = _piece(client, status, file, status.attempt, _PAST_THE_END)[2]
    data = b"".join(piece for _, piece in _pieces(client, status, file, status.attempt, max(0, end - most)))
    text = data.decode(errors="replace")
    if (span := _span(client, status, file, status.attempt)) and span.doubt:
        return "\n".join(filter(None, (text.removesuffix("\n"), f"spooler: {_doubt_in_words(status, span)}")))
    return text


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
    if job.reason_code in (ReasonCode.PREEMPTED, ReasonCode.REQUEUED):
        return f"was {job.reason}" if job.state.is_final else f"is {job.reason}"  # "pre-empted for", "giving way to"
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
