"""JOB, as commands take it: an id, or the name of a job or of its drop."""

import re

from spooler.model.errors import SpoolError, quote

TICKET_PREFIX = "ticket-"
RECENT = 20  # finished jobs in a listing that does not ask for all


def parse_target(text: str) -> int | str:
    if re.fullmatch(r"[1-9][0-9]{0,17}", text):
        return int(text)
    return text[:-1] if text.endswith("@") else text


def no_such_job(text: str) -> SpoolError:
    target = parse_target(text)
    return SpoolError(f"there is no job {target}" if isinstance(target, int) else f"no job is named {quote(target)}")
