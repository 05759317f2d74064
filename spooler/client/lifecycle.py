"""Serves clients that started under 0.1.0, which import this name when a submit finds the daemon down.

Such a process has 0.1.0's modules loaded, and today's cannot be imported beside them. So the daemon is started from a
new interpreter.
"""

import subprocess
import sys
from collections.abc import Callable

from spooler.model.errors import SpoolError
from spooler.model.layout import Layout

_START = """
import sys
from spooler.client.admin.daemon_control import start_for_submit
from spooler.model.errors import SpoolError
from spooler.model.layout import find_spool
try:
    start_for_submit(find_spool(sys.argv[1]), print)
except SpoolError as error:
    sys.exit(str(error))
"""


def start_unasked(layout: Layout, warn: Callable[[str], None]) -> None:
    """Starts the daemon for a submit, from a new interpreter. 0.1.0 calls it by this name."""
    done = subprocess.run([sys.executable, "-P", "-c", _START, layout.root], capture_output=True, text=True)
    if done.returncode:
        raise SpoolError(done.stderr.strip())
    for line in done.stdout.splitlines():
        warn(line)
