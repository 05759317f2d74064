"""Lets a function give its GPUs back while its result waits for room on the disk.

A card is free only once the process that used it has ended or has executed another program. So the result is pickled
into memory, and the process replaces itself with a new interpreter that only writes it out when it can.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import sys
from typing import Any, Callable, NoReturn

from ..paths import BOOT
from ..protocol import Cgroup, append_line
from ..system import cgroup, disk, kernel_files

_MFD_CLOEXEC = 1


class ResultKeeper:
    """Holds in memory a result that did not fit on the disk."""

    def __init__(self, group: Cgroup | None) -> None:
        self.copy: int | None = None
        """The descriptor of the result in memory, if it is there."""
        self._group = group
        self._room = 0

    def saves(self, path: str, write: Callable[[Any], object]) -> bool:
        """Writes the result to ``path`` or else to memory. Returns False if it could do neither."""
        try:
            disk.replace(path, write)
            return True
        except OSError as error:
            if not disk.is_full(error):
                return False
        self._room = self._free_memory() // 2  # a copy that got the job killed would lose the result
        create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda-forge's Python has no os.memfd_create
        if not create or (descriptor := create(b"result", _MFD_CLOEXEC)) < 0:
            return False
        with contextlib.suppress(OSError), open(descriptor, "wb") as self._file:
            write(self)
            self._file.flush()
            self.copy = os.dup(descriptor)
        return self.copy is not None

    def write(self, data: Any) -> int:
        """Adds to the copy, as a file's ``write`` does."""
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        return self._file.write(data)

    def _free_memory(self) -> int:
        available = kernel_files.read("/proc", "meminfo").partition("MemAvailable:")[2].split()
        free = int(available[0]) << 10 if available else 0
        limit = cgroup.memory_limit(self._group) if self._group else None
        return min(free, limit - cgroup.memory_in_use(self._group)) if limit and self._group else free

    def hand_over(self, result: str, verdict_path: str, verdict: bytes, exit_code: int) -> NoReturn:
        """Replaces this process with one that writes the result, if that is still to do, and then the verdict."""
        if self.copy is not None:
            os.dup2(self.copy, 0)
        arguments = ["" if self.copy is None else result, verdict_path, verdict.decode(), str(exit_code)]
        with contextlib.suppress(OSError):
            os.execv(sys.executable, [sys.executable, "-I", "-S", BOOT, "--keep-result", *arguments])
        main(*arguments)


def main(result: str, verdict_path: str, verdict: str, exit_code: str) -> NoReturn:
    """Copies stdin to ``result``, if that names a file, and writes the verdict, each as soon as there is room."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # a driver's descriptors may have come through the exec
    if result:
        disk.when_there_is_room(lambda: disk.replace(result, _copy_stdin), watching=os.path.dirname(result))
    disk.when_there_is_room(lambda: write_verdict(verdict_path, verdict.encode()))
    os._exit(int(exit_code))


def _copy_stdin(file: Any) -> None:
    os.lseek(0, 0, os.SEEK_SET)
    while data := os.read(0, 1 << 20):
        file.write(data)


def write_verdict(path: str, line: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o666)
    try:
        append_line(descriptor, line)
    finally:
        os.close(descriptor)
