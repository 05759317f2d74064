"""How long a drop that is renamed into the inbox takes to start: python benchmarks/pickup.py"""

import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

from spooler.client.admin import daemon_control
from spooler.client.spool_client import SpoolClient
from spooler.model.layout import Layout


def delay(layout: Layout) -> float:
    """From the rename to the clock that the job itself reads, in milliseconds."""
    hidden = layout.boxes.inbox / ".job"
    hidden.write_text('command = ["date", "+%s.%N"]')
    dropped = time.time()
    hidden.rename(layout.boxes.inbox / "job.toml")
    time.sleep(0.2)  # a client that asked sooner would compete for the CPU
    queue = SpoolClient(layout, print)
    status = queue.wait(queue.find(["job.toml"])[0])
    return (float(queue.folder(status).stdout.read_text()) - dropped) * 1000


with tempfile.TemporaryDirectory() as folder:
    layout = Layout(Path(folder))
    pid = daemon_control.start(layout)
    try:
        delay(layout)
        warm = [delay(layout) for _ in range(50)]
        cold = []
        for _ in range(10):
            os.kill(pid, signal.SIGHUP)  # dismisses idle launchers
            time.sleep(1)
            cold.append(delay(layout))
    finally:
        daemon_control.stop(layout)
for label, times in (("an idle launcher", warm), ("no launcher", cold)):
    print(f"with {label}: median {statistics.median(times):.1f} ms, worst {max(times):.1f} ms of {len(times)}")
