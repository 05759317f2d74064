"""Shares a job's CPUs and GPUs among the steps that run at once, and numbers the steps.

Each CPU and GPU is a byte of one file in the job's folder, which a step locks. So a booking ends with its srun, however
that ends. The file's size is the number of steps so far, which needs no room on the disk.
"""

import contextlib
import fcntl
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from spooler.model.errors import SpoolError
from spooler.model.layout import JobFolder
from spooler.slurm.console import warn
from spooler.slurm.step.request import Job, Request

_CHOOSING, _FIRST_IN_LINE, _CPUS, _BOOKED_GPUS, _SEEN_GPUS = 0, 1, 2, 1 << 32, 2 << 32
"""The offsets of the locks. A GPU's is its name's checksum past one of the last two."""
_POLL = 0.05


class Booking(NamedTuple):
    """What one step has."""

    step: int
    cpus: list[int]
    """Their positions among the job's."""
    gpus: list[str]


class Steps:
    """The file through which the steps of one attempt agree. It stays open for as long as this process lives."""

    def __init__(self, job: Job) -> None:
        self._job = job
        path = JobFolder(job.env["SPOOL_JOB_DIR"]).steps(job.env.get("SPOOL_ATTEMPT", "1"))
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def book(self, request: Request, patience: float | None, is_quiet: bool) -> Booking:
        """Waits until the other steps leave enough free, for at most ``patience`` seconds."""
        if booking := self._try(request):
            return booking
        if not is_quiet:
            warn(f"a step of job {self._job.id} waits for the CPUs or GPUs of its other steps; --overlap shares them")
        deadline = None if patience is None else time.monotonic() + patience
        with self._holding(_FIRST_IN_LINE) if deadline is None else contextlib.nullcontext():  # so that only one polls
            while not (booking := self._try(request)):
                if deadline is not None and time.monotonic() > deadline:
                    raise SpoolError(f"Unable to create step for job {self._job.id}: Requested nodes are busy")
                time.sleep(_POLL)
        return booking

    def _try(self, request: Request) -> Booking | None:
        job = self._job
        most_cpus = job.cpus if request.takes_free_cpus else request.cpus
        cards = self._cards(_BOOKED_GPUS)
        with self._holding(_CHOOSING):
            if request.overlaps:
                return Booking(self._next_number(), list(range(most_cpus)), self._least_shared(request.gpus))
            cpus = self._lock(range(_CPUS, _CPUS + job.cpus), most_cpus)
            booked = self._lock(cards, request.gpus or 0)
            if len(cpus) < request.cpus or len(booked) < min(request.gpus or 0, len(cards)):
                for offset in cpus + booked:
                    fcntl.lockf(self._file, fcntl.LOCK_UN, 1, offset)
                return None
            seen = job.gpus if request.gpus is None else [cards[offset] for offset in booked]
            marks = [offset for offset, card in self._cards(_SEEN_GPUS).items() if card in seen]
            if len(self._lock(marks, len(marks))) < len(marks):
                warn("this step shares GPUs with another; --gpus-per-task=1 on each gives them cards of their own")
            return Booking(self._next_number(), [offset - _CPUS for offset in cpus], seen)

    def _least_shared(self, count: int | None) -> list[str]:
        """Returns the cards for a step that overlaps: first those that no other step sees."""
        if count is None:
            return self._job.gpus
        cards = self._cards(_SEEN_GPUS)
        if len(unseen := [cards[offset] for offset in self._lock(cards, count)]) < count:
            warn("this step shares GPUs with another")
        return list(dict.fromkeys([*unseen, *self._job.gpus]))[:count]

    def _cards(self, first_offset: int) -> dict[int, str]:
        return {first_offset + zlib.crc32(os.fsencode(card)): card for card in self._job.gpus}

    def _next_number(self) -> int:
        number = os.fstat(self._file).st_size
        os.ftruncate(self._file, number + 1)
        return number

    def _lock(self, offsets: Iterable[int], most: int) -> list[int]:
        """Locks the first of these bytes that are free, and returns them."""
        locked: list[int] = []
        for offset in offsets:
            if len(locked) < most:
                with contextlib.suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
                    locked.append(offset)
        return locked

    @contextlib.contextmanager
    def _holding(self, offset: int) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, offset)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, offset)
