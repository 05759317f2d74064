"""What an interactive job cannot have. It runs here, once, for the one client that waits for it."""

from spooler.model.errors import SpoolError
from spooler.model.options import Options

_NO_SECOND_ATTEMPT = "nobody would be there for a second attempt"
UNFIT_OPTIONS = {
    **dict.fromkeys(("array", "param", "each"), "a sweep's tasks cannot share a terminal"),
    **dict.fromkeys(("retries", "requeue", "preemptible"), _NO_SECOND_ATTEMPT),
    "output": "its output comes to you, and to its logs",
    "error": "its output comes to you, and to its logs",
    "dask": "it runs on this machine",
}


def check_options(options: Options) -> None:
    for key, why in UNFIT_OPTIONS.items():
        if getattr(options, key):
            raise SpoolError(f"{key} is not for an interactive job, since {why}; use spoolctl submit")
