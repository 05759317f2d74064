"""Writes Python's logging to a job's own ``all.log`` and ``err.log``, in the same format as the daemon's logs."""

from __future__ import annotations

import logging
import weakref
from datetime import datetime, timezone

from . import csv_cells, job_folder


class _JobLogHandler(logging.Handler):
    """A logging handler that appends to ``all.log``, and from warnings up to ``err.log`` too.

    It opens the files for each message, so that it follows the job's folder and holds nothing open across a fork.
    """

    def __init__(self) -> None:
        super().__init__()
        self._written: weakref.WeakSet[logging.LogRecord] = weakref.WeakSet()

    def emit(self, record: logging.LogRecord) -> None:
        if record in self._written:  # it arrives again from each parent logger that has this handler
            return
        self._written.add(record)
        try:
            folder, lines = job_folder.folder(), self._lines(record)
            for name in ("all.log", "err.log") if record.levelno >= logging.WARNING else ("all.log",):
                with open(folder / name, "ab") as file:
                    file.write(lines)
        except Exception:
            self.handleError(record)

    def _lines(self, record: logging.LogRecord) -> bytes:
        """Formats a message and indents all but its first line, so that no message can forge another."""
        moment = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        text = f"{moment.replace('+00:00', 'Z')} {record.levelname:<7} {self.format(record)}"
        return ("\n    ".join(map(csv_cells.printable, text.rstrip("\n").split("\n"))) + "\n").encode()


_HANDLER = _JobLogHandler()


def attach(name: str | None) -> logging.Logger:
    """Adds our handler to the named logger, and lets INFO through unless the logger's level has been set."""
    logger = logging.getLogger(name)
    if _HANDLER not in logger.handlers:
        unset = logging.WARNING if logger is logging.getLogger() else logging.NOTSET
        if logger.level == unset and logger.getEffectiveLevel() > logging.INFO:
            logger.setLevel(logging.INFO)
        logger.addHandler(_HANDLER)
    return logger
