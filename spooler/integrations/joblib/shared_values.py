"""Writes each large value of a ``Parallel`` call to one temporary file, which all its batches then name."""

import contextlib
import copy
import fcntl
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import joblib
from joblib._memmapping_reducer import _get_backing_memmap, _reduce_memmap_backed

from spooler.executor import joblib_batch
from spooler.executor.serialization import pickles

_PLAIN = {str, bytes, int, float, bool, type(None)}


class _InFile:
    """Stands for a list among a call's arguments, since a pickler offers no list to a reducer."""

    def __init__(self, reduction: Any) -> None:
        self._reduction = reduction

    def __reduce__(self) -> Any:
        return self._reduction


class SharedValues:
    """The temporary folder of one call. The parameters are ``Parallel``'s own.

    A file is named by its content, and stays for as long as a live batch or the newest one uses it. This process keeps
    the folder's lock, by which the batches know that it lives.
    """

    def __init__(self, temp_folder: str | None, max_nbytes: int | None, mmap_mode: str | None) -> None:
        parent = temp_folder or os.environ.get("JOBLIB_TEMP_FOLDER")
        if parent:
            os.makedirs(parent, exist_ok=True)
        self.folder = os.path.abspath(tempfile.mkdtemp(prefix="spooler-joblib-", dir=parent))
        self._lock = open(os.path.join(self.folder, joblib_batch.LOCK), "wb")  # noqa: SIM115
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        self._most_bytes = max_nbytes
        self._mode = "c" if mmap_mode == "r" else mmap_mode  # a function may write to its argument, as in a loop
        self._paths: dict[int, tuple[object, str]] = {}
        """By a value's id, the value and its file. Holding the value keeps its id from being used again."""
        self._used: dict[object, set[int]] = {}
        """For each batch that has not ended, the ids of its values."""
        self._newest: set[int] = set()
        """Those of the newest batch, which the next is likely to use."""

    def prepare(self, batch: object, calls: Any) -> tuple[Any, pickles.Reducer]:
        """Returns a copy of joblib's ``BatchedCalls`` to submit, and the reducer to pickle it with."""
        used = self._newest = self._used.setdefault(batch, set())
        stand_ins: dict[int, object] = {}

        def argument(value: object) -> object:
            if type(value) in (list, tuple) and id(value) not in stand_ins:
                stand_ins[id(value)] = _InFile(self._in_file(used, value)) if self._is_large(value) else value
            return stand_ins.get(id(value), value)

        calls = copy.copy(calls)
        calls.items = [
            (function, tuple(map(argument, args)), {name: argument(value) for name, value in kwargs.items()})
            for function, args, kwargs in calls.items
        ]
        return calls, functools.partial(self._reduce, used)

    def release(self, batch: object) -> None:
        """Notes that a batch has ended, and deletes the files that no other uses."""
        self._used.pop(batch, None)
        unused = set(self._paths).difference(self._newest, *self._used.values())
        paths = {self._paths.pop(key)[1] for key in unused}
        for path in paths - {path for _, path in self._paths.values()}:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.close()
        self._paths.clear()

    def _reduce(self, used: set[int], found: Any, usual: Callable[[object], Any]) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy and type(found) in (numpy.ndarray, numpy.memmap):
            backing = _get_backing_memmap(found)
            if isinstance(backing, numpy.memmap) and backing.filename and backing.mode != "c":
                return _reduce_memmap_backed(found, backing)  # the calls may be meant to write to it
        elif type(found).__module__ != "pyarrow.lib" or not hasattr(found, "nbytes"):  # pandas keeps text in these
            return usual(found)
        return self._in_file(used, found) if self._is_large(found) else usual(found)

    def _is_large(self, value: Any) -> bool:
        """Values that hold the user's own objects never count, since only the submit's pickler can send those."""
        if id(value) in self._paths:
            return True
        if self._most_bytes is None:
            return False
        if isinstance(value, list | tuple):
            items = value
        elif getattr(getattr(value, "dtype", None), "hasobject", False):
            items = value.ravel()
        else:
            return bool(value.nbytes > self._most_bytes)
        return set(map(type, items)) <= _PLAIN and sum(map(sys.getsizeof, items)) > self._most_bytes

    def _in_file(self, used: set[int], value: object) -> Any:
        if id(value) not in self._paths:
            path = os.path.join(self.folder, joblib.hash(value))
            if not os.path.exists(path):
                joblib.dump(value, f"{path}.new")
                os.rename(f"{path}.new", path)
            self._paths[id(value)] = value, path
        used.add(id(value))
        return joblib_batch.load, (self._paths[id(value)][1], self._mode)
