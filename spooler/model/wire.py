"""The control socket: a line of JSON asks, and a line of JSON answers."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_REQUEST = 4 << 20
FOLLOW = b'{"ask": "follow"}\n'
"""Opens a subscription. Each later line names a job, whose status comes back whenever its state changes."""


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


@contextmanager
def address(path: Path) -> Iterator[str]:
    """A name for the socket at ``path`` that fits the kernel's 107 bytes, however deep the spool lies."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
