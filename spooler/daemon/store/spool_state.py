"""Stores the spool's own state, which outlasts a daemon: its pauses, the users' use, and the GPUs that were seen.

A rebuild could not learn these from the job folders, so each is kept in a file of its own outside the ledger.
"""

import json
import logging
from pathlib import Path
from typing import Any

from spooler.model import durable
from spooler.model.layout import PAUSE

log = logging.getLogger(__name__)

LAST_REBUILD, PAUSED_CARDS, MAINTENANCE = "rebuild", "paused-cards", "maintenance"
NEXT_TASK_ID, CARDS = "next-task-id", "cards"

_IF_DAMAGED = {
    PAUSE: "the file that says whether it is paused was damaged",
    MAINTENANCE: [0, None, "the file that has its times was damaged"],
}


def write_spool_state(folder: Path, name: str, value: object) -> None:
    durable.make_folder(folder, 0o700)
    durable.replace(folder / name, json.dumps(value).encode())
    durable.sync(folder)


def read_spool_state(folder: Path, name: str) -> Any:
    try:
        return json.loads((folder / name).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        log.warning("%s is damaged", folder / name)
        return _IF_DAMAGED.get(name)
