"""How long Slurm's commands take beside spoolctl submit: python benchmarks/slurm_commands.py prints a table.

The first column is for a spool with a few jobs. For the second, it also has a long history and a waiting array.
"""

import contextlib
import os
import sqlite3
import subprocess
import tempfile
from pathlib import Path

from checkouts import by_turns
from measures import SPOOLCTL, spool
from sizes import copy_job, ctl

from spooler.model.layout import find_spool
from spooler.model.status import timestamp

HISTORY, TASKS = 200_000, 10_000
COMMANDS = (
    "spoolctl submit --hold -- true",
    "sbatch --hold job.sh",
    "squeue",
    "squeue --array",
    "sacct",
    "sacct -X --name fit --starttime now-2days",
    "sacct --jobs 1",
    "scontrol show job 1",
    "scancel 1",
    "sinfo",
)


def run(line):
    subprocess.run(line.split(), stdout=subprocess.DEVNULL, check=True)


def times():
    return by_turns(9, run, COMMANDS, 1000)


def add_history():
    """The rows are copies of a real job's, as if it had ended long ago."""
    model = int(ctl("submit", "--", "true"))
    ctl("wait", model)
    ctl("stop")
    with contextlib.closing(sqlite3.connect(find_spool(None).ledger)) as ledger, ledger:
        today, then = timestamp()[:10], "2001-01-01"
        ledger.execute("UPDATE jobs SET status = replace(status, ?, ?) WHERE id = ?", (today, then, model))
        copy_job(ledger, model, HISTORY)
    os.sync()
    ctl("start")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["SPOOL_DIR"] = f"{scratch}/spool"
        os.environ["PATH"] = f"{scratch}/bin:{Path(SPOOLCTL).parent}:/usr/bin:/bin"
        Path("job.sh").write_text("#!/bin/bash\n#SBATCH --time 10\ntrue\n")
        ctl("install", "--slurm", "bin")
        with spool():
            few = times()
            add_history()
            run(f"sbatch --hold --array 1-{TASKS} job.sh")
            large = times()
        print(f"| Command, ms | a few jobs | {HISTORY:,} ended, and an array of {TASKS:,} |\n|---|---|---|")
        for command, *figures in zip(COMMANDS, few, large, strict=True):
            print(f"| `{command}` |", " | ".join(map(str, figures)), "|")
