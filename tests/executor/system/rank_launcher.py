"""Stands in for ``torchrun``: it runs two ranks, and at a signal or a rank's failure ends each one's process group."""

import contextlib
import os
import signal
import subprocess
import sys
import time

for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    signal.signal(number, lambda *_: sys.exit(1))
command = [sys.executable, *sys.argv[1:]]
ranks = [subprocess.Popen(command, env=os.environ | {"RANK": rank}, start_new_session=True) for rank in "01"]
try:
    while not any(rank.poll() for rank in ranks):
        time.sleep(1)  # long enough for a busy test machine to suspend this process in time
finally:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGTERM)
