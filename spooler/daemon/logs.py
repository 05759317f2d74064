"""The daemon's log: all.log, err.log, and a buffer for what comes before they can be opened."""

import contextlib
import logging
import os
import sys
from io import TextIOWrapper
from logging.handlers import MemoryHandler, RotatingFileHandler
from pathlib import Path

from spooler.host.rights import acting_as
from spooler.model import durable
from spooler.model.layout import Layout
from spooler.model.settings import Settings
from spooler.model.status import timestamp
from spooler.model.text import printable

_LONGEST_LINE = 1 << 16


class _Format(logging.Formatter):
    """Formats a log record as a timestamp, a level and the message."""

    def format(self, record: logging.LogRecord) -> str:
        """Escapes the message onto one line, so that no user can forge a line through a name that it quotes."""
        lines = [f"{timestamp(record.created)} {record.levelname:<7} {record.getMessage()}"]
        if record.exc_info:
            lines += ["    " + line for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(printable, lines))


class _File(RotatingFileHandler):
    """A rotating log file that only the daemon's user can read."""

    def _open(self) -> TextIOWrapper:
        stream = super()._open()
        with contextlib.suppress(OSError):
            os.fchmod(stream.fileno(), 0o600)
        return stream

    def shouldRollover(self, record: logging.LogRecord) -> bool:
        """Skips the base class's check until the file is nearly full.

        That check formats each line a second time and examines the file.
        """
        is_near = not self.stream or self.stream.tell() + _LONGEST_LINE >= self.maxBytes
        return is_near and bool(super().shouldRollover(record))

    def emit(self, record: logging.LogRecord) -> None:
        with acting_as(None):  # the message may come while we have a user's rights, which cannot rotate the file
            super().emit(record)


class Logs:
    """Owns the daemon's log handlers. It buffers messages until the files are open."""

    def __init__(self, layout: Layout, echo: bool) -> None:
        self._layout = layout
        self._echo = echo
        self._root = logging.getLogger()
        self._early: MemoryHandler | None = MemoryHandler(capacity=1000)  # with no target it keeps everything
        self._handlers: list[logging.Handler] = [self._early]
        self._root.addHandler(self._early)
        logging.getLogger("spooler").setLevel(logging.DEBUG)
        logging.captureWarnings(True)
        logging.raiseExceptions = False  # a full disk or a closed terminal is no reason to stop
        # No line shows where it came from, so none need find that out.
        logging._srcfile = None
        logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False

    def open(self, settings: Settings) -> None:
        """Opens or reopens the log files. If that fails, the files that were open stay in use."""
        durable.make_folder(self._layout.logs, 0o700)
        handlers = [
            _file(self._layout.all_log, logging.DEBUG, settings),
            _file(self._layout.err_log, logging.WARNING, settings),
            *([_stderr(logging.INFO)] if self._echo else []),
        ]
        self._replace_with(handlers)

    def fatal(self, message: str) -> None:
        """Reports why the daemon is ending, so that the cause is the last line of stderr."""
        if self._early:
            self._replace_with([_stderr(logging.DEBUG)])
        else:
            self._replace_with([handler for handler in self._handlers if isinstance(handler, RotatingFileHandler)])
            logging.getLogger("spooler").critical("%s", message)
        with contextlib.suppress(OSError):
            print(f"spoolctl: {printable(message)}", file=sys.stderr, flush=True)

    def _replace_with(self, handlers: list[logging.Handler]) -> None:
        for record in self._early.buffer if self._early else ():
            for handler in handlers:
                if record.levelno >= handler.level:
                    handler.handle(record)
        self._early = None
        for handler in handlers:
            self._root.addHandler(handler)
        for handler in set(self._handlers) - set(handlers):
            self._root.removeHandler(handler)
            with contextlib.suppress(OSError):
                handler.close()
        self._handlers = handlers


def _file(path: Path, level: int, settings: Settings) -> logging.Handler:
    handler = _File(path, maxBytes=settings.logs_max_size, backupCount=settings.logs_keep, encoding="utf-8")
    return _formatted(handler, level)


def _stderr(level: int) -> logging.Handler:
    return _formatted(logging.StreamHandler(), level)


def _formatted(handler: logging.Handler, level: int) -> logging.Handler:
    handler.setLevel(level)
    handler.setFormatter(_Format())
    return handler
