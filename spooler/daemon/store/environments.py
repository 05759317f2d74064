"""Stores the submitters' environments, in files named ``USER/DIGEST`` that only the daemon's user can read.

The URLs of ``notify`` are in the same files. They are kept outside the ledger. No job's folder has them, so a rebuild
could not find them if they were lost with it.
"""

import contextlib
import os
import zlib
from collections.abc import Container
from pathlib import Path

from spooler.daemon.store.job_spec import JobSpec
from spooler.host.rights import acting_as
from spooler.model import durable
from spooler.model.errors import SpoolError
from spooler.model.status import Status
from spooler.model.submission import Environment

GONE = "the environment that it was submitted with is gone; submit it anew"


class Environments:
    """The folder of stored environments. A user's jobs with the same environment share one file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @staticmethod
    def name_for(job: Status, spec: JobSpec) -> str | None:
        """The name of the file that a job's environment is stored in, or None if it needs no file.

        A copy of a client's job runs in the login environment. It gets a file with no variables, so that a rebuild can
        tell that case from an environment that was lost. So does any other drop that has URLs to keep.
        """
        if spec.environment:
            return f"{job.user}/{spec.environment.digest}"
        return _login(job.user, job.id, job.drop) if spec.python or spec.options.notify else None

    def keep(self, name: str, spec: JobSpec) -> None:
        """Stores a job's environment unless it is there already. It is on the disk when this returns."""
        path = f"{self._folder}/{name}"
        data = spec.environment.data if spec.environment else "\n".join(spec.options.notify).encode()
        with acting_as(None):
            with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                if file.read() == data:
                    return
            self._write(Path(path), data)

    def _write(self, path: Path, data: bytes) -> None:
        for folder in (self._folder, path.parent):
            durable.make_folder(folder, 0o700)
        (temporary := path.with_name(".new")).unlink(missing_ok=True)
        durable.create(temporary, data, 0o600)
        durable.rename(temporary, path)
        try:
            durable.sync(path.parent)
        except OSError:
            path.unlink()  # or the next try would assume that it is synced
            raise

    def read(self, user: str, digest: str) -> Environment | None:
        """Returns a stored environment, or None if it is gone or damaged."""
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, SpoolError), acting_as(None):
            found = Environment.decode((self._folder / user / digest).read_bytes())
            return found if found.digest == digest else None
        return None

    def urls_of_login(self, name: str) -> tuple[str, ...]:
        """Returns the URLs of a job that runs in the login environment, or none if their file is gone."""
        with contextlib.suppress(FileNotFoundError), acting_as(None):
            return tuple((self._folder / name).read_bytes().decode(errors="replace").splitlines())
        return ()

    def is_login(self, user: str, job_id: int, drop: str) -> bool:
        with acting_as(None):
            return (self._folder / _login(user, job_id, drop)).exists()

    def remove_all_but(self, in_use: Container[str]) -> None:
        for folder, _, names in os.walk(self._folder):
            for name in names:
                if f"{os.path.basename(folder)}/{name}" not in in_use:
                    with contextlib.suppress(OSError):  # the next clean tries again
                        os.unlink(f"{folder}/{name}")


def _login(user: str, job_id: int, drop: str) -> str:
    """The name of the file that marks a job as running in the login environment.

    It includes a hash of the drop's name, because an id whose commit failed may go to another drop.
    """
    return f"{user}/login-{job_id}-{zlib.crc32(os.fsencode(drop)):08x}"
