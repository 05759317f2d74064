"""Translates the ``KEY=VALUE`` words of ``scontrol update`` into an update of our options."""

import re
from collections.abc import Callable

from spooler.model import sbatch
from spooler.model.errors import SpoolError, quote
from spooler.model.sbatch_begin import translate_begin
from spooler.model.update import Update, parse_update


def parse_job_update(words: list[str]) -> tuple[str, Update]:
    """Returns the jobs that ``JobId`` names, and what is to change of them."""
    jobs, options, rest = "", {}, iter(words)
    known = {key.lower(): row for key, row in _KEYS.items()}
    for word in rest:
        key, equals, value = word.partition("=")
        if key.endswith(("+", "-")):  # TimeLimit+=30
            key, value = key[:-1], key[-1] + value
        if key.lower() in ("jobid", "job"):
            jobs = value if equals else next(rest, "")
        elif key.lower() in ("nodename", "partitionname"):
            raise SpoolError("only jobs can be updated; spoolctl pause and spoolctl resume drain and open the machine")
        elif key.lower() not in known or not value:
            raise SpoolError(
                f"Update of this parameter is not supported: {quote(word)}; choose from {', '.join(_KEYS)}"
            )
        else:
            option, translate = known[key.lower()]
            options[option] = translate(value)
    if not jobs or not options:
        raise SpoolError("write update JobId=JOB KEY=VALUE, as in update JobId=7 TimeLimit=90")
    return jobs, parse_update(options)


def _time_limit(text: str) -> str | None:
    sign = text[0] if text[0] in "+-" and text != "-1" else ""
    seconds = sbatch.parse_time(text.removeprefix(sign))
    if sign and not seconds:
        raise SpoolError(f"TimeLimit={text} changes nothing; write TimeLimit=+30 for 30 more minutes")
    return f"{sign}{seconds}s" if seconds else None


def _memory(text: str) -> str | None:
    return None if text == "0" else f"{text}M" if text.isdecimal() else text


def _priority(nice: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", nice):
        raise SpoolError(f"Nice={quote(nice)} is not a whole number")
    return -int(nice)


def _gpus(text: str) -> str:
    if not (match := re.fullmatch(r"(?:gres[:/])?gpu(?::[a-zA-Z][\w.-]*)?(?:[:=]([0-9]+))?", text)):
        raise SpoolError(f"Gres={quote(text)} is not supported; write Gres=gpu:2")
    return match[1] or "1"


_KEYS: dict[str, tuple[str, Callable[[str], object]]] = {
    "TimeLimit": ("time", _time_limit),
    **dict.fromkeys(("JobName", "Name"), ("name", str)),
    **dict.fromkeys(("NumCPUs", "MinCPUsNode"), ("cpus", str)),
    "MinMemoryNode": ("mem", _memory),
    **dict.fromkeys(("Gres", "TresPerNode"), ("gpus", _gpus)),
    **dict.fromkeys(("StartTime", "EligibleTime"), ("begin", translate_begin)),
    "ArrayTaskThrottle": ("array", lambda count: None if count == "0" else f"%{count}"),
    "Nice": ("priority", _priority),
}
"""Each of Slurm's keys, with our option and what translates its value."""
