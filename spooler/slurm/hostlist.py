"""Expands Slurm's lists of hosts, such as ``n[01-03,7],login``."""

import itertools
import math
import re

from spooler.model.errors import SpoolError, quote

_MOST = 65_536
_HOST = r"(?:[^][,\s]|\[[0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*\])+"


def expand(text: str) -> list[str]:
    if re.sub(_HOST, "", text).strip(", \t\n"):
        raise SpoolError(f"{quote(text)} is not a list of hosts; write it as n[1-3,7],login")
    names: list[str] = []
    for host in re.findall(_HOST, text):
        pieces = re.split(r"\[(.*?)\]", host)
        spans = [[_span(part) for part in piece.split(",")] for piece in pieces[1::2]]
        if len(names) + math.prod(sum(len(numbers) for numbers, _ in each) for each in spans) > _MOST:
            raise SpoolError(f"{quote(text)} has more than {_MOST} hosts")
        choices = [[str(number).zfill(width) for numbers, width in each for number in numbers] for each in spans]
        for chosen in itertools.product(*choices):
            names.append("".join(map("".join, zip(pieces[::2], (*chosen, ""), strict=True))))
    return names


def _span(text: str) -> tuple[range, int]:
    """Returns the numbers in ``01-03``, and how many digits each has at least."""
    first, _, last = text.partition("-")
    if not (numbers := range(int(first), int(last or first) + 1)):
        raise SpoolError(f"the range {text} has no host")
    return numbers, len(first)
