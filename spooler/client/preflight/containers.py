"""Warns of a shell command that starts a container outside the job's limits, or on a card that is not the job's."""

import re

_UUIDS = "SPOOL_GPU_UUIDS"
_GUIDE = "see docs/guides/containers.md"
_COMMENT = r"(?<!\S)#[^\n]*"
# A program at the start of a command, after any assignments and any programs that only run it.
_START = (
    r"(?m)(?:^|[;&|({`])[ \t]*"
    r"(?:(?:sudo|exec|env|time|timeout|nice|nohup|srun|if|then|do|else|\w+=[^\s;&|(]*|-[\w-]+|\d\w*)[ \t]+){0,9}"
    r"(?:[\w./-]{0,200}/)?"
)
_DOCKER = _START + r"(?:nvidia-)?docker(?:[ -]compose\b[^\n;&|]{0,200}?[ \t](?:up|run)|(?: container)?[ \t]+run)(?!\S)"
_PODMAN = _START + r"podman[ \t]"
_CHOSEN_CARD = r"nvidia\.com/gpu=(?:\d|all\b)"


def container_warning(code: str, name: str) -> str | None:
    """Returns the warning for shell code, which the warning calls ``name``.

    Code that hands the job's cards to its container, or its cores if it uses no card, has followed the guide.
    """
    code = re.sub(_COMMENT, "", code)
    if _UUIDS in code:
        return None
    if re.search(_DOCKER, code) and ("--gpus" in code or "--cpuset-cpus" not in code):
        cards = f"; Docker's --gpus names physical cards, and the job's own are in ${_UUIDS}" * ("--gpus" in code)
        return f"{name} starts a Docker container, which escapes the job's limits and can outlive it{cards}; {_GUIDE}"
    if re.search(_PODMAN, code) and (card := re.search(_CHOSEN_CARD, code)):
        return f"{card[0]} in {name} names physical cards, and the job's own are in ${_UUIDS}; {_GUIDE}"
    return None
