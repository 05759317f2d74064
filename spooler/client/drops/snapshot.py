"""Saves a copy of a git checkout in a drop, for the ``snapshot`` option. ``executor/snapshot`` has the format.

Git says which files belong to the project: the tracked ones, and the others that it does not ignore.
"""

import os
import stat
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from spooler.client.git import GitCommand, GitFailed
from spooler.executor.snapshot import index
from spooler.executor.snapshot.index import File, Index
from spooler.model.checkout import Git, git_folders
from spooler.model.errors import SpoolError
from spooler.model.layout import JobFolder
from spooler.model.shared_files import SharedFile
from spooler.model.units import format_size, parse_size

DEFAULT_CAP = 100 << 20
GIT_TAKES = 20.0
_BLOCK = 4096
"""The least that a file takes in each copy."""
_PACK, _MOST_PACKS = 256 << 10, 16
_MOST_NAMED = 5
_PLACEHOLDERS = (".gitkeep", ".keep", ".gitignore", ".placeholder", "README", "README.md", "README.txt")
"""A folder with only these to copy is there for data or results, and stays in place as a whole."""


class Found(NamedTuple):
    """A file or a link that is to be copied."""

    stat: os.stat_result
    is_tracked: bool


class Project(NamedTuple):
    """The files that a snapshot is to have."""

    root: str
    source: str
    """Where they are read: ``root``, or the copy of it in which the submitter runs."""
    found: dict[str, Found]


def survey(root: str, source: str, option: bool | str, spool: Path, script: str | None) -> Project:
    """Finds a checkout's files without reading them, and raises if they are over the cap.

    ``script`` is the name of one that is copied even if git ignores it, provided that its folder is.
    """
    cap = parse_size(option) if isinstance(option, str) else DEFAULT_CAP
    try:
        names = dict(_names_in(source, ""))
    except GitFailed as error:
        raise SpoolError(f"cannot take a snapshot of {root}: {error}") from None
    in_spool = f"{spool}/".removeprefix(f"{root}/")
    names = {name: is_tracked for name, is_tracked in names.items() if not name.startswith(in_spool)}
    if len(names) * _BLOCK > 2 * cap:  # too many even to measure quickly
        raise SpoolError(_too_large(root, cap, dict.fromkeys(names, 0)))
    found = dict(_existing(root, source, names))
    needed = index.folders_of(name for name in found if os.path.basename(name) not in _PLACEHOLDERS)
    found = {name: each for name, each in found.items() if os.path.dirname(name) in needed}
    if script and script not in found and os.path.dirname(script) in needed:
        found |= _existing(root, source, {script: False})
    sizes = {name: each.stat.st_size for name, each in found.items()}
    if sum(max(size, _BLOCK) for size in sizes.values()) > cap:
        raise SpoolError(_too_large(root, cap, sizes))
    return Project(root, source, found)


def _names_in(source: str, folder: str) -> Iterator[tuple[str, bool]]:
    """Yields the names that git lists, each with whether it is tracked. Submodules and other clones are entered."""
    words = "ls-files", "-z", "-t", "--stage", "--cached", "--others", "--exclude-standard"
    for line in os.fsdecode(GitCommand(f"{source}/{folder}", *words).output(GIT_TAKES)).split("\0")[:-1]:
        is_tracked = not line.startswith("?")
        name = folder + (line.partition("\t")[2] if is_tracked else line[2:])
        if not (name.endswith("/") or (is_tracked and line[2:].startswith("160000"))):
            if "__pycache__/" not in name:
                yield name, is_tracked
        elif os.path.lexists(f"{source}/{(name := name.rstrip('/'))}/.git"):
            yield from _names_in(source, f"{name}/")
        else:  # a submodule in a job's copy has no repository
            for parent, _, files in os.walk(f"{source}/{name}"):
                if "__pycache__" not in parent:
                    yield from ((f"{parent}/{file}"[len(source) + 1 :], True) for file in files)


def _existing(root: str, source: str, names: Mapping[str, bool]) -> Iterator[tuple[str, Found]]:
    """Leaves out what was deleted, what lies behind a link, and the links by which a job's copy reaches the project."""
    links = {folder for folder in index.folders_of(names) if folder and os.path.islink(f"{source}/{folder}")}
    for name, is_tracked in sorted(names.items()):
        if links and not links.isdisjoint(index.folders_of([name])):
            continue
        try:
            found = os.lstat(path := f"{source}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise _unreadable(name, error) from None
        if stat.S_ISREG(found.st_mode) or (stat.S_ISLNK(found.st_mode) and os.readlink(path) != f"{root}/{name}"):
            yield name, Found(found, is_tracked)


def _unreadable(name: str, error: OSError) -> SpoolError:
    return SpoolError(f"cannot copy {name} into the snapshot: {error.strerror}; add it to .gitignore to leave it out")


def _too_large(root: str, cap: int, sizes: Mapping[str, int]) -> str:
    """Returns the refusal, with the largest files or else the folders that have the most."""
    total, largest = sum(max(size, _BLOCK) for size in sizes.values()), Counter(sizes).most_common(_MOST_NAMED)
    named = [f"{name} ({format_size(size)})" for name, size in largest if size > total / 1000]
    parts = [f"its largest files are {', '.join(named)}"] if named else []
    if sum(size for _, size in largest) < total / 2:
        fullest = Counter(name.partition("/")[0] + "/" if "/" in name else "./" for name in sizes).most_common(3)
        parts.append("most of its files are in " + ", ".join(f"{folder} ({count:,})" for folder, count in fullest))
    return (
        f"a snapshot of {root} would take {format_size(total)}, and may take {format_size(cap)}; {'; '.join(parts)}. "
        "Add data and results to .gitignore (and git rm --cached them, if they are tracked): the job still reaches "
        f"them. Or allow more with --snapshot={(2 * total >> 20) + 1}M"
    )


class Snapshot(NamedTuple):
    """A project's files as they have been read."""

    listing: Index
    contents: dict[str, bytes]

    def put(self, folder: JobFolder) -> None:
        """Adds it to a drop. What other jobs have already is only linked."""
        packs: dict[int, list[bytes]] = {}
        for name, file in self.listing.files.items():
            packs.setdefault(file.pack, []).append(self.contents[name])
        for number, parts in packs.items():
            SharedFile.of(b"".join(parts)).put(folder.path / index.pack_name(number), 0o400)
        SharedFile.of(self.listing.encode()).put(folder.snapshot, 0o400)


def read(project: Project, git: Git, aliases: list[str], replaced: Mapping[str, bytes]) -> Snapshot:
    """Reads the project's files, apart from those whose bytes are given in ``replaced``."""
    root, source, found = project
    total = sum(each.stat.st_size for each in found.values())
    ends = [0] * min(1 << (total // _PACK).bit_length(), _MOST_PACKS)  # a number that seldom changes
    files, links, contents = {}, {}, {}
    for name, (facts, is_tracked) in found.items():
        try:
            if stat.S_ISLNK(facts.st_mode):
                links[name] = os.readlink(f"{source}/{name}")
                continue
            data = contents[name] = replaced.get(name) or Path(source, name).read_bytes()
        except FileNotFoundError:
            continue
        except OSError as error:
            raise _unreadable(name, error) from None
        pack = zlib.crc32(os.fsencode(name)) % len(ends)
        files[name] = File(pack, ends[pack], len(data), facts.st_mode & 0o777 | 0o400, facts.st_mtime_ns, is_tracked)
        ends[pack] += len(data)
    folders = index.folders_of([*files, *links])
    entries = {os.path.join(folder, name) for folder in folders for name in os.listdir(f"{source}/{folder}")}
    others = entries - folders - files.keys() - links.keys()
    left = sorted(name for name in others if os.path.basename(name) not in index.NEVER_LINKED)
    repository = os.path.realpath(git_folders(root)[1])
    return Snapshot(Index(root, aliases, files, links, left, git.commit, git.branch, repository), contents)
