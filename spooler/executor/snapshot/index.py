"""The format of a snapshot: an index, and a few packs that hold the files' bytes end to end.

Jobs share these files by hard links. The packs hold no names or times, so an edit of one file changes only its pack.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable
from typing import NamedTuple

FORMAT = 1
NAME = ".snapshot"
"""The name of the index in a job's folder."""
NEVER_LINKED = (".git", "__pycache__")
"""A copy has its own of these. The real ones would give the job another commit, or other code."""
CODE = (
    *(".py", ".sh", ".bash", ".sbatch", ".slurm", ".R", ".jl", ".pl", ".js", ".mk", "Makefile"),
    *(".ipynb", ".pyx", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".rs", ".go", ".f90", ".m"),
    *(".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin", ".env"),
)
"""How the names of code and of configs end."""


class File(NamedTuple):
    """A regular file of the project, and where its bytes are."""

    pack: int
    offset: int
    size: int
    mode: int
    mtime_ns: int
    is_tracked: bool


class Index(NamedTuple):
    """What a snapshot holds. Every name is relative to ``root``."""

    root: str
    """The top folder of the project, with no links in its path."""
    aliases: list[str]
    """Other ways to write ``root``."""
    files: dict[str, File]
    links: dict[str, str]
    """The project's own symbolic links, with their targets."""
    left_in_place: list[str]
    """What else was in the folders of those files: all that git ignores, and folders with nothing to copy."""
    commit: str | None
    branch: str | None
    repository: str
    """The folder that has git's objects."""

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **self._asdict()}).encode()

    def folders(self) -> set[str]:
        return folders_of([*self.files, *self.links])


def folders_of(names: Iterable[str]) -> set[str]:
    """Returns the folders that have one of these names in or beneath them. The root is the empty name."""
    found = {""}
    for name in names:
        while (name := name.rpartition("/")[0]) not in found:
            found.add(name)
    return found


def pack_name(number: int) -> str:
    return f"{NAME}-{number}"


def read(folder: str) -> Index:
    """Reads the index in a job's folder. It raises a ValueError if that is damaged."""
    with open(f"{folder}/{NAME}", "rb") as file:
        return _decode(file.read())


@functools.lru_cache(maxsize=1)  # a launcher runs the tasks of one sweep in a row
def _decode(data: bytes) -> Index:
    try:
        found = json.loads(data)
        if found["format"] > FORMAT:
            raise ValueError("it was made by a newer Spooler")
        found["files"] = {name: File(*fields) for name, fields in found["files"].items()}
        return Index(*(found[field] for field in Index._fields))
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{NAME} is damaged") from None


class Packs:
    """Reads files' bytes from the packs in a job's folder, in a ``with`` block."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._open: dict[int, int] = {}

    def __enter__(self) -> Packs:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self._open.values():
            os.close(descriptor)

    def _descriptor(self, file: File) -> int:
        if file.pack not in self._open:
            self._open[file.pack] = os.open(f"{self._folder}/{pack_name(file.pack)}", os.O_RDONLY)
        return self._open[file.pack]

    def unpack(self, file: File, path: str) -> None:
        """Creates a file with these bytes, this mode and this time."""
        target, done = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), 0
        try:
            while done < file.size:
                if not (sent := os.sendfile(target, self._descriptor(file), file.offset + done, file.size - done)):
                    raise ValueError(f"{pack_name(file.pack)} is cut short")
                done += sent
            os.fchmod(target, file.mode)
            os.utime(target, ns=(file.mtime_ns, file.mtime_ns))
        finally:
            os.close(target)

    def is_same(self, file: File, path: str) -> bool:
        """Tells whether there is a regular file with these bytes at ``path``."""
        try:
            if not os.path.isfile(path) or os.path.getsize(path) != file.size:
                return False
            with open(path, "rb") as other:
                blocks = enumerate(iter(lambda: other.read(1 << 20), b""))
                pack = self._descriptor(file)
                return all(data == os.pread(pack, len(data), file.offset + (number << 20)) for number, data in blocks)
        except OSError:
            return False
