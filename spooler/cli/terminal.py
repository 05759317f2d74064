"""Messages for the person at the terminal."""

import sys

from spooler.model.text import printable


def warn(message: str) -> None:
    print(f"spoolctl: {printable(message)}", file=sys.stderr, flush=True)
