"""What the daemon and a launcher tell each other.

A ``Launch`` travels over the launcher's socket, as a list. During an upgrade a daemon starts launchers that are newer
than itself, so a new field of it, or of its parts, goes last and has a default.

Everything else goes through the attempt's **record**, which a later daemon must be able to read: a file of JSON lines,
each with one field of ``Record``, that both sides append to.

The daemon locks the record before it books the start, and sends the locked descriptor along with the ``Launch``. The
lock is therefore held without a gap until the attempt is over or its launcher is dead.
"""

from __future__ import annotations

import json
import os
import signal
from typing import Any, NamedTuple

FORMAT = 1
ORDER_SIGNAL = signal.SIGUSR1
"""Tells a launcher to read its record again."""
KILL_REMOTE_SIGNAL = signal.SIGUSR2
"""Tells a relay that its job's grace is over. It then has ``TO_FETCH`` seconds for the job's last files."""
TO_FETCH = 120.0
DONE = b"\0"
"""Sent by a launcher that is free again. Anything else on its socket is its stderr."""
MAX_RECORD = 32 << 10
WORKER_DIED, RELAY_DIED = "worker_died", "relay_died"
"""Verdicts that mean that the attempt's fate is unknown."""


class CallFiles(NamedTuple):
    map: str
    function: str
    argument: str
    result: str


class Cgroup(NamedTuple):
    """The folders that confine an attempt. Under v2 they are all one; a controller that is lacking has none."""

    version: int
    memory: str
    pids: str
    cpu: str | None
    cpuset: str | None
    devices: str | None = None
    quota: str | None = None


class Launch(NamedTuple):
    argv: list[str]
    """Empty for a function."""
    call: list[str]
    """The fields of ``CallFiles``; empty for a command."""
    task: int | None
    followed: dict[str, str]
    preload: list[str]
    verdict: str
    env: dict[str, str]
    """All of a command's environment; for a function, what differs from its launcher's."""
    cwd: str
    umask: int
    stdout: str
    stderr: str
    output: str | None
    max_output: int
    cores: list[int]
    open_files: int
    time: float | None
    grace: float
    relay: dict[str, Any] | None = None
    """The fields of ``Relay``, for a job that runs on a Dask cluster."""
    is_tied: bool = False
    """On a Dask worker: the job must not outlive whoever started its launcher."""
    cgroup: Cgroup | None = None
    is_lone: bool = False
    """Its owner has no other job waiting, so its launcher should have time to fork a standby."""


class Relay(NamedTuple):
    cluster: str
    needs: dict[str, int]
    """As Dask's worker resources."""
    priority: int
    argv: list[str]
    call: list[str]
    env: dict[str, str]
    """What is added to the worker's own."""
    cwd: str
    python: str
    is_python_chosen: bool
    time: float | None
    bundle: str
    accepted: float
    note: str
    """Where the relay says what it is waiting for."""


class Process(NamedTuple):
    """A pid with its start time, which tells it from a later process that got the same number."""

    pid: int
    start: int


class Verdict(NamedTuple):
    """What a job's own process says of how it went."""

    ok: bool
    code: str
    reason: str


CANCELLED, TIME, MEMORY, GPU_MEMORY, PROCESSES = "cancelled", "time", "memory", "gpu_memory", "processes"


class Stop(NamedTuple):
    grace: float
    why: str = CANCELLED
    found: int = 0
    """How much the daemon's watch saw of what there is too much of."""


class Ending(NamedTuple):
    time: float
    exit_code: int | None
    signal: int | None
    cpu_seconds: float
    peak_mem: int
    stopped: str
    """Why the job was made to end. Empty if it ended by itself."""
    interrupted: bool
    """The launcher got TERM shortly before, as all processes do at a shutdown."""
    leftovers: int
    last_words: str
    """The last line of stderr, if the job failed."""
    forks_refused: bool = False
    output_dropped: int = 0


class Record(NamedTuple):
    format: int | None = None
    boot: str | None = None
    cgroup: Cgroup | None = None
    spawned: Process | None = None
    """What the daemon started, which may be a wrapper of the launcher."""
    launcher: Process | None = None
    sent: float | None = None
    """When the launcher was given the attempt, by the monotonic clock."""
    started: Process | None = None
    """Written before anything of the user's runs."""
    stop: Stop | None = None
    verdict: Verdict | None = None
    ending: Ending | None = None


_PARTS: dict[str, Any] = {
    "cgroup": Cgroup,
    "spawned": Process,
    "launcher": Process,
    "started": Process,
    "stop": Stop,
    "verdict": Verdict,
    "ending": Ending,
}
_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (int, float),
    "bool": (bool,),
    "str": (str,),
    "None": (type(None),),
}


_ALLOWED = {
    key: [
        {kind for word in getattr(hint, "__forward_arg__", hint).split(" | ") for kind in _TYPES[word]}
        for hint in part.__annotations__.values()
    ]
    for key, part in _PARTS.items()
}


_decode = json.JSONDecoder().raw_decode


def line(**fields: Any) -> bytes:
    plain = {key: value._asdict() if key in _PARTS and value else value for key, value in fields.items()}
    return b"\n" + json.dumps(plain).encode() + b"\n"  # the first newline closes a line that was cut short


def started(process: Process) -> bytes:
    """``line(started=process)``, for a process that has just been forked and pays for each page that it touches."""
    return b'\n{"started": {"pid": %d, "start": %d}}\n' % process


def append(descriptor: int, **fields: Any) -> None:
    append_line(descriptor, line(**fields))


def append_line(descriptor: int, data: bytes) -> None:
    if os.write(descriptor, data) != len(data):
        os.write(descriptor, data)  # says why there was no room, or mends the torn line


def read(descriptor: int) -> Record:
    return parse(os.pread(descriptor, MAX_RECORD, 0))


def stop_in(descriptor: int) -> Stop | None:
    data = os.pread(descriptor, MAX_RECORD, 0)
    return parse(data).stop if b'"stop"' in data else None


def parse(data: bytes) -> Record:
    """Later lines win. The job's owner can write here, so a line of the wrong shape is passed over."""
    found: dict[str, Any] = {}
    for text in data.decode(errors="replace").split("\n"):
        try:
            if text:
                found.update(
                    {key: _part(key, value) for key, value in _decode(text)[0].items() if key in Record._fields}
                )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            continue
    return Record(**found)


def _part(key: str, value: Any) -> Any:
    if key not in _PARTS or value is None:
        return value
    kind = _PARTS[key]
    part = kind(**{name: value[name] for name in kind._fields if name in value})
    for found, allowed in zip(part, _ALLOWED[key]):
        if type(found) not in allowed or (type(found) in (int, float) and not 0 <= found < 2**62):
            raise ValueError(key)
    return part
