"""Stores once the files that many drops have in common. Each is written and synced once, and the drops link to it."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from spooler.model import durable
from spooler.model.digest import digest_of
from spooler.model.layout import STORE
from spooler.model.text import read_start

_UNUSED_KEPT = 8  # the daemon takes each environment out of its drop, and the next drop will want it again
_COMPARED = 64 << 10


class SharedFile(NamedTuple):
    """The contents of a file that many drops may share, with the digest that names it in the store."""

    data: bytes
    digest: str

    @classmethod
    def of(cls, data: bytes) -> "SharedFile":
        return cls(data, digest_of(data))

    def put(self, target: Path | str, mode: int) -> None:
        """Creates ``target``, as a hard link to the stored copy if there is one.

        ``target`` must be directly inside a drop, since the store is the folder beside that drop.
        """
        store = f"{os.path.dirname(os.path.dirname(target))}/{STORE}"
        kept = f"{store}/{self.digest}"
        with contextlib.suppress(OSError):
            if self._is_in(kept):
                os.link(kept, target)
                return
        durable.create(target, self.data, mode)
        with contextlib.suppress(OSError):  # the next job then gets a copy of its own, too
            Path(store).mkdir(0o700, exist_ok=True)
            tidy(Path(store), _UNUSED_KEPT)
            Path(kept).unlink(missing_ok=True)  # damaged, or with all the links that a file can have
            os.link(target, kept)

    def _is_in(self, path: str) -> bool:
        """Returns whether the stored file still has this data.

        Someone may have edited it through the link in a job's folder. Of a large file only the size is compared.
        """
        if os.stat(path).st_size != len(self.data):
            return False
        return len(self.data) > _COMPARED or read_start(path, _COMPARED) == self.data


def tidy(store: Path, keeping: int = 0) -> None:
    """Removes the stored files that no job links to, except for the newest ``keeping`` of them."""
    found = ((entry.stat(), entry.path) for entry in os.scandir(store))
    unused = sorted((facts.st_ctime_ns, path) for facts, path in found if facts.st_nlink == 1)
    for _, path in unused[::-1][keeping:]:
        os.unlink(path)
