"""Saves the submitter's own Python sources for a function job, and nothing that is installed.

The import path may hold a home folder, or a project with a million data files. So a subfolder is entered only if it is
a package, or if some import statement names it.
"""

import linecache
import os
import re
import site
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from spooler.executor.paths import PYTHONPATH_SUFFIX
from spooler.executor.serialization import sources
from spooler.model.errors import SpoolError
from spooler.model.shared_files import SharedFile
from spooler.model.units import format_size

DEFAULT_CAP = 20 << 20

_IMPORT = re.compile(rb"\b(?:from|import|import_module)\b[^\n]*")
_TIMESTAMP_RESOLUTION = 50_000_000  # nanoseconds within which a second edit might leave a file's times as they are

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Source:
    """A source file's bytes, and the words in its import statements."""

    text: bytes
    imported: frozenset[str]


class Project:
    """The submitter's own sources. It caches what it has read, so a later submit costs one ``stat`` for each file."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read: dict[str, tuple[object, Any]] = {}
        self._modules: tuple[object, dict[str, str]] = None, {}
        self._origins: dict[str, str | None] = {}
        self._last: tuple[object, SharedFile] | None = None

    def save(self, names: Collection[str], origins: Collection[str], cap: int | None) -> SharedFile:
        """Returns them as the contents of a drop's sources file.

        ``names`` are the names that the pickled code uses, and ``origins`` the files that it comes from. ``cap`` is the
        most bytes allowed; with None, only the import path is recorded.
        """
        with self._lock:
            before, after = _import_path()
            roots = [entry for entry in (*before, *after) if not sources.is_installed(entry)]
            loaded = self._loaded(roots) if cap else {}
            texts, loaded = self._texts(roots, loaded, names, cap) if cap else ({}, {})
            named = {name: file for name, file in loaded.items() if not _is_found(name, file, roots, loaded)}
            cells = {name: "".join(linecache.getlines(name)) for name in sorted(origins) if cap and name not in texts}
            texts |= {name: text.encode(errors="replace") for name, text in cells.items() if text}
            content = sources.Contents(sys.executable, before, after, texts, named, sorted(texts.keys() & origins))
            if not self._last or self._last[0] != content:
                self._last = content, SharedFile.of(sources.encode(content))
            return self._last[1]

    def retake(self, saved: sources.Contents) -> bytes:
        """Returns earlier sources, perhaps another process's, with their modules as they are now and any new ones.

        A file that is gone keeps its text, and so does a script whose functions were pickled whole.
        """
        roots = [entry for entry in (*saved.before, *saved.after) if not sources.is_installed(entry)]
        folders = {part for path in saved.texts for part in os.path.dirname(path).split("/")}
        cap = max(DEFAULT_CAP, 2 * sum(map(len, saved.texts.values())))
        texts, _ = self._texts(roots, dict(saved.named), folders, cap)
        texts = {**saved.texts, **texts, **{path: saved.texts[path] for path in saved.shown}}
        return sources.encode(saved._replace(texts=texts))

    def _loaded(self, roots: list[str]) -> dict[str, str]:
        """Returns the file of each of the project's modules that has been imported, by the module's name."""
        if self._modules[0] != (state := (len(sys.modules), next(reversed(sys.modules)), roots)):
            specs = {name: _spec_of(module) for name, module in list(sys.modules.items())}
            files = {name: str(spec.origin) for name, spec in specs.items() if getattr(spec, "name", None) == name}
            own = {name: os.path.abspath(file) for name, file in files.items() if file.endswith(".py")}
            self._modules = state, {name: file for name, file in own.items() if not sources.is_installed(file)}
        return self._modules[1]

    def _texts(
        self, roots: list[str], loaded: dict[str, str], names: Collection[str], cap: int
    ) -> tuple[dict[str, bytes], dict[str, str]]:
        """Reads the sources to copy, and returns them by path, with the file of each known module by name.

        The known modules are those in ``loaded``, and those that an editable install would supply.
        """
        wanted = {*names, *(part for name in loaded for part in name.split("."))}
        packages = (os.path.dirname(file) for file in loaded.values() if file.endswith("/__init__.py"))
        files, folders, seen = list(loaded.values()), [*roots, *packages], set()
        passed_over: set[str] = set()
        texts: dict[str, bytes] = {}
        size = 0
        while files or folders:
            for file in files:
                if file not in texts and (source := self._cached(file, lambda path: _source(path, cap))):
                    texts[file] = source.text
                    wanted |= source.imported
                    if (size := size + len(source.text)) > cap:
                        raise _too_large(texts, roots, cap)
            editable = (
                {name: top for name in wanted - loaded.keys() if (top := self._editable(name))} if _finders() else {}
            )
            loaded, files = loaded | editable, list(editable.values())
            folders += [os.path.dirname(file) for file in files if file.endswith("/__init__.py")]
            for folder in folders:
                if (real := os.path.realpath(folder) if os.path.islink(folder) else folder) not in seen:
                    seen.add(real)
                    found, inner = self._cached(folder, _listing) or ((), ())
                    files += found
                    passed_over.update(inner)
            folders = [f for f in passed_over if os.path.basename(f) in wanted or os.path.isfile(f"{f}/__init__.py")]
            passed_over.difference_update(folders)
        return dict(sorted(texts.items())), loaded

    def _editable(self, name: str) -> str | None:
        """Returns the source file that an editable install supplies for a top-level name, or None."""
        if name not in self._origins:
            specs = (finder.find_spec(name, None) for finder in _finders() if name.isidentifier())
            origin = next((str(spec.origin) for spec in specs if spec), "")
            self._origins[name] = origin if origin.endswith(".py") and not sources.is_installed(origin) else None
        return self._origins[name]

    def _cached(self, path: str, read: Callable[[str], _T]) -> _T | None:
        """Returns ``read(path)``, reading again only if the file has changed. Returns None if it is unreadable."""
        try:
            found, now = os.stat(path), time.time_ns()
            stamp = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
            if self._read.get(path, (None,))[0] != stamp:
                self._read[path] = stamp if now - found.st_ctime_ns > _TIMESTAMP_RESOLUTION else None, read(path)
        except OSError:
            return None  # a file that cannot be read could not be imported either
        value: _T = self._read[path][1]
        return value


def _finders() -> list[Any]:
    """Returns the import finders of editable installs. Asking any other finder might have side effects."""
    return [finder for finder in sys.meta_path if "editable" in getattr(finder, "__module__", "")]


def _spec_of(module: object) -> Any:
    """Returns a module's ``__spec__``, without triggering a lazy module that loads itself when it is touched."""
    try:
        return object.__getattribute__(module, "__spec__")
    except AttributeError:
        return None


def _import_path() -> tuple[list[str], list[str]]:
    """Returns the entries that the submitter added to ``sys.path``, before and after the standard library."""
    return _added_to(os.getcwd(), *(entry for entry in sys.path if isinstance(entry, str)))


@lru_cache(maxsize=1)
def _added_to(cwd: str, *path: str) -> tuple[list[str], list[str]]:
    entries = list(dict.fromkeys(os.path.normpath(os.path.join(cwd, entry)) for entry in path))
    standard = os.path.dirname(os.__file__)
    split = entries.index(standard) if standard in entries else 0
    usual = (standard, f"{standard}/lib-dynload", site.getusersitepackages(), *site.getsitepackages())
    added = {e for e in entries if e not in usual and not re.search(r"/python\d+t?\.zip$|\.__path_hook__$", e)}
    added = {e for e in added if not e.endswith(PYTHONPATH_SUFFIX)}  # the job's own launcher adds that again
    return [e for e in entries[:split] if e in added], [e for e in entries[split:] if e in added]


def _is_found(name: str, file: str, roots: list[str], loaded: dict[str, str]) -> bool:
    """Returns whether a plain import would find the module in this file.

    It would not for a module that was loaded by its path, or by the finder of an editable install.
    """
    stem = file.removesuffix(".py").removesuffix("/__init__")
    parent, _, last = name.rpartition(".")
    beside = loaded.get(parent, "").removesuffix("__init__.py") + last
    return stem == beside or any(stem == os.path.join(root, *name.split(".")) for root in roots)


def _listing(folder: str) -> tuple[list[str], list[str]]:
    """Returns the Python files in a folder, and the subfolders that could be imported."""
    with os.scandir(folder) as found:
        entries = [e for e in found if e.name.isidentifier() or (e.name.endswith(".py") and e.name[0] != ".")]
    folders = [e.path for e in entries if e.is_dir() and e.name != "__pycache__" and not sources.is_installed(e.path)]
    return [entry.path for entry in entries if entry.name.endswith(".py") and entry.is_file()], folders


def _source(path: str, cap: int) -> _Source:
    if (size := os.path.getsize(path)) > cap:
        raise _refusal(cap, f"{path} alone has {format_size(size)}")
    text = Path(path).read_bytes()
    return _Source(text, frozenset(re.findall(r"\w+", b" ".join(_IMPORT.findall(text)).decode(errors="replace"))))


def _too_large(texts: dict[str, bytes], roots: list[str], cap: int) -> SpoolError:
    sizes: Counter[str] = Counter()
    for path, text in texts.items():
        root = max((root for root in roots if path.startswith(f"{root}/")), key=len, default=os.path.dirname(path))
        sizes[f"{root}/{path[len(root) + 1 :].partition('/')[0]}"] += len(text)
    return _refusal(cap, f"most of it is in {sizes.most_common(1)[0][0]}")


def _refusal(cap: int, evidence: str) -> SpoolError:
    return SpoolError(
        f"the project's Python sources come to more than {format_size(cap)} ({evidence}), so nothing was submitted; "
        'allow more with Spool(snapshot="200M"), or import them in place with Spool(snapshot=False)'
    )
