"""A spool whose daemon restarts cheaply and can be hurried, and whose processes can be given faults."""

import mmap
import subprocess
import sys
from pathlib import Path

from faults.interposer import Board
from harness import Spool, is_alive, until


class Rig(Spool):
    def __init__(self, root, scratch):
        super().__init__(root, scratch)
        self.nursery = self.forked = None
        self._clock = scratch / "skipped"
        self._clock.write_bytes(bytes(8))
        with open(self._clock, "r+b") as file:
            self._skipped = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self.configure()

    def configure(self, cpus=2, settle=0, top="retry_backoff = 0", limits="min_free_disk = 0"):
        return super().configure(cpus, settle, top, capacity="gpus = []", limits=limits)

    def interpose(self, library):
        """On all that is started from now on."""
        self.board = Board.at(self.scratch / "board", self.root)
        self.env |= {"LD_PRELOAD": str(library), "FAULTS_BOARD": str(self.scratch / "board")}
        return self

    def start(self):
        """Returns once a daemon answers, or the new one has ended."""
        if not self.nursery:
            command = [sys.executable, "-P", Path(__file__).with_name("nursery.py"), self.root, self._clock]
            with open(self.scratch / "daemon.stderr", "ab") as stderr:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
                self.nursery = subprocess.Popen(command, env=self.env, bufsize=0, **pipes)
        self.nursery.stdin.write(b"\n")
        self.forked = int(self.nursery.stdout.readline())
        until(lambda: not is_alive(self.forked) or self.pid())
        return self

    def restart(self):
        self.end()
        return self.start()

    def skip(self, seconds):
        """Of the daemon's monotonic time. The question wakes it."""
        self._skipped[0] += seconds
        self.pid()

    def hurry(self, condition, timeout=40):
        """Wait for a state that the daemon would reach only after a pause."""
        return until(lambda: condition() or self.skip(0.25), timeout)

    def close(self):
        try:
            super().close()
        finally:
            if self.nursery:
                self.nursery.communicate()
