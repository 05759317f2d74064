"""The paths that another Python interpreter needs in order to run the executor."""

import functools
import importlib.util
import os

EXECUTOR_FOLDER = os.path.dirname(os.path.abspath(__file__))
SPOOLER_FOLDER = os.path.dirname(EXECUTOR_FOLDER)
IMPORT_FOLDER = os.path.dirname(SPOOLER_FOLDER)
"""The entry of ``sys.path`` in which ``import spooler`` finds this copy."""
BOOT = os.path.join(EXECUTOR_FOLDER, "boot.py")
PYTHONPATH_SUFFIX = "/spooler/executor/pythonpath"
PYTHONPATH_FOLDER = os.path.join(EXECUTOR_FOLDER, "pythonpath")
"""The folder that lets any Python in a job import ``spooler.current``; see the one file in it."""
SNAPSHOT_STARTUP_FOLDER = os.path.join(EXECUTOR_FOLDER, "snapshot", "startup")
"""The folder that makes any Python in a job with a snapshot import from the copy; see the one file in it."""
SPARE_CLOUDPICKLE_VARIABLE = "SPOOL_SPARE_CLOUDPICKLE"
"""Gives ``spare_cloudpickle`` to a job, for the checkpoints that ``pickle`` cannot write."""


@functools.lru_cache(maxsize=4)
def job_pythonpath(inherited: str) -> str:
    """Returns a ``PYTHONPATH`` that ends with our folder, and lacks any that an outer job's launcher has added."""
    entries = inherited.split(":") if inherited else []
    return ":".join([*(entry for entry in entries if not entry.endswith(PYTHONPATH_SUFFIX)), PYTHONPATH_FOLDER])


@functools.cache
def spare_cloudpickle() -> str:
    """Returns the folder of our cloudpickle, which a job's interpreter uses if it has none of its own."""
    spec = importlib.util.find_spec("cloudpickle")  # found, not imported
    assert spec and spec.origin
    return os.path.dirname(spec.origin)
