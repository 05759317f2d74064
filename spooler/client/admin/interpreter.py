"""Checks that this installation can serve a shared spool: everyone must be able to run it, and only root change it."""

import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import spooler
from spooler.model.errors import SpoolError

_ADVICE = (
    "install Spooler where it can: sudo sh -c 'umask 022 && /usr/bin/python3 -m venv /opt/spooler"
    " && /opt/spooler/bin/pip install PATH_TO_THE_CLONE && /opt/spooler/bin/spoolctl install'"
    " (docs/guides/admin.md has the lines for conda and uv)"
)


def check() -> None:
    """Raises a SpoolError that names the first path with the wrong owner or mode."""
    for path in _loaded_paths():
        if problem := _problem_with(path, is_above=Path(sys.prefix).is_relative_to(path) and path != Path(sys.prefix)):
            raise SpoolError(f"{sys.executable} cannot serve a shared spool, since {problem}; {_ADVICE}")


def _loaded_paths() -> Iterator[Path]:
    """Yields every file that the daemon and the launchers may load, and each folder and link on the way to it."""
    package = Path(spooler.__file__).parent
    libraries = {Path(entry) for entry in sys.path[1:] if os.path.isdir(entry)} | {package}
    programs = [Path(sys.executable), Path(sys.executable).with_name("spoolctl"), Path(sys.prefix, "pyvenv.cfg")]
    ways = [*filter(os.path.lexists, programs), *sorted(libraries), *_conda_libraries()]
    seen = set()
    for way in ways:
        for path in (*reversed(way.parents), way):
            if path not in seen:
                seen.add(path)
                if path.is_symlink():
                    ways.append(path.parent / path.readlink())
                yield path
    for library in libraries:
        for folder, folders, files in os.walk(library):
            yield from (Path(folder, name) for name in (*folders, *files))


def _conda_libraries() -> list[Path]:
    """Returns the C libraries, such as SQLite, that a Python from conda loads in place of the system's.

    Each may be a hard link into a package cache, and so belong to the user who first downloaded it.
    """
    base = Path(sys.base_prefix)
    return sorted(base.glob("lib/*.so*")) if (base / "conda-meta").is_dir() else []


def _problem_with(path: Path, is_above: bool) -> str | None:
    """Returns what is wrong with a path's owner or mode, or None. ``is_above`` marks a parent of ``sys.prefix``."""
    try:
        found = path.lstat()
    except FileNotFoundError:
        return None
    if found.st_uid != 0:
        return f"uid {found.st_uid} owns {path}, and could run code as root"
    if stat.S_ISLNK(found.st_mode):
        return None
    is_open = found.st_mode & stat.S_IWOTH or (found.st_mode & stat.S_IWGRP and found.st_gid != 0)
    if is_open and not (is_above and found.st_mode & stat.S_ISVTX):  # in a sticky folder, root's entries are safe
        return f"others than root can write to {path}, and could run code as root"
    needed = stat.S_IROTH | (stat.S_IXOTH if found.st_mode & stat.S_IXUSR else 0)
    if found.st_mode & needed != needed and "__pycache__" not in path.parts:
        return f"users cannot {'read' if not found.st_mode & stat.S_IROTH else 'run'} {path}"
    return None
