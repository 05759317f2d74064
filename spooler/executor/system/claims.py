"""The ``.claims`` file of a sweep with ``chunksize = "auto"``, which says which task makes each call.

A task claims the next call by appending its own number. The place at which that lands is the call's number, so tasks
need no lock, and a claim outlives its process. The file holds no pickle. It has three parts:

- the id of the boot in which it was last used;
- a **reservation** for each possible task: it has begun no call from this number on;
- the claims, each as the task's number plus one.

A claim is not synced, since that would cost more than a short call does. Instead a task syncs a reservation that
reaches a little ahead. After a power cut, the reserved calls whose claims are gone go to the task that was lost, so
that no other makes them again.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import struct
import time
from array import array
from collections.abc import Iterator

from . import disk, kernel_files

CLAIMS = ".claims"
_BOOT_SIZE = 40
_NUMBER = struct.Struct("=I")
_READ_AT_ONCE = 1 << 18
_LOOKED_AHEAD = 1 << 12
_RESERVED_SECONDS = 0.25
_RESERVED_FACTOR = 16


def create(folder: str, calls: int) -> None:
    """Makes the file for a new sweep. The reservations are a hole in it."""
    with open(os.path.join(folder, CLAIMS), "xb") as file:
        file.truncate(_first_claim(calls))


def count(folder: str, calls: int) -> int:
    """How many of a sweep's calls have been claimed."""
    size = os.stat(os.path.join(folder, CLAIMS)).st_size
    return min(calls, max(0, size - _first_claim(calls)) // _NUMBER.size)


def has_begun(folder: str, task: int) -> bool:
    """Whether a task has begun a call. The daemon asks this, so it waits for nothing and follows no link."""
    descriptor = os.open(os.path.join(folder, CLAIMS), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
    try:
        return any(_numbers(descriptor, _reservation(task), 1))
    finally:
        os.close(descriptor)


def _reservation(task: int) -> int:
    return _BOOT_SIZE + task * _NUMBER.size


def _first_claim(calls: int) -> int:
    return _reservation(calls)


def _numbers(descriptor: int, offset: int, most: int) -> array[int]:
    data = os.pread(descriptor, most * _NUMBER.size, offset)
    return array("I", data[: len(data) - len(data) % _NUMBER.size])


class Claims:
    """Reads the claims of a sweep, which may still be running. A task's calls are certain once it has ended."""

    def __init__(self, calls: int) -> None:
        self._calls = calls
        self._marks = array("I")
        self._of_task: dict[int, array[int]] = {}

    def read_new(self, folder: str) -> None:
        """Takes in the claims that were added since the last time. ``folder`` is the sweep's."""
        if (known := len(self._marks)) == self._calls:
            return
        with open(os.path.join(folder, CLAIMS), "rb", buffering=0) as file:
            marks = _numbers(file.fileno(), _first_claim(self._calls) + known * _NUMBER.size, self._calls - known)
        for call, mark in enumerate(marks, known):
            if not mark:  # a power cut's hole, which the next task mends
                break
            self._marks.append(mark)
            if mark - 1 not in self._of_task:
                self._of_task[mark - 1] = array("I")
            self._of_task[mark - 1].append(call)

    def task_of(self, call: int) -> int | None:
        return self._marks[call] - 1 if call < len(self._marks) else None

    def calls_of(self, task: int) -> list[int]:
        return list(self._of_task.get(task, ()))


class Claimer:
    """Claims calls for one attempt of a task."""

    def __init__(self, folder: str, calls: int, task: int) -> None:
        path = os.path.join(folder, CLAIMS)
        self._calls, self._task = calls, task
        self._first = _first_claim(calls)
        self._mark = _NUMBER.pack(task + 1)
        self._file = os.open(path, os.O_RDWR)
        self._appending = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._reserved = self._begun = 0
        disk.when_there_is_room(self._enter_this_boot)
        later = _numbers(self._file, _reservation(task + 1), min(_LOOKED_AHEAD, calls - task - 1))
        self._is_overtaken = later.tobytes() != bytes(len(later) * _NUMBER.size)

    def earlier_calls(self) -> list[int]:
        """The calls that an earlier attempt of this task has claimed."""
        calls = []
        for start in range(0, self._calls, _READ_AT_ONCE):
            marks = _numbers(self._file, self._first + start * _NUMBER.size, min(_READ_AT_ONCE, self._calls - start))
            if self._mark in marks.tobytes():
                calls += [call for call, mark in enumerate(marks, start) if mark == self._task + 1]
        if calls:  # that attempt may have been killed, with its claims unsynced and its reservation ahead of them
            self._begun = calls[-1] + 1
            self._reserve(self._begun)
        return calls

    def new_calls(self) -> Iterator[int]:
        """Claims a call each time that it is asked for one, until none is left. Each must then be made."""
        first, since = self._calls, time.monotonic()
        while (call := disk.when_there_is_room(self._claim)) < self._calls:
            first = min(first, call)
            if call >= self._reserved:  # the pace is that of the whole sweep
                ahead = (call - first) * min(_RESERVED_FACTOR, _RESERVED_SECONDS / (time.monotonic() - since + 1e-9))
                self._reserve(min(call + 1 + int(ahead), self._calls))
            self._begun = call + 1
            yield call

    def finish(self) -> bool:
        """Syncs the task's claims, gives up the rest of its reservation, and returns whether more tasks are needed.

        They are while a call is unclaimed. They may be if later tasks had claimed calls before this one began, since
        a spool that was restored from a backup does not have those yet.
        """
        # This comes before the sync, so that a power cut cannot take back a no.
        has_calls_left = os.fstat(self._file).st_size < self._first + self._calls * _NUMBER.size
        if self._reserved > self._begun:
            self._reserve(self._begun)
        else:
            disk.when_there_is_room(lambda: os.fdatasync(self._file))
        return has_calls_left or self._is_overtaken

    def _claim(self) -> int:
        os.write(self._appending, self._mark)  # it lies within one block, so a full disk cannot cut it short
        return (os.lseek(self._appending, 0, os.SEEK_CUR) - self._first) // _NUMBER.size - 1

    def _reserve(self, stop: int) -> None:
        def write() -> None:
            os.pwrite(self._file, _NUMBER.pack(stop), _reservation(self._task))
            os.fdatasync(self._file)

        disk.when_there_is_room(write)
        self._reserved = stop

    def _enter_this_boot(self) -> None:
        """Mends the file if this is the first task since the machine was started."""
        boot = kernel_files.read("/proc/sys/kernel/random", "boot_id").encode().ljust(_BOOT_SIZE)
        if os.pread(self._file, _BOOT_SIZE, 0) == boot:
            return
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            if (last_boot := os.pread(self._file, _BOOT_SIZE, 0)) != boot:
                if any(last_boot):
                    self._mend()
                os.pwrite(self._file, boot, 0)
                os.fdatasync(self._file)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _mend(self) -> None:
        """Gives each reserved call that has no claim to the task whose reservation reaches furthest."""
        reservations = _numbers(self._file, _BOOT_SIZE, self._calls)
        reach = max(reservations)
        lost = reservations.index(reach) + 1
        marks = _numbers(self._file, self._first, self._calls)
        mended = array("I", (marks[call] if call < len(marks) and marks[call] else lost for call in range(reach)))
        mended.extend(itertools.takewhile(bool, marks[reach:]))
        with open(self._file, "r+b", closefd=False) as file:
            file.seek(self._first)
            file.write(mended)
            file.truncate()
        os.fdatasync(self._file)
