"""Writes this release's pickles, for every later one to load: python tests/releases/make_pickles.py

Users' bundles, results and checkpoints name Spooler's classes and functions by their private module paths. Run this
once for each release, and never again for one that is out. It uses protocol 0, which is text and can be reviewed.
"""

import json
import pickle
from pathlib import Path

import spooler
from spooler import current
from spooler.client.connection import DaemonDown, NoAnswerYet, NotYours
from spooler.client.endings import RemoteTraceback
from spooler.client.spool import reattach
from spooler.client.sweep import Task
from spooler.current import stopping
from spooler.executor.results import NotOwn, result_of
from spooler.model.errors import Refused
from spooler.model.extras import MissingExtra

SPOOL = "/SPOOL"
"""Stands for the spool of whoever loads them."""


class Call:
    """Pickles as a call of a function, as a Job does."""

    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def values():
    public = [getattr(spooler, name) for name in spooler.__all__ if name != "current"]
    in_jobs = [current.load_checkpoint, current.log_metrics, current.logger, current.save_checkpoint]
    raised = [DaemonDown, NoAnswerYet, NotYours, RemoteTraceback, NotOwn, Refused, MissingExtra]
    timeout = spooler.JobTimeout("job 7 ran too long")
    timeout.status, timeout.stderr = {"id": 7}, "epoch 3"
    return {
        "names": {value.__name__: value for value in (*public, Task, *in_jobs, *raised)},
        "spool": spooler.Spool(SPOOL, max_workers=3, snapshot=False).options(name="pickled", mem="300M"),
        "job": Call(reattach, SPOOL, 1),
        "job as an argument": {"args": [Call(result_of, "1")], "kwargs": {}},
        "stopping": stopping,
        "exception": timeout,
    }


if __name__ == "__main__":
    kept = Path(__file__).with_name(f"{spooler.__version__}.pickles.json")
    pickles = {name: pickle.dumps(value, protocol=0).decode() for name, value in values().items()}
    kept.write_text(json.dumps(pickles, indent=2) + "\n")
    print(kept)
