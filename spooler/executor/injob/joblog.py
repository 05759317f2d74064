"""A job's own ``all.log`` and ``err.log``, in the format of the daemon's."""

from __future__ import annotations

import logging
import weakref
from datetime import datetime, timezone

from . import csv_cells, job_folder


class _JobLogHandler(logging.Handler):
    """Opens them for each record, so that it follows the job's folder and holds nothing across a fork."""

    def __init__(self) -> None:
        super().__init__()
        self._written: weakref.WeakSet[logging.LogRecord] = weakref.WeakSet()

    def emit(self, record: logging.LogRecord) -> None:
        if record in self._written:  # it comes by again at each ancestor that has this handler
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
        """Only a record's first line starts at the margin, so that no message can forge another."""
        moment = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        text = f"{moment.replace('+00:00', 'Z')} {record.levelname:<7} {self.format(record)}"
        return ("\n    ".join(map(csv_cells.printable, text.rstrip("\n").split("\n"))) + "\n").encode()


_HANDLER = _JobLogHandler()


def attach(name: str | None) -> logging.Logger:
    logger = logging.getLogger(name)
    if _HANDLER not in logger.handlers:
        unset = logging.WARNING if logger is logging.getLogger() else logging.NOTSET
        if logger.level == unset and logger.getEffectiveLevel() > logging.INFO:
            logger.setLevel(logging.INFO)
        logger.addHandler(_HANDLER)
    return logger
