"""The paths that another Python interpreter needs in order to run the executor."""

import functools
import importlib.util
import os

EXECUTOR_FOLDER = os.path.dirname(os.path.abspath(__file__))
SPOOLER_FOLDER = os.path.dirname(EXECUTOR_FOLDER)
IMPORT_FOLDER = os.path.dirname(SPOOLER_FOLDER)
"""The entry of ``sys.path`` in which ``import spooler`` finds this copy."""
BOOT = os.path.join(EXECUTOR_FOLDER, "boot.py")


@functools.cache
def spare_cloudpickle() -> str:
    """Returns the folder of our cloudpickle, which a job's interpreter uses if it has none of its own."""
    spec = importlib.util.find_spec("cloudpickle")  # found, not imported
    assert spec and spec.origin
    return os.path.dirname(spec.origin)
