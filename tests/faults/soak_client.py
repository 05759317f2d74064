"""Submits a job for each "NAME KIND" line on stdin, and prints the name once it is acknowledged.

python soak_client.py WITNESS
"""

import os
import sys
import time
from pathlib import Path

import spooler
from faults.witness import Witness
from spooler.cli.submit import submit

witness, spool = Witness(Path(sys.argv[1])), spooler.Spool(snapshot=False)
acknowledged = os.dup(1)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

for name, kind in map(str.split, sys.stdin):
    named = spool.options(name=name)
    match kind:
        case "command":
            submit(None, ["--name", name, "--", "sh", "-c", witness.command(name)])
        case "slow":
            submit(None, ["--name", name, "--", "sh", "-c", witness.command(name, "sleep 0.1 & sleep 0.1")])
        case "failing":
            submit(None, ["--name", name, "--", "sh", "-c", witness.command(name, "exit 3")])
        case "function":
            named.submit(witness.function(name))
        case "slow-function":
            named.submit(witness.function(name, then=lambda: time.sleep(0.1)))
        case "retried":
            named.options(retries=2).submit(witness.function(name, failures=1))
        case "sweep":
            named.map(witness.function(name), range(3))
    os.write(acknowledged, f"{name}\n".encode())
