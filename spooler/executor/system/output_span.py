"""Records which bytes of an ``output`` file are one attempt's, and reads only those.

With ``output``, a job's ``stdout.log`` is a link to a file of the user's, to which other jobs may append and which the
user may change at any time. The attempt's **span**, in ``.stdout.log.span``, lists its parts of that file and has their
checksum. A log with no span, such as any that 0.1.0 wrote, is read as ``log_rotation`` reads it.

The daemon uses this too, with the rights of the job's owner, who may have written anything to the span's file.
"""

from __future__ import annotations

import binascii
import contextlib
import enum
import json
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import disk, log_rotation
from .log_rotation import span_file

Part = tuple[int, int]
"""The offsets at which a stretch of the file starts and ends."""

MOST_PARTS = 64
_MOST_BYTES = 1 << 16
_SAMPLES, _SAMPLE = 64, 4096
_BEFORE, _HEAD = 256, 4096


class Doubt(enum.Enum):
    """Why what can be read of an attempt's output may not be exactly what it wrote. The values are on the disk."""

    MIXED = "mixed"
    REWRITTEN = "rewritten"
    UNWATCHED = "unwatched"
    NOT_KEPT = "not_kept"
    GONE = "gone"

    def in_words(self, file: str) -> str:
        return _WORDS[self].format(file=file)


_WORDS = {
    Doubt.MIXED: "its output cannot be told apart from that of other jobs that had {file} open at the same time; "
    "put {{id}} or {{task}} in the name to give each a file of its own",
    Doubt.REWRITTEN: "{file} was truncated or rewritten while it ran, so its output until then is gone, "
    "and what is left may not all be its own",
    Doubt.UNWATCHED: "its launcher did not see it end, so its part of {file} may include what others wrote",
    Doubt.NOT_KEPT: "its output was not kept, since {file} is not a regular file",
    Doubt.GONE: "its output is gone, since {file} has been deleted, moved, truncated or rewritten",
}


class NotOwnOutput(Exception):
    """An attempt's output is gone, or may have another's text in it."""


class Span(NamedTuple):
    """One attempt's share of its ``output`` file."""

    path: str
    device: int
    inode: int
    parts: tuple[Part, ...]
    """They are in order, and there is at least one. Only the last can be empty, and only the last grows."""
    checksum: int = 0
    is_closed: bool = False
    """True once the attempt's processes are gone and its last part has its final end."""
    is_alone: bool = True
    """True while no other job has the file open. Until the span is closed, all that is appended is then its own."""
    rewrites: int = 0
    """How often the file was rewritten under the attempt. Each time, the parts begin anew."""
    doubt: Doubt | None = None

    @property
    def length(self) -> int:
        return _length(self.parts)

    @property
    def final_doubt(self) -> Doubt | None:
        """The doubt, if the launcher will not write to the span again."""
        return self.doubt or (None if self.is_closed else Doubt.UNWATCHED)

    def up_to(self, end: int) -> Span:
        """Returns the span with its last part extended to ``end``."""
        start, end_so_far = self.parts[-1]
        return self._replace(parts=(*self.parts[:-1], (start, max(end, end_so_far))))

    def checksum_in(self, descriptor: int) -> int:
        """Computes the checksum from the file as it is now.

        That of an open span covers its first bytes and those just before them, so that it soon stops changing. That of
        a closed span covers all of its parts, or evenly spread samples of a long one, from its first byte to its last.
        """
        if not self.is_closed:
            start, end = self.parts[0]
            before = max(0, start - _BEFORE)
            return binascii.crc32(os.pread(descriptor, min(end, start + _HEAD) - before, before))
        if (length := self.length) <= _SAMPLES * _SAMPLE:
            return binascii.crc32(_read(descriptor, self.parts, 0, length))
        positions = ((length - _SAMPLE) * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        return binascii.crc32(b"".join(_read(descriptor, self.parts, position, _SAMPLE) for position in positions))

    def encode(self) -> bytes:
        return json.dumps({**self._asdict(), "doubt": self.doubt and self.doubt.value}).encode()

    @classmethod
    def parse(cls, data: bytes) -> Span | None:
        """Returns the span that ``encode`` gave these bytes for, or None if they have another shape."""
        try:
            fields = json.loads(data)
            span = cls(**{name: fields[name] for name in cls._fields if name in fields})
            span = span._replace(parts=parse_parts(span.parts), doubt=Doubt(span.doubt) if span.doubt else None)
        except (ValueError, TypeError, LookupError, RecursionError):
            return None
        numbers = (span.device, span.inode, span.checksum, span.rewrites)
        return span if type(span.path) is str and all(type(number) is int for number in numbers) else None


def parse_parts(found: Sequence[Sequence[int]]) -> tuple[Part, ...]:
    """Converts parts that came as JSON, and raises a ValueError or a TypeError if they have another shape."""
    parts = tuple((start, end) for start, end in found)
    are_offsets = all(type(start) is type(end) is int and 0 <= start <= end < 2**62 for start, end in parts)
    if not are_offsets or not 0 < len(parts) <= MOST_PARTS:
        raise ValueError("these are not parts of a file")
    return parts


def _length(parts: Sequence[Part]) -> int:
    return sum(end - start for start, end in parts)


def _read(descriptor: int, parts: Sequence[Part], position: int, most: int) -> bytes:
    """Returns up to ``most`` bytes from ``position``, which counts in the parts as if they were joined."""
    data = b""
    for start, end in parts:
        if (count := min(most - len(data), end - start - position)) > 0:
            data += os.pread(descriptor, count, start + position)
        position = max(0, position - (end - start))
    return data


def save(log: str, span: Span, synced: bool) -> None:
    disk.replace(span_file(log), lambda file: file.write(span.encode()), synced)


def load(log: str) -> Span | None:
    """Returns a log's span as it was saved, or None if it has none.

    Of a span that is empty or damaged, as after a power cut, only the start is known, from the log's offset.
    """
    # The link is made after the span, and a retry moves it before the span.
    if not disk.is_there(span_file(log)) or not disk.is_there(log):
        return None
    try:
        with log_rotation.open_safely(span_file(log)) as file:
            if span := Span.parse(file.read(_MOST_BYTES) or b""):
                return span
        start = min(max(0, -log_rotation.offset(log)), 2**61)
        return Span(os.readlink(log), 0, 0, ((start, start),), doubt=Doubt.UNWATCHED)
    except FileNotFoundError:  # a retry has just moved it
        return None


@contextlib.contextmanager
def _opened(log: str, is_over: bool) -> Iterator[tuple[Span | None, int]]:
    """Gives the log's span as the file now bears it out, and a descriptor from which to read its parts."""
    span = load(log)
    if not span or span.doubt is Doubt.NOT_KEPT or (span.is_closed and not span.length):
        yield span, -1
        return
    if not os.path.isfile(log):
        yield _lost(span, Doubt.GONE), -1
        return
    with log_rotation.open_safely(log) as file:
        found = os.fstat(file.fileno())
        # Loaded again after the size, since a job that joins the file writes only once this span says so.
        yield _checked(load(log) or span, file.fileno(), found, is_over), file.fileno()


def _checked(span: Span, descriptor: int, found: os.stat_result, is_over: bool) -> Span:
    is_intact = span.checksum_in(descriptor) == span.checksum
    if span.is_closed:  # the same bytes are as good in another inode, as after a restore from a backup
        return span if is_intact else _lost(span, Doubt.GONE)
    if span.inode:
        if span.inode != found.st_ino or (is_over and not is_intact):
            return _lost(span, Doubt.GONE)
        if not is_intact:  # the launcher is about to notice, and to begin the span anew
            return _lost(span, Doubt.REWRITTEN)
    if is_over:
        return span.up_to(found.st_size)._replace(doubt=span.final_doubt)
    return span.up_to(found.st_size) if span.is_alone else span


def _lost(span: Span, doubt: Doubt) -> Span:
    return span._replace(parts=((0, 0),), doubt=doubt)


def current(log: str, is_over: bool) -> Span | None:
    """Returns the log's span as the file now bears it out, or None if the log has none.

    ``is_over`` says that the attempt has ended, so that a span which is still open will never be closed.
    """
    with _opened(log, is_over) as (span, _):
        return span


def piece(log: str, position: int, most: int, is_over: bool) -> tuple[int, bytes, int]:
    """Returns what ``log_rotation.piece`` does, but of an ``output`` file only the attempt's own bytes.

    Output that is gone reads as empty, so a caller must ask ``current`` afterwards whether there is a doubt to report.
    """
    with _opened(log, is_over) as (span, descriptor):
        if not span:
            return log_rotation.piece(log, position, most)
        return position, _read(descriptor, span.parts, position, most) if descriptor >= 0 else b"", span.length


def check_is_own(log: str) -> None:
    """Raises NotOwnOutput if the output of an attempt that has ended is gone, or may not be all its own."""
    saved = load(log)
    span = saved if saved and saved.doubt else current(log, is_over=True)
    if span and span.doubt and span.doubt is not Doubt.NOT_KEPT:
        raise NotOwnOutput(f"the job in {os.path.dirname(log)} has no result to pass on: {words_for(span)}")


def words_for(span: Span) -> str:
    """Returns the span's doubt in words that can follow the job's name and a colon. It is empty if there is none."""
    return span.doubt.in_words(span.path) if span.doubt else ""
