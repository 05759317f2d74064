"""What a client adds to its drop: the submitter's surroundings.

Only the owner can read the file, and the daemon moves it into the ledger before the job's folder appears.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from spooler.model.errors import SpoolError
from spooler.model.options import Options, parse_options
from spooler.model.text import read_start
from spooler.model.units import parse_count

FORMAT = 1
MAX_BYTES = 8 << 20


@lru_cache(maxsize=16)
def _checked(*variables: tuple[str, str]) -> Mapping[str, str]:
    """One submitter's jobs mostly have the same."""
    return parse_options({"env": dict(variables)}).env


class Submission(NamedTuple):
    environment: Mapping[str, str]
    umask: int
    interpreter: str
    options: Options
    """Those that job.toml must not show (``env``) or cannot hold (very long ones, or bytes that are not UTF-8)."""
    script: tuple[str, ...] = ()
    """The name of a script in the drop, and its arguments."""
    pool: tuple[str, int] | None = None

    def __repr__(self) -> str:
        return "Submission(...)"  # the environment may hold secrets

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT} | self._asdict() | {"options": self.options.spelled()}).encode()

    @classmethod
    def read(cls, path: Path) -> "Submission":
        try:
            data = json.loads(read_start(path, MAX_BYTES))
            if data["format"] > FORMAT:
                raise SpoolError("the drop was made by a newer Spooler; restart the daemon and submit it again")
            return cls(
                _checked(*data["environment"].items()),
                int(data["umask"]) & 0o777,
                str(data["interpreter"]),
                parse_options(data["options"]),
                tuple(parse_options({"command": list(data["script"])}).command or ()) if data["script"] else (),
                (str(pool[0])[:32], parse_count(pool[1], least=1)) if (pool := data.get("pool")) else None,
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise SpoolError(f"{path.name} is damaged; submit the job again") from None
