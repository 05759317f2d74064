"""What another Python is given to run this package with."""

import functools
import importlib.util
import os

BOOT = os.path.join(os.path.dirname(__file__), "boot.py")


@functools.cache
def spare_cloudpickle() -> str:
    spec = importlib.util.find_spec("cloudpickle")  # found, not imported
    assert spec and spec.origin
    return os.path.dirname(spec.origin)
