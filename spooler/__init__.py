"""Spooler is a batch queue for one Linux server: drop a job in a folder, and find the result in another.

From Python, start with ``Spool``, an executor whose calls run as jobs. Inside a job, ``spooler.current`` has its
folder, its checkpoints and its metrics.
"""

TYPE_CHECKING = False  # spoolctl and jobs import this package, and must not pay for the rest
if TYPE_CHECKING:
    import spooler.current as current
    from spooler.client.endings import JobFailed, JobLost, JobOutOfMemory, JobTimeout
    from spooler.client.job import Job
    from spooler.client.spool import Spool
    from spooler.client.sweep import Sweep
    from spooler.model.errors import SpoolError

__version__ = "0.2.0"

__all__ = ["Job", "JobFailed", "JobLost", "JobOutOfMemory", "JobTimeout", "Spool", "SpoolError", "Sweep", "current"]

_MODULES = {"Job": "client.job", "Spool": "client.spool", "Sweep": "client.sweep", "SpoolError": "model.errors"}


def __getattr__(name: str) -> object:
    """Imports each public name when it is first used."""
    import importlib

    if name not in __all__:
        raise AttributeError(f"module 'spooler' has no attribute {name!r}")
    if name == "current":
        return importlib.import_module("spooler.current")
    return getattr(importlib.import_module(f"spooler.{_MODULES.get(name, 'client.endings')}"), name)


def __dir__() -> "list[str]":
    return [*__all__, "__version__"]
