"""Tells the user how to go on with a job that ran out of time or memory, or that used far less than it booked."""

import contextlib
import os
import re

from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.states import FAILURES, ReasonCode, State
from spooler.model.status import Status
from spooler.model.text import decode, read_start
from spooler.model.units import format_duration, format_size, parse_size

_MOST_READ, _MOST_SCRIPTS = 1 << 20, 3


def use_advice(client: SpoolClient, job: Status) -> str:
    """Returns what to ask for next time, in words that follow the job's name, or "" if the job asked for about right.

    Only the daemon can tell.
    """
    if job.state is not State.COMPLETED or client.is_anothers(job):
        return ""
    try:
        advice = client.send(api.Advise(job=str(job.key)))
    except SpoolError:  # the daemon is down, or older than this client
        return ""
    if not advice.flags or _may_use_container(client, job):
        return ""
    used = f"{'at most ' if job.tasks else ''}{', '.join(advice.used)}{' in any task' if job.tasks else ''}"
    return f"used {used}; next time ask for `{' '.join(advice.flags)}`"


def _may_use_container(client: SpoolClient, job: Status) -> bool:
    """Whether the command, or a shell script that it names, mentions a container that is measured apart from it."""
    words = job.command.split() if isinstance(job.command, str) else list(job.command or ())
    scripts = [str(client.folder(job._replace(task=None)).path / words[0])] if job.kind == "script" and words else []
    scripts += [os.path.join(job.cwd or "/", word) for word in words if word.endswith(".sh")]
    for script in scripts[:_MOST_SCRIPTS]:
        with contextlib.suppress(SpoolError, OSError):
            words.append(decode(read_start(script, _MOST_READ)))
    return bool(re.search(r"\b(docker|podman)\b(?!:)", " ".join(words)))


def retry_advice(client: SpoolClient, job: Status) -> str:
    """Returns the way out, to be appended to the message about a job's end, or "" if there is none to offer.

    The advice is to double the limit, or to raise it as far as the spool allows. A sweep gets it only if all of its
    failed tasks ran into the same limit.
    """
    failures = FAILURES.intersection(job.tasks or [job.state])
    if job.state not in FAILURES or failures not in ({State.TIMEOUT}, {State.OUT_OF_MEMORY}):
        return ""
    if client.is_anothers(job) or not client.folder(job).path.is_dir():  # a job that was cleaned cannot be retried
        return ""
    retry = f"spoolctl retry {job.key}{' --failed' if job.tasks else ''}"
    subject, request = "those that failed" if job.tasks else "it", job.request
    if State.TIMEOUT in failures:
        time = min([2 * (request.time or 0), *_ceilings(client, job)[0]])
        if time <= (request.time or 0):
            return "; the spool allows no longer limit"
        return f"; continue {subject} with `{retry} --time {format_duration(time)}`"
    failed = next(iter(client.some_tasks(job, failures, 1)), job) if job.tasks else job
    if failed.reason_code == ReasonCode.GPU_MEM and request.gpu_mem:
        size = _doubled(request.gpu_mem, _card_size(client, request.gpus))
        return f"; run {subject} again with `{retry} --gpu-mem {size}`" if size else "; no GPU here has more memory"
    if failed.reason_code == ReasonCode.MACHINE_MEM or not request.mem:
        return f"; run {subject} again with `{retry}` when more memory is free"
    size = _doubled(request.mem, _ceilings(client, job)[1])
    return f"; run {subject} again with `{retry} --mem {size}`" if size else "; the spool allows no more memory"


def _doubled(size: int, ceilings: list[int]) -> str | None:
    """Returns twice the size as text, or as much as the ceilings allow, or None if they allow no more."""
    if (more := min([2 * size, *ceilings])) <= size:
        return None
    text = format_size(more)
    return f"{more >> 20}M" if parse_size(text) > more else text  # rounding up could exceed a ceiling


def _card_size(client: SpoolClient, cards: int) -> list[int]:
    """Returns the most memory that so many cards each have, in a list that is empty if that is not known."""
    with contextlib.suppress(SpoolError):
        return sorted((card.mem for card in client.send(api.Load()).cards if card.mem), reverse=True)[cards - 1 : cards]
    return []


def _ceilings(client: SpoolClient, job: Status) -> tuple[list[float], list[int]]:
    """Returns the bounds that the spool puts on the job's time and on its memory, as far as a client can learn them."""
    from spooler.model.settings import read_settings  # a wait that succeeds does not pay for the import

    times: list[float | None] = []
    sizes: list[int | None] = []
    with contextlib.suppress(SpoolError, OSError):
        limits = read_settings(client.layout.settings).limits_of(job.user)
        times, sizes = [limits.max_time], [limits.max_mem, limits.mem]
    if not job.dask:
        with contextlib.suppress(SpoolError):
            sizes.append(client.send(api.Load()).mem[1])
    return list(filter(None, times)), list(filter(None, sizes))
