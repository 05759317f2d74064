"""Warns of shell code that starts a container outside the job's limits, or on a card that is not the job's.

The daemon runs this on dropped scripts, so its time must not grow faster than the text.
"""

import itertools
import re
from collections.abc import Iterator

_UUIDS = "SPOOL_GPU_UUIDS"
_GUIDE = "see docs/guides/containers.md"
_COMMENT = r"(?<!\S)#[^\n]*"
_DOCKER = r"docker(?:[ -]compose\b[^\n;&|]{0,200}?[ \t](?:up|run)|(?: container)?[ \t]{1,20}run)(?!\S)"
_PODMAN = r"podman[ \t]"
_CHOSEN_CARD = r"nvidia\.com/gpu=(?:\d|all\b)"
_BETWEEN_COMMANDS = r"[\n;&|(`]|\{\s"
_LEADS_TO_PROGRAM = r"sudo|exec|env|time|timeout|nice|nohup|srun|if|then|do|else|\w+=\S*|-[\w-]+|\d\w*"
"""An assignment, or a program that only runs another, or one of its arguments."""
_MOST_PLACES, _LONGEST_LEAD = 100, 1000


def container_warnings(code: str, name: str) -> Iterator[str]:
    """Yields the warning, if any, for shell code, which the warning calls ``name``.

    Code that hands the job's cards to its container, or its cores if it uses no card, has followed the guide.
    """
    if ("docker" not in code and "podman" not in code) or _UUIDS in (code := re.sub(_COMMENT, "", code)):
        return
    if _runs(_DOCKER, code) and ("--gpus" in code or "--cpuset-cpus" not in code):
        cards = f"; Docker's --gpus names physical cards, and the job's own are in ${_UUIDS}" * ("--gpus" in code)
        yield f"{name} starts a Docker container, which escapes the job's limits and can outlive it{cards}; {_GUIDE}"
    elif _runs(_PODMAN, code) and (card := re.search(_CHOSEN_CARD, code)):
        yield f"{card[0]} in {name} names physical cards, and the job's own are in ${_UUIDS}; {_GUIDE}"


def _runs(command: str, code: str) -> bool:
    """Whether the pattern ``command`` stands where the shell takes it for a program."""
    for place in itertools.islice(re.finditer(command, code), _MOST_PLACES):
        lead = re.split(_BETWEEN_COMMANDS, code[max(0, place.start() - _LONGEST_LEAD) : place.start()])[-1]
        *words, start_of_program = re.split(r"[ \t]+", lead.lstrip())
        if re.fullmatch(r"([\w./-]*/)?(nvidia-)?", start_of_program) and all(
            re.fullmatch(_LEADS_TO_PROGRAM, word) for word in words
        ):
            return True
    return False
