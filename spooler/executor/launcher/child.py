"""Turns a fork of the launcher into the job's first process, with its own session, cgroup, streams and directory."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import signal
import termios
from _signal import pthread_sigmask as _set_signal_mask  # type: ignore[import-not-found]  # makes no enums
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from .. import protocol
from ..protocol import Launch, Verdict
from ..system import cgroup, disk, kernel_files, log_rotation, procfs
from . import ulimits
from .handover import Handover

if TYPE_CHECKING:
    from .interactive import InteractiveJob

prctl = ctypes.CDLL(None, use_errno=True).prctl
_PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 1, 15, 36
APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
_when_there_is_room = functools.partial(disk.when_there_is_room, name=disk.WAITS_TO_START)


class CannotStart(Exception):
    """Says why a process could not become the job, with a verdict's code and the exit code of a shell."""

    def __init__(self, code: str, reason: str, exit_code: int = 126) -> None:
        super().__init__(reason)
        self.code, self.reason, self.exit_code = code, reason, exit_code


def become_job(launch: Launch, record: int, handover: Handover, interactive: InteractiveJob | None = None) -> None:
    """Sets this process up as the job, and then executes the command or returns, ready to run a function.

    Any error ends the process, since it must never get back into the launcher's loop.
    """
    try:
        if os.getsid(0) != os.getpid():  # a preforked process already has its own session
            os.setsid()
        first = procfs.identify(os.getpid())
        assert first
        _when_there_is_room(lambda: protocol.append_line(record, protocol.started(first)))
        if launch.is_tied:
            die_with_launcher(True)
        take_limits(launch)
        _redirect(os.devnull, os.O_RDWR, 0, 1, 2)
        if interactive:
            take_streams(interactive.streams(), has_terminal=launch.interactive != protocol.PIPES)
            enter_directory(launch)
        else:
            _open_logs(launch, handover)
        if launch.snapshot:
            launch = _enter_snapshot(launch)
        if launch.argv:
            execute(launch)
        ulimits.lower_in_job(launch)
        os.close(record)
        handover.close()
    except CannotStart as error:
        _fail(record, error)
    except BaseException as error:
        _fail(record, CannotStart("cannot_start", f"could not start: {error}"))


def take_limits(launch: Launch) -> None:
    """Puts this process under the job's limits, with the job's umask and no signal blocked."""
    if launch.cgroup:
        cgroup.join(launch.cgroup)
    if launch.cores:
        os.sched_setaffinity(0, launch.cores)
    kernel_files.try_write("/proc/self", "oom_score_adj", launch.oom_score)
    _set_signal_mask(signal.SIG_SETMASK, ())
    os.umask(launch.umask)


def take_streams(files: Sequence[int], has_terminal: bool) -> None:
    """Makes three files this process's stdin, stdout and stderr. A terminal becomes its session's."""
    for target, file in enumerate(files):
        os.dup2(file, target)
    if has_terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def enter_directory(launch: Launch) -> None:
    try:
        if launch.makes_cwd:
            os.makedirs(launch.cwd, exist_ok=True)
        os.chdir(launch.cwd)
    except OSError as error:
        raise CannotStart("bad_cwd", f"cannot run in {launch.cwd}: {error.strerror}") from None


def detach_from_launcher() -> None:
    """Gives a fork of the launcher its own session, unblocks its signals, and closes its copy of the launcher's socket.

    The daemon learns of the launcher's death when that socket closes, so no other process may keep it open.
    """
    os.setsid()
    _redirect(os.devnull, os.O_RDWR, 0, 2)
    _set_signal_mask(signal.SIG_SETMASK, ())


def die_with_launcher(is_tied: bool) -> None:
    """Sets whether the kernel kills this process when its launcher dies."""
    prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL if is_tied else 0))


def _redirect(path: str, flags: int, *targets: int) -> None:
    descriptor = _when_there_is_room(lambda: os.open(path, flags, 0o666))
    for target in targets:
        os.dup2(descriptor, target)
    os.close(descriptor)


def _open_logs(launch: Launch, handover: Handover) -> None:
    """Points the output at the job's logs, and changes to the job's directory."""
    try:
        _redirect(launch.stderr, APPEND, 2)
        if not launch.output:
            _redirect(launch.stdout, APPEND, 1)
        enter_directory(launch)
        if launch.output:
            _open_users_file(launch.output, launch.truncates, 1)
            _link_to_file(launch.stdout, launch.output, 1, handover)
        if launch.error and not _is_stdout(launch.error):
            _open_users_file(launch.error, launch.truncates, 2)
            if os.path.isfile(launch.stderr) and not os.path.samestat(os.lstat(launch.stderr), os.fstat(2)):
                os.unlink(launch.stderr)  # it was only for the errors until here
            _link_to_file(launch.stderr, launch.error, 2, handover)
        elif launch.output or launch.error:
            os.dup2(1, 2)
    except OSError as error:
        raise CannotStart("cannot_start", f"cannot write its output to {error.filename}: {error.strerror}") from None
    try:
        if launch.input:
            _redirect(launch.input, os.O_RDONLY | os.O_NOCTTY, 0)
    except OSError as error:
        raise CannotStart("cannot_start", f"cannot read its input from {launch.input}: {error.strerror}") from None


def _open_users_file(path: str, truncates: bool, target: int) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    _redirect(path, APPEND | (os.O_TRUNC if truncates else 0), target)


def _is_stdout(path: str) -> bool:
    return os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(1))


def _enter_snapshot(launch: Launch) -> Launch:
    from ..snapshot import unpack

    try:
        return unpack.enter(launch)
    except unpack.NoDirectory as error:
        raise CannotStart("bad_cwd", str(error)) from None
    except (OSError, ValueError) as error:
        raise CannotStart("cannot_start", f"cannot unpack its snapshot: {error}") from None


def _link_to_file(log: str, output: str, stream: int, handover: Handover) -> None:
    """Makes a log a link to the job's open ``output`` or ``error`` file, once it is noted where it begins there."""
    if os.path.islink(log) or not os.path.exists(log):  # or the option names the log itself
        # If the launcher never fills this in, readers warn. With no span they would take the log for one of 0.1.0.
        _redirect(log_rotation.span_file(log), APPEND | os.O_TRUNC)
        handover.give(stream)
    if size := os.fstat(stream).st_size:
        _when_there_is_room(lambda: log_rotation.set_offset(log, -size))
    with contextlib.suppress(FileExistsError):
        _when_there_is_room(lambda: os.symlink(output, log))


def execute(launch: Launch) -> NoReturn:
    ulimits.lower_in_job(launch)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two
        signal.signal(number, signal.SIG_DFL)
    program = launch.argv[0]
    try:
        try:
            os.execvpe(program, launch.argv, launch.env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # The file has no #! line. A shell would run it as a shell script, so hand it to bash.
            os.execvpe("bash", ["bash", "-c", 'exec "$0" "$@"', *launch.argv], launch.env)
    except (FileNotFoundError, NotADirectoryError):
        folders = [""] if "/" in program else os.get_exec_path(launch.env)
        if any(os.path.isfile(os.path.join(folder, program)) for folder in folders):
            raise CannotStart(
                "missing_command", f"{program}: the interpreter on its #! line was not found", 127
            ) from None
        hint = f"; write ./{program} for the file of that name" if os.path.isfile(program) else ""
        hint = hint or ("; give a shell line to bash -c" if " " in program and "/" not in program.split()[0] else "")
        raise CannotStart("missing_command", f"command not found: {program}{hint}", 127) from None
    except OSError as error:
        raise CannotStart("cannot_start", f"cannot run {program}: {error.strerror}") from None


def execute_or_fail(launch: Launch, record: int) -> NoReturn:
    try:
        execute(launch)
    except CannotStart as error:
        _fail(record, error)


def _fail(record: int, error: CannotStart) -> NoReturn:
    """Writes why the job could not start to its record and its stderr, and exits."""
    try:
        protocol.append(record, verdict=Verdict(False, error.code, error.reason[:1000]))
        disk.warn(error.reason)
    finally:
        os._exit(error.exit_code)
