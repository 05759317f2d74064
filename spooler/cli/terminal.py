"""Messages for the person at the terminal."""

import os
import sys
from typing import TextIO

from spooler.model.text import printable


def is_in_foreground(stream: TextIO) -> bool:
    """False also for a command that was put in the background, which must not draw over the prompt."""
    try:
        return os.tcgetpgrp(stream.fileno()) == os.getpgrp()
    except OSError:
        return stream.isatty()


def warn(message: str) -> None:
    print(f"spoolctl: {printable(message)}", file=sys.stderr, flush=True)
