"""Waits until a job's launcher can be reached, and says meanwhile why the job waits and for how long."""

import contextlib
import os
import socket
import sys
import time

from spooler.cli import forecast
from spooler.cli.terminal import is_in_foreground, warn
from spooler.cli.views import plain
from spooler.client import launcher
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status, seconds_of
from spooler.model.text import printable

_QUIET_FOR = 1.0
_FAST_POLL, _SLOW_POLL = 0.02, 0.25
_FORECAST_EVERY = 20.0
_LISTENS_WITHIN = 60.0


class Waiter:
    """One wait for one job. ``job`` is its latest status."""

    def __init__(self, client: SpoolClient, job: Status) -> None:
        self.job = job
        self._client = client
        self._began = time.monotonic()
        self._running_since: float | None = None
        self._has_told_of_launcher = False
        self._told: tuple[str, float] | None = None
        """The reason code that was last told, and when its forecast was made."""
        self._forecast: api.JobForecast | None = None
        self._is_line_open = False

    def until_reachable(self) -> socket.socket | None:
        """Returns a connection to the job's launcher, or None if the job has ended."""
        try:
            while not self.job.state.is_final:
                if self.job.state is State.RUNNING and (connection := self._connect()):
                    return connection
                waited = time.monotonic() - self._began
                if waited > _QUIET_FOR and self.job.reason_code != ReasonCode.RUNNING:
                    self._tell()
                time.sleep(_SLOW_POLL if waited > _QUIET_FOR and self.job.state is not State.RUNNING else _FAST_POLL)
                self.job = self._client.refresh(self.job)
            return None
        finally:
            self._clear_line()

    def _connect(self) -> socket.socket | None:
        job, now = self.job, time.monotonic()
        if connection := launcher.connect(self._client.layout, job):
            return connection
        if job.reason_code == ReasonCode.LAUNCHER_DIED:
            raise SpoolError(f"{plain.label(job)} cannot be reached, since its launcher has died")
        if job.reason_code != ReasonCode.RUNNING or self._running_since is None:
            self._running_since = now
        has_run_long = time.time() - seconds_of(job.started or "") > _LISTENS_WITHIN
        if now - self._running_since > (2 * _QUIET_FOR if has_run_long and not job.interactive else _LISTENS_WITHIN):
            raise SpoolError(
                f"the launcher of {plain.label(job)} cannot be reached; it may still be preloading modules, "
                "date from before an upgrade, or be outside this container"
            )
        if now - self._running_since > 3 * _QUIET_FOR and not self._has_told_of_launcher:
            self._has_told_of_launcher = True
            self._clear_line()
            warn(f"waiting for the launcher of {plain.label(job)} to answer; one from before an upgrade never does")
        return None

    def _tell(self) -> None:
        """Keeps one line up to date at a terminal. Elsewhere it prints a line for each new kind of reason."""
        job, now, is_drawn = self.job, time.monotonic(), is_in_foreground(sys.stderr) and sys.stdout.isatty()
        is_new = not self._told or self._told[0] != job.reason_code
        if is_new or (is_drawn and self._told and now > self._told[1] + _FORECAST_EVERY):
            self._forecast = self._client.forecasts([job]).get(str(job.key)) if job.state is State.QUEUED else None
            self._told = job.reason_code, now
        likely = forecast.of_start(self._forecast) if self._forecast else None
        if is_new:
            self._clear_line()
            warn("; ".join(filter(None, [plain.outcome(job), None if is_drawn else likely])))
        if is_drawn and likely:
            line = printable(f"spoolctl: {likely}")[: (os.get_terminal_size(2).columns or 80) - 1]
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            self._is_line_open = True

    def _clear_line(self) -> None:
        if self._is_line_open:
            self._is_line_open = False
            with contextlib.suppress(OSError):  # the terminal has hung up
                os.write(2, b"\r\x1b[K")
