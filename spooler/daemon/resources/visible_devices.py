"""Says where the spool overrules a ``CUDA_VISIBLE_DEVICES``: the daemon's own, a submitter's, or that of ``env``."""

import os
from collections.abc import Sequence
from pathlib import Path

from spooler.daemon.store.job_spec import JobSpec
from spooler.host.gpus import Card
from spooler.model.errors import quote
from spooler.model.script_body import CARDS, NOTE_ON_CARDS_OPTION
from spooler.model.settings import Settings

_NO_CARDS = ("", "-1")


def _named(value: str, cards: Sequence[Card]) -> list[int]:
    """The indices of the cards that the variable names, by index or by the start of a UUID."""
    words = [word.strip() for word in value.split(",")]
    uuids = tuple(word for word in words if word.startswith("GPU-"))
    return [card.index for card in cards if str(card.index) in words or card.uuid.startswith(uuids)]


def warning_on_daemons(cards: Sequence[Card], settings: Settings, settings_file: Path) -> str | None:
    """The warning for a daemon that was started with fewer cards than it gives out, unless the settings chose those."""
    value = os.environ.get(CARDS)
    if value is None or settings.capacity_gpus is not None or len(named := _named(value, cards)) == len(cards):
        return None
    return (
        f"the daemon was started with {CARDS}={quote(value)}, which does not limit it: jobs may get any GPU. "
        f"To limit it, write gpus = {named} under [capacity] in {settings_file}, and run spoolctl reload"
    )


def note_on_jobs(spec: JobSpec, gpus: int, cards: Sequence[Card]) -> str | None:
    """The note for a job that will not see the cards which its ``env`` option or its submitter's shell named."""
    inherited = spec.environment.inherited if spec.environment else {}
    if (value := spec.options.env.get(CARDS)) is not None:
        if gpus or value not in _NO_CARDS:
            return NOTE_ON_CARDS_OPTION
    elif (value := inherited.get(CARDS)) is not None and cards:
        if gpus and len(_named(value, cards)) < len(cards):
            return f"your {CARDS}={quote(value)} has no effect: the job may get any of the spool's GPUs"
        if not gpus and value not in _NO_CARDS:
            return f"your {CARDS}={quote(value)} has no effect: the job sees no GPU unless it asks with --gpus N"
    return None
