"""Starts the ranks of a step, passes signals on to them, and waits until all have ended."""

import contextlib
import ctypes
import errno
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from spooler.executor.system import procfs, step_mark
from spooler.executor.system.termination import Termination
from spooler.slurm.console import warn
from spooler.slurm.step.ranks import Rank
from spooler.slurm.step.streams import Streams

_GRACE = 30.0  # Slurm's KillWait
_PR_SET_PDEATHSIG = 1
_KEYS = signal.SIGINT, signal.SIGQUIT
_PASSED_ON = *_KEYS, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
_MAY_BE_IGNORED = {*_PASSED_ON, signal.SIGPIPE, signal.SIGXFSZ}
"""What ``&``, ``nohup``, a trap or Python has srun ignore. A rank that inherited that would miss its ``--signal``."""


class Program(NamedTuple):
    """What every rank runs."""

    argv: Sequence[str]
    directory: str
    """Where, if not in srun's own directory."""
    path: Sequence[str]
    """The folders of srun's own PATH, which ``--export`` may keep from the ranks."""
    open_files: tuple[int, int]
    """The limit that srun was started with."""


class Patience(NamedTuple):
    """When the ranks that still run are stopped."""

    seconds: float = math.inf
    after_first_exit: float = math.inf
    stops_at_failure: bool = False


def catch_signals() -> list[int]:
    """Makes this process known as an srun, and returns the signals that it catches. For now each only ends it."""
    wanted = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    caught = [*wanted, signal.SIGTERM, step_mark.JOB_IS_STOPPING]
    for number in caught:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    step_mark.mark()
    return caught


class Supervisor:
    """The processes of one step. ``codes`` has the exit code of each rank that has ended, negative for a signal."""

    def __init__(self, caught: Sequence[int], patience: Patience) -> None:
        self.codes: dict[int, int] = {}
        self.was_stopped = False
        self._awaited = {*caught, signal.SIGCHLD}
        self._patience = patience
        self._running: dict[int, int] = {}
        """The number of each rank, by its pid."""
        self._shares_terminal = False
        self._is_job_stopping = False
        self._stop_at = time.monotonic() + patience.seconds
        self._kill_at = math.inf
        self._termination: Termination | None = None

    def start(self, program: Program, ranks: Sequence[Rank], streams: Streams) -> None:
        # Only the terminal's foreground group may read it. With SIGTTIN blocked, srun's own read fails instead.
        self._shares_terminal = any(os.isatty(files[0]) for files in streams.of_rank)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self._awaited, signal.SIGTTIN})
        libc, srun = ctypes.CDLL(None), os.getpid()
        for rank, files in zip(ranks, streams.of_rank, strict=True):
            if pid := os.fork():
                self._running[pid] = rank.number
                if not self._shares_terminal:
                    with contextlib.suppress(OSError):  # it has done so itself, and has gone on
                        os.setpgid(pid, pid)
                continue
            try:
                libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # its CPUs and GPUs are free once srun has gone
                if os.getppid() == srun:
                    if not self._shares_terminal:
                        os.setpgid(0, 0)
                    for number in self._awaited | _MAY_BE_IGNORED - set(_KEYS if self._shares_terminal else ()):
                        signal.signal(number, signal.SIG_DFL)
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                    _become(program, rank, files)
            finally:
                os._exit(1)
        streams.start()

    def wait(self) -> None:
        while self._reap():
            due = min(self._stop_at, self._kill_at, self._termination.due if self._termination else math.inf)
            pause = min(max(0, due - time.monotonic()), 3600)
            if received := signal.sigtimedwait(self._awaited, pause):
                self._on_signal(received.si_signo)
            self._run_due_timers()

    def _reap(self) -> bool:
        """Takes note of the ranks that have ended, and returns whether any are left."""
        for pid in list(self._running):
            if (found := os.waitpid(pid, os.WNOHANG))[0]:
                self.codes[self._running.pop(pid)] = code = os.waitstatus_to_exitcode(found[1])
                delay = 0 if code and self._patience.stops_at_failure else self._patience.after_first_exit
                self._stop_at = min(self._stop_at, time.monotonic() + delay)
        return bool(self._running)

    def _on_signal(self, number: int) -> None:
        if number == step_mark.JOB_IS_STOPPING:
            self._is_job_stopping = True
        elif number == signal.SIGTERM:
            self._stop()
        elif number in _KEYS and not self._shares_terminal:
            for pid in self._running:
                with contextlib.suppress(OSError):
                    os.killpg(pid, number)
        elif number in _PASSED_ON and number not in _KEYS:
            procfs.send(self._running, number)

    def _stop(self) -> None:
        if not self._termination and not self._is_job_stopping:
            self.was_stopped = True
            self._termination = Termination(lambda: [os.getpid(), *procfs.descendants(os.getpid())])
            self._kill_at = time.monotonic() + _GRACE

    def _run_due_timers(self) -> None:
        now = time.monotonic()
        if now >= self._stop_at:
            self._stop_at = math.inf
            if not self._termination and not self._is_job_stopping:
                warn("stopping the tasks that still run" if self.codes else "the step has reached its time limit")
            self._stop()
        if now >= self._kill_at:
            self._kill_at = now + 0.1
            procfs.send(procfs.descendants(os.getpid()), signal.SIGKILL)
        if self._termination and now >= self._termination.due:
            self._termination.advance(self._kill_at)


def _become(program: Program, rank: Rank, files: Sequence[int]) -> NoReturn:
    """Turns a fork of srun into a rank. As under Slurm, one that cannot start exits with the number of the error."""
    name = program.argv[0]
    try:
        for stream, file in enumerate([os.dup(file) for file in files]):
            os.dup2(file, stream)
        resource.setrlimit(resource.RLIMIT_NOFILE, program.open_files)
        if rank.cores:
            os.sched_setaffinity(0, rank.cores)
        if program.directory:
            os.chdir(program.directory)
        env = (
            rank.env | {"SLURM_TASK_PID": str(os.getpid())} | ({"PWD": program.directory} if program.directory else {})
        )
        if rank.pmi is not None:
            os.set_inheritable(rank.pmi, True)
            env["PMI_FD"] = str(rank.pmi)
        path = find_program(name, program.path)
        try:
            os.execve(path, list(program.argv), env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve(find_program("bash", program.path), ["bash", "--", path, *program.argv[1:]], env)  # it has no #!
    except OSError as error:
        warn(f"error: execve(): {name}: {error.strerror}")
        os._exit(error.errno or 1)


def find_program(name: str, folders: Sequence[str]) -> str:
    """Looks in these folders and then in the current one, as Slurm does."""
    paths = [] if "/" in name else [os.path.join(folder, name) for folder in folders]
    return next((path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)), name)
