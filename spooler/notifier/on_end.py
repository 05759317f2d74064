"""Runs a job's ``on_end`` command within its limits, keeps its output, and kills whatever it leaves behind."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import threading
import time
from typing import IO

from spooler.executor.system import procfs
from spooler.model.errors import explain
from spooler.model.layout import JobFolder
from spooler.model.notification import NotifierRequest, record
from spooler.model.units import format_duration, format_size

_PR_SET_CHILD_SUBREAPER = 36
_MOST_OUTPUT = 1 << 20
_POLL = 0.5
_DYING_TAKES = 5.0


def run(request: NotifierRequest) -> str:
    """Returns what was wrong with the run, in words that follow "on_end", or nothing if the command exited with 0."""
    ((_, status),) = request.news
    folder = JobFolder(request.env["SPOOL_JOB_DIR"])
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.alarm(round(request.seconds + _DYING_TAKES))  # for a directory that hangs
    cwd = request.cwd
    if not os.path.isdir(cwd):
        cwd = folder.where
        _append(
            folder, f"spooler: {request.cwd} is missing, so on_end runs in the job's folder\n".encode(errors="replace")
        )
    record(begun=True)
    try:
        process = subprocess.Popen(
            request.command,
            cwd=cwd,
            env={**request.env, "PWD": cwd},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        return f"could not start: {explain(error)}"
    threading.Thread(target=_feed, args=(process.stdin, f"{json.dumps(status)}\n".encode()), daemon=True).start()
    (copier := threading.Thread(target=_keep_output, args=(process.stdout, folder), daemon=True)).start()
    problem = _wait(process, request)
    signal.alarm(0)
    _kill_descendants()
    copier.join(_DYING_TAKES)
    return problem and f"{problem}; its output is in {folder.on_end_log.name}"


def _wait(process: subprocess.Popen[bytes], request: NotifierRequest) -> str:
    deadline = time.monotonic() + request.seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            code = process.wait(min(left, _POLL))
        except subprocess.TimeoutExpired:
            if procfs.memory_of(procfs.descendants(os.getpid())) > request.memory:  # there may be no cgroup
                return f"was killed for using more than {format_size(request.memory)} of memory"
            continue
        if code == -signal.SIGKILL:
            return f"was killed, perhaps for using more than {format_size(request.memory)} of memory"
        return "" if not code else f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
    return f"was killed at its time limit of {format_duration(request.seconds)}"


def _kill_descendants() -> None:
    """Kills every process that the command has started. However it detached, it is a descendant of this subreaper."""
    deadline = time.monotonic() + _DYING_TAKES
    while (pids := procfs.descendants(os.getpid())) and time.monotonic() < deadline:
        procfs.send(pids, signal.SIGKILL)
        time.sleep(0.01)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _feed(stdin: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError), stdin:  # a command need not read it
        stdin.write(data)


def _keep_output(output: IO[bytes], folder: JobFolder) -> None:
    room = _MOST_OUTPUT
    while piece := os.read(output.fileno(), 1 << 16):
        if room >= 0:
            cut = f"\nspooler: output past {format_size(_MOST_OUTPUT)} is not kept\n" if len(piece) > room else ""
            _append(folder, piece[:room] + cut.encode())
            room -= len(piece)


def _append(folder: JobFolder, data: bytes) -> None:
    with contextlib.suppress(OSError), open(folder.on_end_log, "ab") as log:  # a full disk must not stop the command
        log.write(data)
