"""Finds the spool for Slurm's commands, as spoolctl does without ``--spool``."""

from spooler.client.spool_client import SpoolClient
from spooler.model.layout import find_spool, hidden_spool
from spooler.slurm.console import warn


def open_client() -> SpoolClient:
    if hidden := hidden_spool(None):
        warn(f"the shared spool hides your personal one; reach that with SPOOL_DIR={hidden}, or move it away")
    return SpoolClient(find_spool(None), warn)
