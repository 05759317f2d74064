"""Forks a real daemon for each line on stdin, and prints its pid: python nursery.py SPOOL CLOCK.

That spares each of thousands of restarts its imports. The daemons' monotonic clock is ahead by the seconds in the file
CLOCK, so that a test can skip to their next try. They lease a sweep's tasks however slow the machine is.
"""

import importlib
import mmap
import os
import runpy
import signal
import sys
import time

with open(sys.argv.pop(), "r+b") as file:
    skipped = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
time.monotonic = lambda real=time.monotonic: real() + skipped[0]
importlib.import_module("spooler.daemon.__main__")
vars(importlib.import_module("spooler.daemon.running.leases")).update(_SHORT=10.0, _SURPLUS=100.0)
del sys.modules["spooler.daemon.__main__"]
signal.signal(signal.SIGCHLD, signal.SIG_IGN)

while os.read(0, 1):
    if pid := os.fork():
        print(pid, flush=True)
    else:
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)
        os.close(nowhere)
        runpy.run_module("spooler.daemon", run_name="__main__")
