"""Files that many drops have alike. Each is written and synced once, and the drops hold links to it."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from spooler.model import durable
from spooler.model.layout import STORE
from spooler.model.text import read_start

_UNUSED_KEPT = 8  # the daemon takes each environment out of its drop, and the next drop will want it again
_COMPARED = 64 << 10


class SharedFile(NamedTuple):
    data: bytes
    digest: str

    @classmethod
    def of(cls, data: bytes) -> "SharedFile":
        return cls(data, hashlib.sha256(data).hexdigest())

    def put(self, target: Path, mode: int) -> None:
        """``target`` is in a drop, beside which the store lies."""
        store = target.parent.with_name(STORE)
        kept = f"{store}/{self.digest}"
        with contextlib.suppress(OSError):
            if self._is_in(kept):
                os.link(kept, target)
                return
        durable.create(target, self.data, mode)
        with contextlib.suppress(OSError):  # the next job then gets a copy of its own, too
            store.mkdir(0o700, exist_ok=True)
            tidy(store, _UNUSED_KEPT)
            Path(kept).unlink(missing_ok=True)  # damaged, or with all the links that a file can have
            os.link(target, kept)

    def _is_in(self, path: str) -> bool:
        """Someone may have edited it, through the link in a job's folder."""
        if os.stat(path).st_size != len(self.data):
            return False
        return len(self.data) > _COMPARED or read_start(path, _COMPARED) == self.data


def tidy(store: Path, keeping: int = 0) -> None:
    """Remove what no job holds, but for the newest few."""
    found = ((entry.stat(), entry.path) for entry in os.scandir(store))
    unused = sorted((facts.st_ctime_ns, path) for facts, path in found if facts.st_nlink == 1)
    for _, path in unused[::-1][keeping:]:
        os.unlink(path)
