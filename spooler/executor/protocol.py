"""The messages between the daemon and a launcher.

A ``Launch`` travels over the launcher's socket, as a list. During an upgrade a daemon starts launchers that are newer
than itself, so a new field of it, or of its parts, goes last and has a default.

Everything else goes through the attempt's **record**, a file that both sides append to and that a later daemon must be
able to read. Each line is a JSON object with fields of ``Record``. The job's owner can write to it, so ``parse``
distrusts what it reads.

The daemon locks the record before it commits the start, and sends the locked descriptor along with the ``Launch``. The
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
"""Tells a relay that the grace period is over, so that it kills the job on the Dask worker."""
FETCH_TIMEOUT = 120.0
"""How many seconds a relay has after ``KILL_REMOTE_SIGNAL`` to fetch the job's last files."""
DONE = b"\0"
"""Sent by a launcher that is free again. Anything else on its socket is its stderr."""
LAUNCHER_NAME = "spool-launcher"
"""A launcher's process name, which "killall python" misses. A job's process has it too until the job begins."""
TEMPLATE_NAME, AS_TEMPLATE = "spool-template", "--template"
"""The name of a process that forks launchers, and the argument that makes a launcher one."""
MAX_RECORD = 32 << 10
UNLIMITED = 2**63 - 1
"""A ``locked_memory`` that means no limit."""
WORKER_DIED, RELAY_DIED = "worker_died", "relay_died"
"""The codes of verdicts which mean that nobody knows how the attempt ended."""
INTERACTIVE = SHELL, TERMINAL, PIPES = "shell", "terminal", "pipes"
"""The kinds of interactive job: the user's shell at a terminal, a command at a terminal, and either without one."""


class CallFiles(NamedTuple):
    """The paths of a Python call's three input files, and of the file that receives its result."""

    map: str
    function: str
    argument: str
    result: str


class Cgroup(NamedTuple):
    """The folders of an attempt's cgroup, one for each controller.

    Under v2 they are all the same folder. A controller that is not available has None.
    """

    version: int
    memory: str
    pids: str
    cpu: str | None
    cpuset: str | None
    devices: str | None = None
    quota: str | None = None


class Launch(NamedTuple):
    """Everything that a launcher needs to run one attempt."""

    argv: list[str]
    """The command. It is empty for a function."""
    call: list[str]
    """The fields of ``CallFiles``. It is empty for a command."""
    task: int | None
    followed: dict[str, str]
    """The folders of the dependencies whose results the function may take as arguments, by id and by ticket."""
    preload: list[str]
    verdict: str
    """The path of the file in which a function's process, or a relay, leaves its ``Verdict``."""
    env: dict[str, str]
    """A command's whole environment. For a function, only the variables that differ from its launcher's."""
    cwd: str
    umask: int
    stdout: str
    stderr: str
    output: str | None
    max_output: int
    cores: list[int]
    open_files: int
    time: float | None
    """The time limit, if the record has none: on a Dask worker, and from a daemon of 0.1.0."""
    grace: float
    relay: dict[str, Any] | None = None
    """The fields of ``Relay``, for a job that runs on a Dask cluster."""
    is_tied: bool = False
    """True on a Dask worker, where the job must not outlive the process that started its launcher."""
    cgroup: Cgroup | None = None
    is_lone: bool = False
    """True if the owner has no other job waiting, so that the launcher should have time to prefork afterwards."""
    makes_cwd: bool = False
    """True if ``cwd`` is named after the job's id, so that nobody could make it beforehand."""
    given_names: list[str] | None = None
    """The variables of the ``env`` option, which stay even if they point at nothing. With None, all of them stay."""
    oom_score: int = 500
    """The job's ``oom_score_adj``. When the machine runs out of memory, the kernel kills those with more first."""
    locked_memory: int | None = None
    """The soft limit on locked memory, in bytes. With None, the launcher's stays."""
    adds_to_pythonpath: bool = True
    """False for a command that must start without the folder that offers ``spooler.current``."""
    early_signal: tuple[int, float, str] | None = None
    """The fields of ``EarlySignal``, for a job with the ``signal`` option."""
    snapshot: tuple[Any, ...] | None = None
    """The fields of ``SnapshotLaunch``, for a job that runs in a copy of its project."""
    socket_prefix: str | None = None
    """How the name of the socket begins on which the launcher serves the job's owner. With None it has none."""
    interactive: str | None = None
    """For a job of ``spoolctl run``, one of ``INTERACTIVE``."""
    error: str | None = None
    """The file for stderr, if that is not to go where stdout does."""
    input: str | None = None
    """The file that the job reads as its stdin."""
    truncates: bool = False
    """Whether ``output`` and ``error`` are emptied first."""
    lease: tuple[Any, ...] | None = None
    """The fields of ``lease.Lease``, if further tasks of the sweep may follow this one."""


class SnapshotLaunch(NamedTuple):
    """What a launcher needs, besides the ``Launch``, to run an attempt in a copy of its project."""

    folder: str
    """The job's folder, which has the snapshot. For a task it is its sweep's."""
    base: str
    """The folder to make the copy in."""
    cwd: str
    """The job's directory, by its real path."""
    makes_cwd: bool
    kept: str
    """The folder for the attempt's files that cannot go to the project."""
    dependencies: list[str]
    """The folders of the jobs that it comes after."""
    task: int | None
    attempt: int
    spares: str
    """The folder in which a sweep's tasks pass on their copies. It is empty for other jobs."""
    leaves_spare: bool
    """Whether so many tasks are still to come that one of them will want this copy."""
    replaced: str
    """The folder for the project's files in whose place the attempt's own go."""


class Delivery(NamedTuple):
    """What became of the files that an attempt wrote in its copy of the project. Each is a short list, for people."""

    moved: str
    kept: str
    replaced: str = ""
    fault: str = ""
    """The system's words for it, if files were kept because the project's disk is full or failing."""


class Relay(NamedTuple):
    """What a relay needs, besides the ``Launch``, to run an attempt on a Dask cluster."""

    cluster: str
    needs: dict[str, int]
    """The job's request, as Dask worker resources."""
    priority: int
    argv: list[str]
    call: list[str]
    env: dict[str, str]
    """The variables to add to the worker's own environment."""
    cwd: str
    python: str
    is_python_chosen: bool
    time: float | None
    bundle: str
    accepted: float
    """When the job was accepted. Newer files in a sweep's folder were left by its tasks, and are not sent."""
    note: str
    """The path of the progress file, in which the relay says what it is waiting for or where the job runs."""


class RelayProgress(NamedTuple):
    """The content of a relay's progress file: one of two fixed prefixes, and then the subject."""

    has_started: bool
    subject: str
    """The worker that the job runs on, or else what the relay is waiting for."""

    def encode(self) -> bytes:
        return ((_STARTED if self.has_started else _NOT_STARTED) + self.subject).encode(errors="replace")

    @classmethod
    def parse(cls, text: str) -> RelayProgress:
        has_started = text.startswith(_STARTED)
        return cls(has_started, text.removeprefix(_STARTED if has_started else _NOT_STARTED))


_STARTED, _NOT_STARTED = "running on ", "waiting for "  # as 0.1.0 wrote them and reads them, so they never change


class Process(NamedTuple):
    """A pid with its start time, which tells it from a later process that got the same number."""

    pid: int
    start: int


class Verdict(NamedTuple):
    """How an attempt went, as reported by the job's own process."""

    ok: bool
    code: str
    reason: str


RETURNED = Verdict(True, "returned", "the function returned")

CANCELLED, TIME, MEMORY, GPU_MEMORY, PROCESSES = "cancelled", "time", "memory", "gpu_memory", "processes"
GPU_IDLE, PREEMPTED = "gpu_idle", "preempted"
REQUEUED = "requeued"
"""Its owner has asked for the job to be stopped and queued again."""
NO_ROOM = "no_room"
"""The job waited too long for room on the disk to start."""
NO_CLIENT = "no_client"
"""An interactive job was stopped because its client had gone, or never came."""
SPOOL_MEMORY, MACHINE_MEMORY = "spool_memory", "machine_memory"
"""The kernel killed the job because a cgroup above the job's ran out, or the machine. ``MEMORY`` is its own limit."""


class Stop(NamedTuple):
    """An order to the launcher to stop the job: SIGTERM now, and SIGKILL after ``grace`` seconds."""

    grace: float
    why: str = CANCELLED
    found: int = 0
    """If polling found the job over a limit, the amount that it measured. For idle cards it is in seconds."""
    for_job: str = ""
    """The job that a pre-empted one gives way to."""


class TimeLimit(NamedTuple):
    """How long the attempt may run before it gets SIGTERM. The launcher and the daemon both take it from the record."""

    seconds: float
    """It is 0 if an update has taken the limit away."""
    changed: float = 0.0
    """When an update set it, by the monotonic clock."""


class Signalled(NamedTuple):
    """The signal of the ``signal`` option, and how many seconds the attempt had run when it was last sent."""

    number: int
    after: float
    began_stop: bool = False


class Ending(NamedTuple):
    """How an attempt ended and what it used, as the launcher saw it once all of its processes were gone."""

    time: float
    exit_code: int | None
    signal: int | None
    cpu_seconds: float
    peak_mem: int
    stopped: str
    """Why the job was stopped. It is empty if the job ended by itself."""
    interrupted: bool
    """True if the launcher got SIGTERM shortly before the end, as all processes do at a shutdown."""
    leftovers: int
    """How many processes were still running after the job's first process had ended, and had to be stopped."""
    last_words: str
    """The last line of stderr, if the job failed."""
    forks_refused: bool = False
    output_dropped: int = 0
    output_unlogged: int = 0
    """How many bytes of an interactive job's output could not be written to its logs."""
    seconds: float = 0.0
    """How long its processes ran, without the daemon's time to set it up. A launcher of 0.1.0 does not say."""


class EarlierUse(NamedTuple):
    """Says that the attempt's cgroup has served a lease, so that its counters are not the last task's alone."""

    cpu_seconds: float | None
    """What it had counted when that task began. It is None while further tasks may start."""


class Gone(NamedTuple):
    """When the daemon found an attempt over that has no ``Ending``. A later daemon then gives it the same end."""

    time: float


class Record(NamedTuple):
    """The contents of an attempt's record. A field is None until a line has set it."""

    format: int | None = None
    boot: str | None = None
    cgroup: Cgroup | None = None
    spawned: Process | None = None
    """The process that the daemon started, which may be a wrapper of the launcher."""
    launcher: Process | None = None
    follows_limit: bool | None = None
    """The launcher says so along with its pid. One of 0.1.0 does not, and keeps the limit that it was sent."""
    sent: float | None = None
    """When the launcher was given the attempt, by the monotonic clock."""
    started: Process | None = None
    """The job's first process. It is written before anything of the user's runs."""
    time_limit: TimeLimit | None = None
    stop: Stop | None = None
    verdict: Verdict | None = None
    ending: Ending | None = None
    output_doubt: str | None = None
    """The value of an ``output_span.Doubt``, if the job's share of its ``output`` file is in doubt."""
    signalled: Signalled | None = None
    gone: Gone | None = None
    delivery: Delivery | None = None
    """It follows the ending of a job with a snapshot, unless some of its files are still in the copy."""
    error_doubt: str | None = None
    """As ``output_doubt``, for its ``error`` file."""
    leased: list[int] | None = None
    """The tasks that the attempt may move through, from the one that it began with. See ``lease.py``."""
    earlier_use: EarlierUse | None = None


_PARTS: dict[str, Any] = {
    "delivery": Delivery,
    "cgroup": Cgroup,
    "spawned": Process,
    "launcher": Process,
    "started": Process,
    "time_limit": TimeLimit,
    "signalled": Signalled,
    "stop": Stop,
    "verdict": Verdict,
    "ending": Ending,
    "gone": Gone,
    "earlier_use": EarlierUse,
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


_NO_ORDERS = Record()
_decode = json.JSONDecoder().raw_decode


def line(**fields: Any) -> bytes:
    """Encodes fields of ``Record`` as one line of a record."""
    plain = {key: value._asdict() if key in _PARTS and value else value for key, value in fields.items()}
    return b"\n" + json.dumps(plain).encode() + b"\n"  # the first newline closes a line that was cut short


RETURNED_LINE = line(verdict=RETURNED)
_HAS_RETURNED = Record(verdict=RETURNED)


def started(process: Process) -> bytes:
    """Returns the same as ``line(started=process)``, more cheaply.

    Its caller has just been forked, and pays for each page of memory that it touches.
    """
    return b'\n{"started": {"pid": %d, "start": %d}}\n' % process


def append(descriptor: int, **fields: Any) -> None:
    append_line(descriptor, line(**fields))


def append_line(descriptor: int, data: bytes) -> None:
    if os.write(descriptor, data) != len(data):
        # This either raises the reason for the short write, or adds a whole line after the torn one.
        os.write(descriptor, data)


def read(descriptor: int) -> Record:
    return parse(os.pread(descriptor, MAX_RECORD, 0))


def orders_in(descriptor: int) -> Record:
    """Reads the record for its ``stop`` and its ``time_limit``. Most records have neither, and are not parsed."""
    data = os.pread(descriptor, MAX_RECORD, 0)
    return parse(data) if b'"stop"' in data or b'"time_limit"' in data else _NO_ORDERS


def parse(data: bytes) -> Record:
    """Parses a record, in which later lines override earlier ones.

    The job's owner can write to the record, so a line of the wrong shape is skipped.
    """
    found: dict[str, Any] = {}
    for text in data.decode(errors="replace").split("\n"):
        try:
            if text.startswith("{"):
                found.update(
                    {key: _part(key, value) for key, value in _decode(text)[0].items() if key in Record._fields}
                )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            continue
    return Record(**found)


def parse_verdict(data: bytes) -> Record:
    """Parses a verdict file. Nearly all say the same, which is not worth the pages that parsing touches."""
    return _HAS_RETURNED if data == RETURNED_LINE else parse(data)


def _part(key: str, value: Any) -> Any:
    """Converts the JSON value of one field of ``Record``, and raises if a type or a range is wrong."""
    if key not in _PARTS or value is None:
        return value
    kind = _PARTS[key]
    part = kind(**{name: value[name] for name in kind._fields if name in value})
    for found, allowed in zip(part, _ALLOWED[key]):
        if type(found) not in allowed or (type(found) in (int, float) and not 0 <= found < 2**62):
            raise ValueError(key)
    return part
