"""Saves the submitter's own modules at the submit, and imports them in the job under the paths that they had.

The ``.sources`` file has a line of JSON with the submitter's interpreter and import path, a line with the index, and
then the modules' texts.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
import json
import linecache
import os
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType
from typing import BinaryIO, Callable, NamedTuple, TypeVar

from ..paths import SPOOLER_FOLDER

FORMAT = 1
SOURCES = ".sources"

_T = TypeVar("_T")


class Contents(NamedTuple):
    """The content of a ``.sources`` file."""

    python: str
    before: Sequence[str]
    """The entries before the standard import path."""
    after: Sequence[str]
    texts: Mapping[str, bytes]
    named: Mapping[str, str]
    """The files of modules that are not on the import path."""
    shown: Sequence[str]
    """The scripts and notebook cells that the pickled code came from, for tracebacks to quote."""


def encode(saved: Contents) -> bytes:
    files, offset = {}, 0
    for path, text in saved.texts.items():
        files[path] = offset, len(text)
        offset += len(text)
    header = {"format": FORMAT, **{key: getattr(saved, key) for key in ("python", "before", "after", "shown")}}
    lines = (json.dumps(line).encode() + b"\n" for line in (header, {"files": files, "named": saved.named}))
    return b"".join([*lines, *saved.texts.values()])


def decode(data: bytes) -> Contents:
    index = _Index(file := io.BytesIO(data))
    texts = {path: index.text(file, path) for path in index.files}
    return Contents(index.python, index.before, index.after, texts, index.named, list(index.shown))


def is_installed(path: str) -> bool:
    """Tells whether a path belongs to Python, Spooler or an installed package, and not to the user's own project."""
    folder = f"{path}/"
    is_known = folder.startswith((f"{os.path.dirname(os.__file__)}/", f"{SPOOLER_FOLDER}/"))
    return is_known or "/site-packages/" in folder or "/dist-packages/" in folder


def load_with(bundle: str, load: Callable[[], _T]) -> _T:
    """Calls ``load``, and if a module is missing, tries again with the sources that the job was submitted with.

    It uses those sources only if their file belongs to this user.
    """
    try:
        return load()
    except ModuleNotFoundError:
        path = os.path.join(bundle, SOURCES)
        if not os.path.exists(path) or os.lstat(path).st_uid != os.geteuid():
            raise
    with Sources(path).as_fallback():
        return load()


class _Index:
    """The header and the index of a ``.sources`` file, which is everything but the texts of the modules."""

    def __init__(self, file: BinaryIO) -> None:
        header = json.loads(file.readline())
        if header["format"] > FORMAT:
            raise ValueError("the sources were saved by a newer Spooler; upgrade this one, or submit the job again")
        self.python, self.before, self.after = header["python"], header["before"], header["after"]
        table = json.loads(file.readline())
        self.files, self.named, self._start = table["files"], table["named"], file.tell()
        self.shown = {path: entry for path in header["shown"] if (entry := _for_linecache(path, self.text(file, path)))}

    def text(self, file: BinaryIO, path: str) -> bytes:
        offset, size = self.files[path]
        file.seek(self._start + offset)
        return file.read(size)


_last_read: dict[tuple[int, ...], _Index] = {}
"""The index that was read last, by its file's identity and mtime.

A sweep's tasks share their file, and a loop's jobs have hard links to one, so their launcher reads it once.
"""


def _index_of(path: str) -> _Index:
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode):
        raise ValueError(f"{path} is not a regular file")
    if not (index := _last_read.get(stamp := (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns))):
        _last_read.clear()
        with open(path, "rb") as file:
            index = _last_read[stamp] = _Index(file)
    return index


def _for_linecache(path: str, text: bytes) -> tuple[int, None, list[str], str] | None:
    """Returns a ``linecache`` entry, so that tracebacks quote the saved lines and not the file as it is now."""
    try:
        lines = importlib.util.decode_source(text).removesuffix("\n").split("\n")
    except (SyntaxError, ValueError):
        return None
    return len(text), None, [f"{line}\n" for line in lines], path


class Sources:
    """A finder for ``sys.meta_path`` that imports modules from a ``.sources`` file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._index = _index_of(path)

    @property
    def python(self) -> str:
        return str(self._index.python)

    def install(self) -> None:
        """Gives this process the submitter's import path, and makes the saved modules win over the files on disk."""
        before, after = self._index.before, self._index.after
        known = [entry for entry in sys.path if entry not in after]
        sys.path[:] = dict.fromkeys([*before, *known, *after])
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        linecache.cache.update(self._index.shown)

    @contextlib.contextmanager
    def as_fallback(self) -> Iterator[None]:
        """Offers the saved modules only where a normal import fails, to load a result without the project at hand."""
        finder = _FallbackFinder(self, [*self._index.before, *self._index.after])
        sys.meta_path.append(finder)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)

    def text_of(self, path: str) -> bytes | None:
        if path not in self._index.files:
            return None
        with open(self.path, "rb") as file:
            return self._index.text(file, path)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        files, entries = self._index.files, list(sys.path if path is None else path)
        if name in self._index.named:
            return self._spec(name, self._index.named[name])
        stems = [f"{entry}/{name.rpartition('.')[2]}" for entry in entries] if files else []
        for position, stem in enumerate(stems):
            for file in filter(files.__contains__, (f"{stem}/__init__.py", f"{stem}.py")):
                earlier = PathFinder.find_spec(name, entries[:position])
                is_compiled = any(os.path.exists(file[:-3] + suffix) for suffix in EXTENSION_SUFFIXES)
                return None if is_compiled or (earlier and earlier.origin) else self._spec(name, file)
        gone = [stem for stem in stems if stem in self._folders and not os.path.isdir(stem)]
        if gone and not PathFinder.find_spec(name, entries):
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = gone
            return spec
        return None

    @cached_property
    def _folders(self) -> set[str]:
        folders: set[str] = set()
        for path in self._index.files:
            while (path := os.path.dirname(path)) not in folders:
                folders.add(path)
        return folders

    def _spec(self, name: str, file: str) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file, self))


class _FallbackFinder:
    """A finder that searches the submitter's import path, in the saved sources first and then on disk."""

    def __init__(self, sources: Sources, entries: list[str]) -> None:
        self._sources, self._entries = sources, entries

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        entries = self._entries if path is None else path
        return self._sources.find_spec(name, entries) or PathFinder.find_spec(name, entries)


class _Loader(SourceFileLoader):
    """Loads a module from its saved text."""

    def __init__(self, name: str, path: str, sources: Sources) -> None:
        super().__init__(name, path)
        self._sources = sources

    def get_data(self, path: str) -> bytes:
        text = self._sources.text_of(path)
        return super().get_data(path) if text is None else text

    def get_code(self, fullname: str) -> CodeType:
        """Compiles the saved text. It ignores ``__pycache__``, which matches the file as it is now."""
        text = self.get_data(self.path)
        if entry := _for_linecache(self.path, text):
            linecache.cache[self.path] = entry
        return compile(text, self.path, "exec", dont_inherit=True)
