"""The tests' end of interposer.c."""

import ctypes
import errno
import mmap
import os
import time
from enum import Enum, IntEnum

from harness import until

Role = IntEnum("Role", ["client", "daemon", "launcher", "job"])
Events = IntEnum("Events", ["silent", "refused"])


class Fault(Enum):
    """The error, and whether every later step of every process fails too, until the disk is mended."""

    crash = 0, False
    full = errno.ENOSPC, True
    glitch = errno.EIO, False
    broken = errno.EIO, True

    @property
    def words(self):
        return os.strerror(self.value[0])


_NUMBERS = "victim countdown error lasts struck is_failing commits clock_step stepped_at events"


class Board(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _NUMBERS.split()),
        *((name, ctypes.c_char * 4096) for name in ("step", "root", "job")),
    )

    @classmethod
    def at(cls, path, root):
        path.write_bytes(bytes(ctypes.sizeof(cls)))
        path.chmod(0o666)
        with open(path, "r+b") as file:
            board = cls.from_buffer(mmap.mmap(file.fileno(), 0))
        board.root = bytes(root)
        return board

    def arm(self, victim, fault, step):
        self.disarm()
        self.error, self.lasts = fault.value
        self.countdown, self.struck, self.step = step, False, b""
        self.victim = victim

    def disarm(self):
        self.victim = self.is_failing = False

    def step_clock(self, seconds, beside):
        """Files are stamped by a coarse clock, so the step is put between two of its ticks, which ``beside`` shows."""
        assert not self.clock_step
        self.stepped_at = time.time_ns()
        until(lambda: beside.touch() or beside.stat().st_ctime_ns > self.stepped_at)
        self.clock_step = seconds
