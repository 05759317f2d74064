"""Runs the tasks of a lease one after another, in a fork of the launcher that stays in the attempt's cgroup.

A task inherits its cgroup, its cores and its limits from this **runner**. So a command needs no fork of Python, and
nothing has to join a cgroup, which is slow under v2. The runner enforces nothing, and deals only with a task that
completes plainly. The launcher stays outside, and supervises the last task that the runner starts like any other job.

The runner is that task's parent to its end, since a process may ask for a signal when its parent dies. It tells the
launcher over a pipe how far it has come.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import struct
import time
from _signal import pthread_sigmask as _set_signal_mask  # type: ignore[import-not-found]  # makes no enums
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import lease as leases
from .. import protocol
from ..lease import Lease, LeasedTask, Step
from ..protocol import Launch
from ..system import kernel_files, procfs
from ..system.reused_cgroup import Baseline, ReusedCgroup
from . import child, ulimits

if TYPE_CHECKING:
    from ..call.process import CallProcess

NAME = "spool-runner"

IDLE, STARTING, RUNNING, EXITED = range(4)
"""How far a task has come. It is ``STARTING`` while its process may exist, but has no known pid."""

_REPORT = struct.Struct("4q3d3q")
_PATIENCE = 1.0
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Report(NamedTuple):
    """What the runner has last said of a task. The lease's first task has the place 0."""

    place: int = 0
    stage: int = IDLE
    pid: int = 0
    wait_status: int = 0
    began: float = 0.0
    """By the monotonic clock."""
    cpu_seconds: float = 0.0
    cpu_before: float = 0.0
    memory_before: int = 0
    old_peak: int = 0
    largest_process: int = 0

    @property
    def baseline(self) -> Baseline:
        return Baseline(self.cpu_before, self.memory_before, self.old_peak)


class Runner:
    """A launcher's handle on the runner of one lease. The owner calls ``fork``, ``wait`` and ``close``."""

    def __init__(self, launch: Launch, record: int) -> None:
        assert launch.lease and launch.cgroup
        self.pid = 0
        self.counters = ReusedCgroup(launch.cgroup)
        self._first = launch
        self._lease = Lease(*launch.lease)
        self._record = record
        self._ends = time.monotonic() + self._lease.seconds
        self._reports, self._theirs = os.pipe()
        self._latest = Report()

    def fork(self, call: CallProcess | None, close_launchers_files: Callable[[], None]) -> LeasedTasks | None:
        """Starts the runner. It returns None in the launcher, and in the runner, the tasks to run there."""
        launcher = os.getpid()
        if pid := os.fork():
            self.pid = pid
            os.close(self._theirs)
            os.set_blocking(self._reports, False)
            return None
        try:
            os.close(self._reports)
            close_launchers_files()
            tasks = LeasedTasks(self._first, call, self._record, self._theirs, self.counters, self._ends)
            tasks.enter_slot(launcher)
        except BaseException:
            os._exit(126)
        return tasks

    def close(self) -> None:
        os.close(self._reports)
        self.counters.close()

    def latest(self) -> Report:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._reports, _REPORT.size * 64):
                self._latest = Report(*_REPORT.unpack(data[-_REPORT.size :]))
        return self._latest

    def wait(self) -> Launch | None:
        """Waits until no further task can start, and returns the launch of the last one, for a ``Monitor``.

        It returns None, with the runner gone, if nothing of that task has run.
        """
        pause, overdue_at = 0.001, math.inf
        while not os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            now, orders = time.monotonic(), protocol.orders_in(self._record)
            if now < self._ends and not orders.stop:  # an order comes after the recall
                signal.sigtimedwait([signal.SIGCHLD, protocol.ORDER_SIGNAL], self._ends - now)
                continue
            report = self.latest()
            # The runner looks at the clock and for a recall once it has reaped a task, so this one is its last.
            if report.stage == RUNNING and _is_unreaped(report.pid):
                return self._launch_of(report)
            limit = orders.time_limit and orders.time_limit.seconds
            if orders.stop or (limit and now > self._ends + limit):
                overdue_at = min(overdue_at, now + _PATIENCE)
            if now > overdue_at and report.stage in (STARTING, RUNNING):  # it is suspended, or a filesystem hangs
                return self._launch_of(report)
            if now > overdue_at:
                os.kill(self.pid, signal.SIGKILL)
            signal.sigtimedwait([signal.SIGCHLD, protocol.ORDER_SIGNAL], pause)
            pause = min(pause * 2, _PATIENCE)
        report = self.latest()
        if report.stage != IDLE and report.place == len(leases.steps_in(_read(self._record))):
            return self._launch_of(report)
        os.waitpid(self.pid, 0)
        return None

    def _launch_of(self, report: Report) -> Launch:
        if not report.place:
            return self._first
        return _launch_of(LeasedTask(*self._lease.tasks[report.place - 1]), self._first, self._lease)


def _is_unreaped(pid: int) -> bool:
    """It does not ask /proc, which may hide a process that runs a setuid program."""
    try:
        os.getsid(pid)
    except ProcessLookupError:
        return False
    return True


def _read(record: int) -> bytes:
    return os.pread(record, protocol.MAX_RECORD, 0)


def _launch_of(task: LeasedTask, first: Launch, lease: Lease) -> Launch:
    start = len(lease.folder)
    return first._replace(
        task=task.number,
        argv=task.argv,
        env={**first.env, **task.env},
        call=first.call and [*first.call[:-1], task.folder + first.call[-1][start:]],
        verdict=task.folder + first.verdict[start:],
        stdout=task.folder + first.stdout[start:],
        stderr=task.folder + first.stderr[start:],
        socket_prefix=task.socket_prefix,
    )


class LeasedTasks:
    """The runner's own side. Any error ends it, and the launcher finds out from its last report what that means.

    A task that has not begun is then started in the ordinary way, which can wait for room and say why it cannot start.
    """

    def __init__(
        self, first: Launch, call: CallProcess | None, record: int, reports: int, counters: ReusedCgroup, ends: float
    ) -> None:
        assert first.lease
        self._first = first
        self._call = call
        self._lease = Lease(*first.lease)
        self._ends = ends
        self._record = record
        self._reports = reports
        self._counters = counters

    def enter_slot(self, launcher: int) -> None:
        """Takes on all that the tasks are to inherit."""
        child.die_with_launcher(True)
        if os.getppid() != launcher:
            raise ProcessLookupError
        child.detach_from_launcher()
        if child.prctl(child.PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)):
            raise PermissionError
        kernel_files.try_write("/proc/self", "comm", NAME)
        # Until the launcher names a task's process, a daemon must know that something may have begun.
        protocol.append(self._record, started=procfs.identify(os.getpid()), earlier_use=protocol.EarlierUse(None))
        child.take_limits(self._first)
        _set_signal_mask(signal.SIG_SETMASK, range(1, signal.SIGSYS + 1))
        ulimits.lower_in_job(self._first)

    def run(self) -> CallProcess:
        """Runs the tasks, and exits. It returns only in the process of a call, with that call."""
        try:
            call = self._run(self._call, self._ends)
        except BaseException:
            os._exit(126)
        return call or os._exit(0)

    def _run(self, call: CallProcess | None, ends: float) -> CallProcess | None:
        launch, task, started = self._first, None, 0
        if call:
            os.chdir(launch.cwd)
            call.load_ahead([launch.task or 0, *(LeasedTask(*fields).number for fields in self._lease.tasks)])
        for place in range(len(self._lease.tasks) + 1):
            if call and place:
                call = call.for_task(launch)
            logs = [os.open(path, child.APPEND, 0o666) for path in (launch.stdout, launch.stderr)]
            if not (report := self._start(launch, logs, place)):
                return call
            report = self._until_exit(report)
            # The launcher learns of the last task's end by our exit, which must not wait for a sync of its logs.
            if place == len(self._lease.tasks) or time.monotonic() >= ends:
                break
            if not (step := self._plain_end(launch, logs, report)) or time.monotonic() >= ends:
                break
            step = step._replace(time=max(step.time, started))
            if not self._take_step(step, place):
                break
            if call:
                os.unlink(launch.verdict)
            os.umask(self._lease.umask)
            if task:  # the daemon writes the first task's, which it has shown as running
                _write_status(task.folder, leases.status_text(self._lease, task, started, step))
            task, started = LeasedTask(*self._lease.tasks[place]), step.time
            _make_folder(task.folder)
            os.umask(launch.umask)
            launch = _launch_of(task, self._first, self._lease)
        return None

    def _tell(self, report: Report) -> Report:
        os.write(self._reports, _REPORT.pack(*report))
        return report

    def _start(self, launch: Launch, logs: list[int], place: int) -> Report | None:
        """Starts a task's process. It returns None in that process, if the task is a call."""
        os.chdir(launch.cwd)
        program = _find_program(launch.argv[0], launch.env.get("PATH", os.defpath)) if launch.argv else None
        began, baseline = time.monotonic(), self._counters.begin()
        self._tell(Report(place, STARTING, 0, 0, began, 0.0, *baseline))
        try:
            pid = (program and _spawn(program, launch, logs)) or os.fork()
        except (OSError, ValueError):
            self._tell(Report(place))
            raise
        if pid:
            return self._tell(Report(place, RUNNING, pid, 0, began, 0.0, *baseline))
        os.setsid()
        for target, log in enumerate(logs, 1):
            os.dup2(log, target)
        _set_signal_mask(signal.SIG_SETMASK, ())
        if program:
            child.execute_or_fail(launch, self._record)
        for descriptor in (*logs, self._record, self._reports):
            os.close(descriptor)
        self._counters.close()
        return None

    def _until_exit(self, running: Report) -> Report:
        """Reaps the task's first process, and those of its orphans that end before it."""
        cpu_seconds, largest, pid = 0.0, 0, 0
        while pid != running.pid:
            pid, wait_status, usage = os.wait4(-1, 0)
            cpu_seconds += usage.ru_utime + usage.ru_stime
            largest = max(largest, usage.ru_maxrss * 1024)
        return self._tell(
            Report(running.place, EXITED, pid, wait_status, running.began, cpu_seconds, *running.baseline, largest)
        )

    def _plain_end(self, launch: Launch, logs: list[int], exited: Report) -> Step | None:
        """Closes the logs and returns the task's step, if there is nothing more to say of it than it has completed."""
        ended = time.time_ns() // 1_000_000
        if exited.wait_status or _has_children() or not self._counters.is_as_new():
            return None
        if signal.sigtimedwait([signal.SIGTERM], 0):  # at a shutdown, the task may only have heeded the same signal
            return None
        if launch.call and not _has_returned(launch.verdict):
            return None
        for log in logs:
            if (size := os.fstat(log).st_size) > launch.max_output:
                return None
            if size:
                os.fsync(log)
            os.close(log)
        # What stays after the task is the cache of its files, which does not count.
        since = Baseline(0.0, max(exited.memory_before, self._counters.memory()), exited.old_peak)
        peak = self._counters.peak(since, exited.largest_process) or exited.largest_process
        return Step(ended, round(exited.cpu_seconds * 1000), peak)

    def _take_step(self, step: Step, place: int) -> bool:
        """Records the start of the next task durably. False means that the lease was recalled first."""
        line = step.line()
        is_whole = os.write(self._record, line) == len(line)
        data = _read(self._record)
        if not (is_whole and data.endswith(line) and leases.RECALL not in data) and len(leases.steps_in(data)) <= place:
            return False
        os.fdatasync(self._record)
        return True


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_returned(verdict: str) -> bool:
    descriptor = os.open(verdict, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, len(protocol.RETURNED_LINE) + 1) == protocol.RETURNED_LINE
    finally:
        os.close(descriptor)


def _make_folder(folder: str) -> None:
    try:
        os.mkdir(folder)
    except FileNotFoundError:  # it is the first of its thousand
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(folder))
        os.mkdir(folder)


def _write_status(folder: str, text: bytes) -> None:
    """Writes a task's status.json. It fails rather than replace one, since the daemon's may be newer."""
    temporary = f"{folder}/.status.json.first"
    descriptor = os.open(temporary, _NEW_FILE, 0o666)
    try:
        while text:
            text = text[os.write(descriptor, text) :]
        os.link(temporary, f"{folder}/status.json")
    finally:
        os.close(descriptor)
        os.unlink(temporary)


def _find_program(program: str, path: str) -> str:
    for candidate in [program] if "/" in program else (f"{folder or '.'}/{program}" for folder in path.split(":")):
        if os.access(candidate, os.X_OK):
            return candidate
    raise FileNotFoundError(program)


def _spawn(program: str, launch: Launch, logs: list[int]) -> int | None:
    """Returns None under a Python that was built against a glibc too old for ``setsid``, as conda-forge's are."""
    streams: list[Any] = [(os.POSIX_SPAWN_DUP2, log, target) for target, log in enumerate(logs, 1)]
    how: dict[str, Any] = {"setsid": True, "setsigmask": (), "setsigdef": _IGNORED_BY_PYTHON}
    try:
        return os.posix_spawn(program, launch.argv, launch.env, file_actions=streams, **how)
    except NotImplementedError:
        return None
