"""Completes a JOB argument for the shell."""

import contextlib
import re

import typer

from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError
from spooler.model.layout import find_spool
from spooler.model.target import Key, parse_target

_NEEDS_NO_QUOTES = re.compile(r"[\w.+,@%][\w.+,@%-]*")


def jobs(context: typer.Context, incomplete: str) -> list[str]:
    """Returns the names of the caller's jobs that start with what was typed, and their ids once something is.

    The shell would not quote a name, so a job whose name needs quotes is offered by its id instead.
    """
    with contextlib.suppress(SpoolError, OSError):
        client = SpoolClient(find_spool(context.find_root().params.get("spool")), lambda _: None)
        words = []
        for job in client.overview()[0]:
            if not client.is_anothers(job):
                is_plain = _NEEDS_NO_QUOTES.fullmatch(job.name)
                is_ambiguous = isinstance(parse_target(job.name), Key) or job.name.endswith("@")
                if is_plain:
                    words.append(f"{job.name}@" if is_ambiguous else job.name)
                if job.id and (incomplete or not is_plain):
                    words.append(str(job.id))
        return sorted({word for word in words if word.startswith(incomplete)})
    return []
