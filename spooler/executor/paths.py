"""What another Python is given to run this package with."""

import functools
import importlib.util
import os

EXECUTOR_FOLDER = os.path.dirname(os.path.abspath(__file__))
SPOOLER_FOLDER = os.path.dirname(EXECUTOR_FOLDER)
IMPORT_FOLDER = os.path.dirname(SPOOLER_FOLDER)
"""Where ``import spooler`` finds this copy."""
BOOT = os.path.join(EXECUTOR_FOLDER, "boot.py")


@functools.cache
def spare_cloudpickle() -> str:
    spec = importlib.util.find_spec("cloudpickle")  # found, not imported
    assert spec and spec.origin
    return os.path.dirname(spec.origin)
