"""Prints warnings, and tells whether a command may draw on the terminal."""

import os
import sys
from typing import TextIO

from spooler.model.text import printable


def is_in_foreground(stream: TextIO) -> bool:
    """Returns whether the stream is a terminal that this command has in the foreground.

    A command in the background must not draw over the prompt.
    """
    try:
        return os.tcgetpgrp(stream.fileno()) == os.getpgrp()
    except OSError:
        return stream.isatty()


def discard_stdout() -> None:
    """Sends what is left of the output nowhere, once its reader has gone."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def warn(message: str) -> None:
    print(f"spoolctl: {printable(message)}", file=sys.stderr, flush=True)
