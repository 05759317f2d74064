"""The launcher: runs one attempt at a time, each in a fresh process, and writes down how it ended.

It has the job's owner's rights and no more. It is a child subreaper, so every process of its job stays its descendant,
however it forks. When the daemon goes away it sees its attempt through, and then exits.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import signal
import socket
import stat
import sys
from typing import Any

from . import cgroup, child, disk, monitor, protocol, rotation, tree
from .protocol import Launch, Verdict

_RELAY_DIED = "its relay to Dask, or its launcher there, died, so its fate is unknown"
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None, use_errno=True).prctl


def main(arguments: list[str]) -> None:
    """With the folder of a cloudpickle to fall back on, and modules to preload, it runs functions; else commands."""
    _take_signals()
    if _prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        sys.exit(f"cannot become a subreaper: {os.strerror(ctypes.get_errno())}")
    with open("/proc/self/comm", "rb") as file:
        own_name = file.read().strip()
    _prctl(_PR_SET_NAME, b"spool-launcher")  # out of the way of "killall python"
    if arguments:
        from . import program

        program.warm_up(arguments[0], arguments[1:])
    gc.freeze()
    launch = _serve()
    # Only a function's process gets here, with nothing of the launcher's left on its stack.
    _prctl(_PR_SET_NAME, own_name)
    if launch.relay:
        from .relay import attempt

        attempt.run(launch)
    program.run(launch)


def _take_signals() -> None:
    """Undo what was inherited (nohup's ignored HUP, say), and receive signals only by asking for them."""
    signal.pthread_sigmask(signal.SIG_SETMASK, monitor.SIGNALS)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def _serve() -> Launch:
    installation, identity = _installation(), tree.identify(os.getpid())
    while True:
        launch, record = _receive()
        if _installation() != installation:
            sys.exit("packages were installed after this launcher started")  # the daemon starts another
        with contextlib.suppress(OSError):  # the daemon knows only what it started, which may be a wrapper
            protocol.append(record, launcher=identity)
        orders = protocol.read(record)
        if not orders.stop:
            _forget_verdict(launch)
            pid = os.fork()
            if pid == 0:
                child.become_job(launch, record, orders.cgroup)
                return launch
            _write_down(launch, record, monitor.Monitor(pid, record, launch, orders.cgroup).wait())
        if orders.cgroup:
            cgroup.remove(orders.cgroup)
        os.close(record)
        try:
            os.write(0, protocol.DONE)
        except OSError:
            sys.exit(0)


def _installation() -> list[int]:
    """Changes when a newly started interpreter might see other packages than this one does."""
    stamps = []
    for path in (sys.executable, *sys.path):
        if path == sys.executable or path.endswith("-packages"):
            with contextlib.suppress(OSError):
                stamps.append(os.stat(path).st_ctime_ns)
    return stamps


def _receive() -> tuple[Launch, int]:
    channel = socket.socket(fileno=0)
    try:
        data, descriptors, _, _ = socket.recv_fds(channel, 1 << 16, 1)
        parts = [data]
        while data and not data.endswith(b"\n"):
            data = channel.recv(1 << 16)
            parts.append(data)
    except ConnectionError:
        data = b""
    finally:
        channel.detach()
    if not data:
        sys.exit(0)
    os.set_inheritable(descriptors[0], False)
    fields = json.loads(b"".join(parts))
    return Launch(*(fields if sys.getfilesystemencoding() == "utf-8" else _in_own_encoding(fields))), descriptors[0]


def _in_own_encoding(value: Any) -> Any:
    """The daemon speaks UTF-8, and a job's locale may not. The bytes of a path must be the same for both."""
    if isinstance(value, list):
        return [_in_own_encoding(item) for item in value]
    if isinstance(value, dict):
        return dict(map(_in_own_encoding, map(list, value.items())))
    return os.fsdecode(value.encode("utf-8", "surrogateescape")) if isinstance(value, str) else value


def _write_down(launch: Launch, record: int, ending: protocol.Ending) -> None:
    for path in (launch.stdout, launch.stderr):
        disk.sync(path)
    fields: dict[str, object] = {}
    left = protocol.parse(_tail(launch.verdict)) if launch.call else protocol.Record()
    verdict = left.verdict
    if launch.relay and left.ending:  # how it ended on its worker
        stopped = ending.stopped or left.ending.stopped
        if left.ending.interrupted:  # even an exit code of 0 may only mean that it heeded the TERM
            verdict = Verdict(False, protocol.WORKER_DIED, "its Dask worker was shut down under it")
        ending = left.ending._replace(time=ending.time, stopped=stopped, interrupted=ending.interrupted)
    elif launch.relay:
        ending = ending._replace(exit_code=None, signal=None, cpu_seconds=0, peak_mem=0)
        verdict = verdict if verdict and not verdict.ok else Verdict(False, protocol.RELAY_DIED, _RELAY_DIED)
    if verdict:
        fields["verdict"] = verdict
    elif ending.exit_code:
        log = launch.stdout if launch.output else launch.stderr
        words = _tail(log, max(0, -rotation.offset(log))).rstrip().rpartition(b"\n")[2]
        ending = ending._replace(last_words=words.decode("utf-8", "replace")[:300])
    disk.when_there_is_room(lambda: protocol.append(record, **fields, ending=ending))
    if not monitor.is_daemon_there():
        os.fsync(record)  # otherwise the ledger is about to make it durable
    _forget_verdict(launch)


def _forget_verdict(launch: Launch) -> None:
    if launch.call:
        with contextlib.suppress(OSError):
            os.unlink(launch.verdict)


def _tail(path: str, start: int = 0) -> bytes:
    with contextlib.suppress(OSError):
        found = os.stat(path)
        if stat.S_ISREG(found.st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                file.seek(max(start, found.st_size - (1 << 14)))
                return file.read(1 << 14)
    return b""
