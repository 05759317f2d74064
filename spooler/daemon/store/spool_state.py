"""The few things about the spool itself that outlast a daemon: the pause, the users' use, the GPUs that were seen.

No job's folder tells of them, so they are kept in files of their own, where the ledger's loss leaves them alone.
"""

import json
import logging
from pathlib import Path
from typing import Any

from spooler.model import durable

log = logging.getLogger(__name__)

LAST_REBUILD = "rebuild"

_IF_DAMAGED = {"pause": "the file that says whether it is paused was damaged"}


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
