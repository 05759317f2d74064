"""The program that the self-test's jobs run: ``probe.py PROBE [NUMBER]...``.

It runs as a script, with only the standard library. It reports what it sees as lines of JSON on stdout, and leaves the
judging to the self-test. It takes a bounded amount of everything, and ends by itself if nothing stops it.
"""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import resource
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path

CANNOT = "cannot"
"""The report that says why a probe cannot be made here."""
LOCK_FILE, GO_FILE = "leftover.lock", "go"
"""Files in the job's folder."""

_LIFETIME = 45
_MEM_STEP = 4 << 20
_THREAD_STACK = 128 << 10  # the least that every architecture allows; it is hardly touched
_ROTATION_PATIENCE = 12.0
_LEFTOVER_PATIENCE = 8.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EAGAIN, errno.ENOMEM)
_CUDA_ERROR_OUT_OF_MEMORY, _CUDA_ERROR_NO_DEVICE = 2, 100


class Probe(Enum):
    """What a job is to do."""

    OWNER = "owner"
    CPUS = "cpus"
    MEM = "mem"
    PROCESSES = "processes"
    TIME = "time"
    OUTPUT = "output"
    LEFTOVERS = "leftovers"
    CARDS = "cards"
    VIEW = "view"
    GPU_MEM = "gpu-mem"


class Cannot(Exception):
    """Raised when a probe would not be safe, or lacks something that it needs."""


def _report(**seen: object) -> None:
    os.write(1, json.dumps(seen).encode() + b"\n")


def _wait_to_be_stopped() -> None:
    time.sleep(_LIFETIME)


def _own_file(name: str) -> Path:
    return Path(os.environ["SPOOL_JOB_DIR"], name)


def _owner() -> None:
    _report(uids=os.getresuid(), gids=[*os.getresgid(), *os.getgroups()])


def _cpus() -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    _report(cores=cores, widened=sorted(os.sched_getaffinity(0)))


def _mem(size: int) -> None:
    blocks: list[bytes] = []
    while len(blocks) * _MEM_STEP < size:
        blocks.append(b"x" * _MEM_STEP)
        _report(taken=len(blocks) * _MEM_STEP)
    _report(has_all=True)
    _wait_to_be_stopped()


def _processes(most: int, has_own_cgroup: int) -> None:
    """Starts threads that sleep. They count against the same limit as processes, cost less, and all end with this."""
    if 2 * most > (room := min(_room_for_threads(bool(has_own_cgroup)))):
        raise Cannot(f"it takes {most} threads, which is over half of the {room} that this user can still start")
    libc = ctypes.CDLL(None)
    thread, attributes, threads = ctypes.c_ulong(), (ctypes.c_long * 32)(), 1
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_THREAD_STACK))
    while threads < most and libc.pthread_create(ctypes.byref(thread), attributes, libc.pause, None) == 0:
        threads += 1
    _report(threads=threads)
    _wait_to_be_stopped()


def _room_for_threads(has_own_cgroup: bool) -> Iterator[int]:
    """Yields what is left under each limit on threads that this job shares with other processes."""
    in_use = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    for name in ("pid_max", "threads-max"):
        yield int(Path("/proc/sys/kernel", name).read_text()) - in_use
    if (of_user := resource.getrlimit(resource.RLIMIT_NPROC)[0]) != resource.RLIM_INFINITY and os.getuid() != 0:
        yield of_user - _threads_of_user()
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "pids"):
            for group in Path(path).parents if has_own_cgroup else (Path(path), *Path(path).parents):
                folder = Path(f"/sys/fs/cgroup/{controllers}/{group}")
                with contextlib.suppress(OSError, ValueError):  # it has no limit
                    yield int((folder / "pids.max").read_text()) - int((folder / "pids.current").read_text())


def _threads_of_user() -> int:
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            count += len(os.listdir(process / "task")) if process.stat().st_uid == os.getuid() else 0
    return count


def _time() -> None:
    signal.signal(signal.SIGTERM, lambda *_: _report(got_term=True))
    _wait_to_be_stopped()


def _output(size: int, limit: int) -> None:
    """Writes to stderr, and waits for that log to shrink."""
    lines = (b"x" * 1023 + b"\n") * 1024
    while size > 0:
        size -= os.write(2, lines[:size])
    end = time.monotonic() + _ROTATION_PATIENCE
    while os.fstat(2).st_size > limit and time.monotonic() < end:
        time.sleep(0.05)
    _report(left=os.fstat(2).st_size)


def _leftovers() -> None:
    """Leaves behind a process that holds a lock, in a session of its own and with no parent in the job."""
    path = _own_file(LOCK_FILE)
    fcntl.flock(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork():
        return
    os.setsid()
    end = time.monotonic() + _LEFTOVER_PATIENCE
    while path.exists() and time.monotonic() < end:  # if the spool does not end it, cleaning the job does
        time.sleep(0.05)
    _report(survived=True)


class CudaError(Exception):
    """Raised when a call of the CUDA driver fails. ``code`` is its ``CUresult``."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Cuda:
    """The few calls of NVIDIA's driver API that the probes need. They come with the driver, and need no toolkit."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise Cannot(f"a job cannot load the CUDA driver: {error}") from None
        self._call("cuInit", ctypes.c_uint(0))

    def _call(self, function: str, *arguments: object) -> None:
        if code := self._library[function](*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(name))
            raise CudaError(code, f"{function} gave {(name.value or b'an error').decode()} ({code})")

    def _device(self, ordinal: int) -> ctypes.c_int:
        device = ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(device), ordinal)
        return device

    def uuids(self) -> list[str]:
        """Returns the UUID of each visible card, as NVML writes it."""
        count, raw, found = ctypes.c_int(), ctypes.create_string_buffer(16), []
        self._call("cuDeviceGetCount", ctypes.byref(count))
        for ordinal in range(count.value):
            # Older drivers lack cuDeviceGetUuid_v2, which differs only in naming a MIG instance.
            self._call("cuDeviceGetUuid", raw, self._device(ordinal))
            found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
        return found

    def allocate(self, size: int) -> None:
        """Makes a context on the first card, and takes this many bytes there."""
        context, address = ctypes.c_void_p(), ctypes.c_uint64()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device(0))
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))  # the plain name takes 32 bits


def _look_at_cards() -> tuple[list[str], str | None]:
    """Returns the visible cards, and any error other than that there are none."""
    try:
        return Cuda().uuids(), None
    except CudaError as error:
        return [], None if error.code == _CUDA_ERROR_NO_DEVICE else str(error)


def _view() -> None:
    _report(unset=_look_at_cards())


def _cards(also_unset: int) -> None:
    if also_unset:  # CUDA reads the variable only once, so that takes another process
        env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        subprocess.run([sys.executable, "-I", "-S", __file__, Probe.VIEW.value], env=env, check=True)
    _report(given=os.environ.get("SPOOL_GPU_UUIDS", ""), cards=_look_at_cards())
    _wait_to_be_stopped()


def _gpu_mem(size: int) -> None:
    """Allocates once the self-test has seen which card the job was given."""
    _report(is_ready=True)
    while not _own_file(GO_FILE).exists():
        time.sleep(0.02)
    try:
        Cuda().allocate(size)
        _report(allocated=size)
    except CudaError as error:
        if error.code == _CUDA_ERROR_OUT_OF_MEMORY:
            raise Cannot(f"the card has too little free memory: {error}") from None
        _report(cuda_error=str(error))
    _wait_to_be_stopped()


_PROBES: dict[Probe, Callable[..., None]] = {
    Probe.OWNER: _owner,
    Probe.CPUS: _cpus,
    Probe.MEM: _mem,
    Probe.PROCESSES: _processes,
    Probe.TIME: _time,
    Probe.OUTPUT: _output,
    Probe.LEFTOVERS: _leftovers,
    Probe.CARDS: _cards,
    Probe.VIEW: _view,
    Probe.GPU_MEM: _gpu_mem,
}


def main(name: str, *numbers: str) -> None:
    signal.alarm(_LIFETIME)
    try:
        _PROBES[Probe(name)](*map(int, numbers))
    except Cannot as error:
        _report(**{CANNOT: str(error)})
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        os.ftruncate(2, 0)  # makes room for the report
        _report(**{CANNOT: f"the job was refused what it needs: {error.strerror}"})


if __name__ == "__main__":
    main(*sys.argv[1:])
