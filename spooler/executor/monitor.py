"""Seeing one job's processes out: reap them, stop them when told to, and leave none behind."""

from __future__ import annotations

import math
import os
import signal
import time

from . import protocol, tree

SIGNALS = {signal.SIGCHLD, protocol.ORDER_SIGNAL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT}

_LINGER = 0.5  # lets a "tee" or a resource tracker finish by itself after the first process has ended
_SHUTDOWN_WINDOW = 300.0


class Monitor:
    def __init__(self, pid: int, record: int, grace: float) -> None:
        self._pid = pid
        self._record = record
        self._grace = grace
        self._wait_status: int | None = None
        self._term_at = self._kill_at = math.inf
        self._termed = self._stopped = False
        self._interrupted_at = -math.inf
        self._cpu_seconds = 0.0
        self._peak_mem = self._leftovers = 0

    def wait(self) -> protocol.Ending:
        """Return once no process of the job is left."""
        while self._reap():
            self._signal_what_is_due()
            pause = min(self._term_at, self._kill_at) - time.monotonic()
            received = signal.sigtimedwait(SIGNALS, min(max(pause, 0.0), 10.0))
            if received and received.si_signo == protocol.ORDER_SIGNAL:
                self._read_orders()
            elif received and received.si_signo == signal.SIGTERM:
                self._interrupted_at = time.monotonic()
        assert self._wait_status is not None
        code = os.waitstatus_to_exitcode(self._wait_status)
        return protocol.Ending(
            time=time.time(),
            exit_code=code if code >= 0 else None,
            signal=-code if code < 0 else None,
            cpu_seconds=round(self._cpu_seconds, 3),
            peak_mem=self._peak_mem,
            stopped=self._stopped,
            interrupted=time.monotonic() - self._interrupted_at < _SHUTDOWN_WINDOW,
            leftovers=self._leftovers,
            last_words="",
        )

    def _reap(self) -> bool:
        """False once there are no children."""
        while True:
            try:
                pid, wait_status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self._cpu_seconds += usage.ru_utime + usage.ru_stime
            self._peak_mem = max(self._peak_mem, usage.ru_maxrss * 1024)
            if pid == self._pid and self._wait_status is None:
                self._wait_status = wait_status
                self._end_tree(_LINGER, self._grace)

    def _read_orders(self) -> None:
        stop = protocol.read(self._record).stop
        if stop and self._reap():
            self._stopped = self._stopped or self._wait_status is None
            self._grace = stop.grace
            self._kill_at = min(self._kill_at, time.monotonic() + stop.grace)  # a second kill may shorten the grace
            self._end_tree(0, stop.grace)

    def _end_tree(self, delay: float, grace: float) -> None:
        if not self._termed:
            self._term_at = min(self._term_at, time.monotonic() + delay)
            self._kill_at = min(self._kill_at, self._term_at + grace)

    def _signal_what_is_due(self) -> None:
        now = time.monotonic()
        if now >= self._term_at:
            pids = tree.descendants(os.getpid())
            tree.send(pids, signal.SIGTERM, signal.SIGCONT)  # a suspended process cannot act on TERM
            self._leftovers = 0 if self._wait_status is None else len(pids)
            self._term_at, self._termed = math.inf, True
        if now >= self._kill_at:
            tree.send(tree.descendants(os.getpid()), signal.SIGKILL)
            self._kill_at = now + 0.1  # again, for those that were forked meanwhile
