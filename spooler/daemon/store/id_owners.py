"""Lists which user was given each job id, in a file outside the ledger.

A rebuild cannot learn that from the job folders, since users can name their folders as they like.
"""

import contextlib
import json
import os
from pathlib import Path

from spooler.host.rights import acting_as
from spooler.model import durable

_LEASE = 100
"""How many ids one line, and so one sync, assigns to a user. A rebuild skips those that were not used."""


class IdOwners:
    """The list of owners, a file of lines ``[FIRST, LAST, USER]``.

    Each line is on the disk before a job has one of its ids. Later lines override earlier ones.
    """

    def __init__(self, path: Path, last_id: int) -> None:
        self._path = path
        self._highest = last_id
        self._user, self._leased = "", range(0)

    def assign(self, job_id: int, user: str) -> None:
        """Makes sure that the file gives this id to this user, with a new lease if the current one lacks it."""
        is_leased = user == self._user and job_id in self._leased
        if not is_leased and job_id <= self._highest:  # its first commit failed, and higher ids were assigned since
            self.write([(job_id, job_id, user)])
        elif not is_leased:
            self._leased = range(0)
            self.write([(job_id, job_id + _LEASE - 1, user)])
            self._user, self._leased = user, range(job_id, job_id + _LEASE)
        self._highest = max(self._highest, job_id)

    def write(self, leases: list[tuple[int, int, str]]) -> None:
        lines = "".join(f"\n{json.dumps(lease)}" for lease in leases)  # the newline closes a line that was cut short
        with acting_as(None):
            is_new = not self._path.exists()
            with open(os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w") as file:
                file.write(lines)
            for path in (self._path, *[self._path.parent] * is_new):
                durable.sync(path)

    def look_up(self, job_ids: set[int]) -> tuple[dict[int, str], int, range]:
        """Returns the known owners of these ids, the highest id that may be in use, and the last lease's spare ids."""
        owners: dict[int, str] = {}
        highest, spare = 0, range(0)
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):
                    first, last, user = json.loads(line)
                    owners |= dict.fromkeys(job_ids.intersection(range(first, last + 1)[:_LEASE]), user)
                    highest = max(highest, last)
                    spare = range(first + 1, last + 1) or spare
        return owners, highest, spare
