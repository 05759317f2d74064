"""Takes the URLs of ``--notify`` out of this process's command line, which every user can read with ``ps``."""

import contextlib
import re
from pathlib import Path

_ARG_START = 45  # among the fields of /proc/PID/stat that follow the name
_URL = rb"(?i)(?<=\0--notify[\0=])[^\0]+"


def hide_urls() -> None:
    """Overwrites them in the memory that /proc/PID/cmdline shows. ``sys.argv`` is a copy, and keeps them."""
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARG_START])
        for url in re.finditer(_URL, Path("/proc/self/cmdline").read_bytes()):
            memory.seek(start + url.start())
            memory.write(b"x" * len(url[0]))
