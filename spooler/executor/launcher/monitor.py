"""Supervises one job's processes: reaps them, enforces the job's limits, and leaves none of them running."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Mapping

from .. import protocol
from ..protocol import Launch
from ..system import cgroup, log_rotation, procfs
from ..system.early_signal import EarlySignal
from ..system.oom import OomWatch
from ..system.reused_cgroup import Baseline
from ..system.termination import Termination
from .exec_process import ExecSessions
from .interactive import InteractiveJob
from .runner import EXITED, RUNNING, Runner
from .server import Server

SIGNALS = {signal.SIGCHLD, protocol.ORDER_SIGNAL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT}

_LINGER = 0.5  # lets a "tee" or a resource tracker finish by itself after the first process has ended
_SHUTDOWN_WINDOW = 300.0
_SHORTEST_POLL, _LONGEST_POLL, _QUIET_POLL = 0.05, 2.0, 4.0


def is_daemon_connected() -> bool:
    """Tells whether the other end of the launcher's socket, which is descriptor 0, is still open."""
    try:
        os.write(0, b"")
    except OSError:
        return False
    return True


def move_to_cores(cores: list[int]) -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cores)


class Monitor:
    """Supervises one attempt, from the start of its first process until all of its processes are gone.

    It enforces the deadline, obeys the orders in the record, rotates the logs and measures what the job uses. From its
    first poll on it also serves the job's owner, so a job that is over at once pays for no socket.

    ``first`` is the pid of the job's first process, or the runner of a lease that has started it.
    """

    def __init__(
        self,
        first: int | Runner,
        record: int,
        launch: Launch,
        own_cores: list[int],
        own_environment: Mapping[str, str],
        interactive: InteractiveJob | None,
    ) -> None:
        self._own_environment = own_environment
        self._interactive = interactive
        self._server: Server | None = None
        self._exec_sessions = ExecSessions(self._processes)
        self._own_cores = own_cores
        self._pid = first if isinstance(first, int) else first.pid
        self._record = record
        self._launch = launch
        self._group = group = launch.cgroup
        self._wait_status: int | None = None
        self._began = time.monotonic()
        self._deadline = math.inf
        self._is_past_deadline = False
        # A relay leaves the signal to the launcher on the worker.
        self._signal = EarlySignal(*launch.early_signal) if launch.early_signal and not launch.relay else None
        self._signal_at = math.inf
        self._signalled: protocol.Signalled | None = None
        self._term_at = self._kill_at = math.inf
        self._poll_every = _SHORTEST_POLL
        self._poll_at = time.monotonic() + self._poll_every
        self._log_sizes = 0
        self._rotated: set[str] = set()
        self._terminations: list[Termination] = []
        """The job's own, and one for what came by ``exec``, which must not change who in the job is told, or when."""
        self._has_sent_kill = self._met_memory_limit = False
        self._may_fetch = bool(launch.relay)
        self._order: protocol.Stop | None = None
        self._stopped = ""
        self._interrupted_at = -math.inf
        self._cpu_seconds = 0.0
        self._largest_process = self._leftovers = 0
        self._memory = cgroup.PeakMemory(group) if group else None
        self._oom = OomWatch(group) if group else None
        self._runner = None if isinstance(first, int) else first
        self._runners_pid = 0
        self._baseline = Baseline()
        if self._runner:
            self._take_over(self._runner)

    def _take_over(self, runner: Runner) -> None:
        report = runner.latest()
        self._runners_pid, self._pid = runner.pid, report.pid or runner.pid
        self._began, self._baseline = report.began, report.baseline
        self._poll_at = self._began + self._poll_every
        if report.stage == RUNNING and (first := procfs.identify(report.pid)):
            with contextlib.suppress(OSError):  # the job is running, and must be supervised regardless
                protocol.append(self._record, started=first, earlier_use=protocol.EarlierUse(report.cpu_before))

    def _processes(self) -> list[int]:
        return [pid for pid in procfs.descendants(os.getpid()) if pid != self._runners_pid]

    def wait(self) -> protocol.Ending:
        """Returns the attempt's ending once no process of the job is left."""
        while self._reap():
            self._read_orders()
            self._run_due_timers()
            pause = min(self._deadline, self._signal_at, self._term_at, self._kill_at, self._poll_at) - time.monotonic()
            if self._server:
                self._serve(self._server, max(pause, 0.0))
            received = signal.sigtimedwait(SIGNALS, 0 if self._server else max(pause, 0.0))
            if received and received.si_signo == signal.SIGTERM:
                self._interrupted_at = time.monotonic()
        if signal.sigtimedwait([signal.SIGTERM], 0):
            self._interrupted_at = time.monotonic()
        ended, seconds = time.time(), time.monotonic() - self._began
        rests = self._interactive.finish() if self._interactive else []
        self._poll(is_over=True)
        if self._oom:
            self._oom.close()
        if self._wait_status is None and self._stopped:  # one KILL hit both, and the runner reaped it as it died
            self._wait_status = signal.SIGKILL
        if self._wait_status is None:
            sys.exit("the runner has died with the job's exit code")
        code, group = os.waitstatus_to_exitcode(self._wait_status), self._group
        in_cgroup = cgroup.cpu_seconds(group) - self._baseline.cpu_seconds if group else 0
        peak = self._runner.counters.peak(self._baseline, self._largest_process) if self._runner else None
        if self._server:
            self._server.close(code, bool(self._stopped), rests)
        for rest in rests:
            os.close(rest)
        return protocol.Ending(
            time=ended,
            exit_code=code if code >= 0 else None,
            signal=-code if code < 0 else None,
            cpu_seconds=round(max(self._cpu_seconds, in_cgroup), 3),
            peak_mem=(self._memory.final(self._met_memory_limit, self._largest_process, peak) if self._memory else 0)
            or self._largest_process,
            stopped="" if self._has_finished_despite_preemption() else self._stopped,
            interrupted=time.monotonic() - self._interrupted_at < _SHUTDOWN_WINDOW,
            leftovers=self._leftovers,
            last_words="",
            forks_refused=bool(group and not self._stopped and cgroup.refused_forks(group)),
            output_dropped=sum(map(log_rotation.dropped, self._rotated)),
            output_unlogged=self._interactive.unlogged if self._interactive else 0,
            seconds=round(seconds, 6),
        )

    def _serve(self, server: Server, seconds: float) -> None:
        server.is_ending = self._kill_at < math.inf
        server.serve(seconds)

    def _open_server(self) -> None:
        with contextlib.suppress(OSError):  # the job goes on without, and the next poll tries again
            self._server = Server(
                self._launch, self._pid, self._interactive, self._exec_sessions, self._own_environment, SIGNALS
            )
            self._read_orders()

    def _has_finished_despite_preemption(self) -> bool:
        """Tells whether a pre-empted job has done all its work, which is certain only if it never noticed the order.

        Any other may have saved its work and exited 0, or returned what it had so far.
        """
        was_noticed = self._has_sent_kill or (self._terminations and self._terminations[0].was_noticed)
        is_only_preempted = self._order and self._order.why == self._stopped == protocol.PREEMPTED
        return bool(is_only_preempted and not was_noticed)

    def _reap(self) -> bool:
        """Reaps the children that have ended, and returns whether any are left."""
        while True:
            try:
                pid, wait_status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if self._runner and pid == self._runners_pid:
                self._on_runners_exit(self._runner, wait_status)
            else:
                self._on_exit(pid, wait_status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)

    def _on_exit(self, pid: int, wait_status: int, cpu_seconds: float, size: int) -> None:
        self._cpu_seconds += cpu_seconds
        self._largest_process = max(self._largest_process, size)
        if pid == self._pid and self._wait_status is None:
            self._wait_status = wait_status
            self._schedule_signals(_LINGER, self._launch.grace)
        elif self._server:
            self._on_other_exit(self._server, pid, os.waitstatus_to_exitcode(wait_status))

    def _on_runners_exit(self, runner: Runner, wait_status: int) -> None:
        """Takes the first process's exit from the runner. If that was killed first, the process is our child now."""
        report, self._runners_pid = runner.latest(), 0
        self._pid = report.pid or runner.pid
        if report.stage == EXITED:
            self._on_exit(report.pid, report.wait_status, report.cpu_seconds, report.largest_process)
        elif report.stage != RUNNING and not self._stopped:
            sys.exit("the runner has died as it started the job")  # the daemon takes over, as at any launcher's death
        elif report.stage != RUNNING:
            self._on_exit(runner.pid, wait_status, 0.0, 0)

    def _on_other_exit(self, server: Server, pid: int, code: int) -> None:
        """Tells the client of an ``exec`` how its process has ended, and whether that was the job's doing."""
        self._exec_sessions.on_exit(pid)
        if code == -signal.SIGKILL and not self._stopped:
            self._poll()  # it may have used up the job's memory
        server.on_exit(pid, code, is_stopped=bool(self._stopped or self._terminations))

    def _read_orders(self) -> None:
        """Takes the time limit from the record, and obeys a new order to stop.

        It runs at every wake-up, since a daemon may die between writing an order and sending the signal.
        """
        orders = protocol.orders_in(self._record)
        if not self._is_past_deadline:
            limit = orders.time_limit.seconds if orders.time_limit else self._launch.time
            self._deadline = self._began + (limit or math.inf)
            if self._server:
                self._server.set_limit(limit, self._deadline)
            if self._signal:
                was_updated = bool(orders.time_limit and orders.time_limit.changed)
                self._signal_at = self._began + self._signal.due_after(limit, was_updated, self._signalled)
        if (stop := orders.stop) and stop != self._order:
            self._order = stop
            self._stop(stop.why, stop.grace)

    def _send_early_signal(self, early: EarlySignal) -> None:
        self._signal_at = math.inf
        if self._stopped or self._wait_status is not None:
            self._signal = None
            return
        stop = early.as_stop(self._deadline - time.monotonic(), self._launch.grace)
        self._signalled = protocol.Signalled(early.number, time.monotonic() - self._began, bool(stop))
        with contextlib.suppress(OSError):  # a full disk must not cost the job its signal
            protocol.append(self._record, signalled=self._signalled)
        if stop:
            self._stop(stop.why, stop.grace)
        else:
            early.send(self._processes(), self._pid)

    def _stop(self, why: str, grace: float) -> None:
        if self._wait_status is None:
            self._stopped = self._stopped or why
        self._kill_at = min(self._kill_at, time.monotonic() + grace)  # a second order may shorten the grace
        has_returned = self._launch.call and why == protocol.PREEMPTED and os.path.exists(self._launch.verdict)
        if not has_returned:  # or it has only its exit handlers left to run
            self._schedule_signals(0, grace)

    def _schedule_signals(self, delay: float, grace: float) -> None:
        """Schedules SIGTERM for the job's processes after ``delay``, and SIGKILL ``grace`` seconds later."""
        if not self._terminations:
            self._term_at = min(self._term_at, time.monotonic() + delay)
            self._kill_at = min(self._kill_at, self._term_at + grace)

    def _run_due_timers(self) -> None:
        if time.monotonic() >= self._deadline:
            self._deadline, self._is_past_deadline = math.inf, True
            if not self._stopped:
                self._stop(protocol.TIME, self._launch.grace)
        if self._interactive and self._interactive.is_abandoned and self._kill_at == math.inf:
            self._stop(protocol.NO_CLIENT, self._launch.grace)
        if self._signal and time.monotonic() >= self._signal_at:
            self._send_early_signal(self._signal)
        now = time.monotonic()
        if now >= self._term_at:
            if not self._terminations:
                self._begin_terminations()
            self._term_at = math.inf
            if now < self._kill_at:
                for termination in self._terminations:
                    termination.advance(self._kill_at)
                self._term_at = min(termination.due for termination in self._terminations)
        if now >= self._kill_at and self._may_fetch and self._wait_status is None:
            procfs.send([self._pid], protocol.KILL_REMOTE_SIGNAL)
            self._may_fetch, self._kill_at = False, now + protocol.FETCH_TIMEOUT
        if now >= self._kill_at:
            if self._group:
                cgroup.kill(self._group)
            procfs.send(self._processes(), signal.SIGKILL)
            self._has_sent_kill, self._term_at = True, math.inf
            self._kill_at = now + 0.1  # again, for those that were forked meanwhile
        if now >= self._poll_at:
            move_to_cores(self._own_cores)  # out of the way of a job that may keep its cores busy
            self._poll()
            if self._launch.socket_prefix and not self._server:
                self._open_server()

    def _begin_terminations(self) -> None:
        sessions = self._exec_sessions
        finders = [sessions.other_processes, sessions.processes] if sessions else [self._processes]
        self._leftovers = 0 if self._wait_status is None else len(finders[0]())
        self._terminations = list(map(Termination, finders))

    def _poll(self, is_over: bool = False) -> None:
        """Samples memory, stops a job that has run out of it, rotates the logs, and schedules the next poll."""
        if self._launch.is_tied and not is_daemon_connected():
            self._stop(protocol.CANCELLED, 0)
        if self._oom and self._memory:
            if not is_over:  # the last sample is taken with the peak
                self._memory.sample()
            # The kernel kills one process, and the rest may hang without it or even exit 0.
            if cause := self._oom.cause(is_over):
                self._met_memory_limit = cause == protocol.MEMORY
                self._stopped = self._stopped or cause
                self._stop(cause, 0)
        limit = self._launch.max_output
        sizes = {log: log_rotation.size(log) for log in (self._launch.stdout, self._launch.stderr)}
        for log, size in sizes.items():
            if size > limit:
                log_rotation.rotate(log, limit)
                self._rotated.add(log)
        if is_over:
            return
        is_flooding = abs(sum(sizes.values()) - self._log_sizes) > limit / 8 or max(sizes.values()) > limit
        longest = _LONGEST_POLL if sum(sizes.values()) != self._log_sizes else _QUIET_POLL
        self._log_sizes = sum(sizes.values())
        self._poll_every = _SHORTEST_POLL if is_flooding else min(self._poll_every * 1.25, longest)
        self._poll_at = time.monotonic() + self._poll_every
