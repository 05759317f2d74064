"""Writes a job's output to the user's stdout or stderr."""

import codecs
import re
from typing import TextIO

from spooler.model.layout import own_name
from spooler.model.status import Status
from spooler.model.text import printable


class OutputWriter:
    """Writes one stream of a job's output, byte for byte, as ``cat`` would.

    The exception is another user's output at a terminal. Its control characters are spelled out, since that job is not
    trusted with the reader's terminal.
    """

    def __init__(self, stream: TextIO, job: Status) -> None:
        self._stream = stream
        self._is_guarded = stream.isatty() and job.user != own_name()
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")  # a piece may end within a character

    def write(self, piece: bytes) -> None:
        if self._is_guarded:
            lines = self._decoder.decode(piece).replace("\r\n", "\n")
            piece = re.sub("[^\t\n]+", lambda match: printable(match[0]), lines).encode()
        self._stream.buffer.write(piece)
        self._stream.buffer.flush()
