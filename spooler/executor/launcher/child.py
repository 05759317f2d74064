"""Turns a fork of the launcher into the job's first process, with its own session, cgroup, streams and directory."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import signal
from _signal import pthread_sigmask as _set_signal_mask  # type: ignore[import-not-found]  # makes no enums
from collections.abc import Sequence
from typing import NoReturn

from .. import protocol
from ..protocol import Cgroup, Launch, Verdict
from ..system import cgroup, disk, kernel_files, log_rotation, procfs
from . import ulimits
from .handover import Handover

prctl = ctypes.CDLL(None, use_errno=True).prctl
_PR_SET_PDEATHSIG = 1
APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
_when_there_is_room = functools.partial(disk.when_there_is_room, name=disk.WAITS_TO_START)


def become_job(launch: Launch, record: int, handover: Handover) -> None:
    """Sets this process up as the job, and then executes the command or returns, ready to run a function.

    Any error ends the process, since it must never get back into the launcher's loop.
    """
    try:
        if os.getsid(0) != os.getpid():  # a preforked process already has its own session
            os.setsid()
        first = procfs.identify(os.getpid())
        assert first
        _when_there_is_room(lambda: protocol.append_line(record, protocol.started(first)))
        confine(launch.cgroup, launch.cores)
        kernel_files.try_write("/proc/self", "oom_score_adj", launch.oom_score)
        if launch.is_tied:
            die_with_launcher(True)
        _set_signal_mask(signal.SIG_SETMASK, ())
        os.umask(launch.umask)
        _open_streams(launch, record, handover)
        if launch.snapshot:
            launch = _enter_snapshot(launch, record)
        ulimits.lower_in_job(launch)
        if launch.argv:
            _exec(launch, record)
        os.close(record)
        handover.close()
    except BaseException as error:
        _fail(record, "cannot_start", f"could not start: {error}", 126)


def detach_from_launcher() -> None:
    """Gives a preforked process its own session, unblocks its signals, and closes its copy of the launcher's socket.

    The daemon learns of the launcher's death when that socket closes, so no other process may keep it open.
    """
    os.setsid()
    _redirect(os.devnull, os.O_RDWR, 0, 2)
    _set_signal_mask(signal.SIG_SETMASK, ())


def die_with_launcher(is_tied: bool) -> None:
    """Sets whether the kernel kills this process when its launcher dies."""
    prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL if is_tied else 0))


def confine(group: Cgroup | None, cores: Sequence[int]) -> None:
    """Moves the calling thread into the job's cgroup and onto its cores."""
    if group:
        cgroup.join(group)
    if cores:
        os.sched_setaffinity(0, cores)


def _redirect(path: str, flags: int, *targets: int) -> None:
    descriptor = _when_there_is_room(lambda: os.open(path, flags, 0o666))
    for target in targets:
        os.dup2(descriptor, target)
    os.close(descriptor)


def _open_streams(launch: Launch, record: int, handover: Handover) -> None:
    """Points stdin at /dev/null and the output at the job's logs, and changes to the job's directory."""
    _redirect(os.devnull, os.O_RDWR, 0, 1, 2)
    try:
        _redirect(launch.stderr, APPEND, 2)
        if not launch.output:
            _redirect(launch.stdout, APPEND, 1)
        try:
            if launch.makes_cwd:
                os.makedirs(launch.cwd, exist_ok=True)
            os.chdir(launch.cwd)
        except OSError as error:
            _fail(record, "bad_cwd", f"cannot run in {launch.cwd}: {error.strerror}", 126)
        if launch.output:
            os.makedirs(os.path.dirname(launch.output), exist_ok=True)
            _redirect(launch.output, APPEND, 1, 2)
            _link_to_output(launch.stdout, launch.output, handover)
    except OSError as error:
        _fail(record, "cannot_start", f"cannot write its output to {error.filename}: {error.strerror}", 126)


def _enter_snapshot(launch: Launch, record: int) -> Launch:
    from ..snapshot import unpack

    try:
        return unpack.enter(launch)
    except unpack.NoDirectory as error:
        _fail(record, "bad_cwd", str(error), 126)
    except (OSError, ValueError) as error:
        _fail(record, "cannot_start", f"cannot unpack its snapshot: {error}", 126)


def _link_to_output(log: str, output: str, handover: Handover) -> None:
    """Makes the job's log a link to its open ``output`` file, once it is noted where the job begins there."""
    if os.path.islink(log) or not os.path.exists(log):  # or ``output`` names the log itself
        # If the launcher never fills this in, readers warn. With no span they would take the log for one of 0.1.0.
        _redirect(log_rotation.span_file(log), APPEND | os.O_TRUNC)
        handover.give(1)
    if size := os.fstat(1).st_size:
        _when_there_is_room(lambda: log_rotation.set_offset(log, -size))
    with contextlib.suppress(FileExistsError):
        _when_there_is_room(lambda: os.symlink(output, log))


def _exec(launch: Launch, record: int) -> NoReturn:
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
            _fail(record, "missing_command", f"{program}: the interpreter on its #! line was not found", 127)
        hint = f"; write ./{program} for the file of that name" if os.path.isfile(program) else ""
        hint = hint or ("; give a shell line to bash -c" if " " in program and "/" not in program.split()[0] else "")
        _fail(record, "missing_command", f"command not found: {program}{hint}", 127)
    except OSError as error:
        _fail(record, "cannot_start", f"cannot run {program}: {error.strerror}", 126)


def _fail(record: int, code: str, reason: str, exit_code: int) -> NoReturn:
    """Writes why the job could not start to its record and its stderr, and exits."""
    try:
        protocol.append(record, verdict=Verdict(False, code, reason[:1000]))
        disk.warn(reason)
    finally:
        os._exit(exit_code)
