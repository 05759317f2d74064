"""The real daemon, which dies at its Nth durable step: python crashing_daemon.py N SPOOL."""

import contextlib
import itertools
import os
import signal
import sys

from spooler.daemon import __main__ as daemon
from spooler.daemon.launchers import Launcher
from spooler.daemon.ledger import Ledger
from spooler.daemon.record import RecordFile
from spooler.model import durable

steps = itertools.count(1)


def step():
    if next(steps) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)


def after_a_step(function):
    return lambda *args, **kwargs: step() or function(*args, **kwargs)


@contextlib.contextmanager
def commit(self, real=Ledger._commit):
    step()
    with real(self):
        yield
    step()


durable.rename = after_a_step(durable.rename)
Launcher.send = after_a_step(Launcher.send)
Launcher.done = after_a_step(Launcher.done)
RecordFile.remove = after_a_step(RecordFile.remove)
Ledger._commit = commit
sys.exit(daemon.main(sys.argv[2], detach=False))
