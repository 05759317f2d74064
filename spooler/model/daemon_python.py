"""Refuses to run the daemon on a Python that is new enough only for the client, and says what to do instead."""

import shlex
import sys

from spooler.model.errors import SpoolError

_OLDEST = (3, 11)
_SECOND_INSTALLATION = "python3.11 -m venv ~/.spooler && ~/.spooler/bin/pip install PATH_TO_THE_CLONE"


def is_new_enough() -> bool:
    return sys.version_info >= _OLDEST


def refusal(is_shared: bool, *words: str) -> SpoolError:
    """Returns the error for a Python that is too old. ``words`` are what to give the spoolctl of a newer one."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    problem = f"the daemon needs Python 3.11 or newer, and this is {version}"
    if is_shared:
        return SpoolError(f"{problem}; root must run it from a newer one, as docs/guides/admin.md shows")
    command = f"~/.spooler/bin/spoolctl {shlex.join(words)}"
    return SpoolError(f"{problem}; install Spooler under a newer one too ({_SECOND_INSTALLATION}), then run {command}")
