"""Passing on what a job wrote. Another user's job is not trusted with the reader's terminal."""

import codecs
import re
from typing import TextIO

from spooler.model.layout import own_name
from spooler.model.status import Status
from spooler.model.text import printable


class OutputWriter:
    """One's own output, and any that goes to a pipe or a file, passes byte for byte, as through ``cat``."""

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
