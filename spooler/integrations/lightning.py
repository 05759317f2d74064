"""Defines ``SpoolCheckpoint`` for a Trainer from ``lightning.pytorch``."""

from spooler.integrations.lightning_resume import SaveAndResume
from spooler.model.extras import needs

with needs("lightning"):
    from lightning.pytorch import Callback

__all__ = ["SpoolCheckpoint"]


class SpoolCheckpoint(SaveAndResume, Callback):  # type: ignore[misc]
    """Saves a fit when its job is stopped, and ``every`` so often, and resumes it in the job's next attempt.

    ``name`` tells the fit from the job's other fits, in place of the script's arguments and the model's hparams.
    """

    _package = "lightning.pytorch"
