"""The worker's side of a Dask job: a slot with a scratch folder, in which an ordinary launcher runs the job.

The relay sends this code along, and it runs with the Dask worker's rights. ``hold_slot`` is the Dask task. The relay
calls the other public functions on the worker's event loop, so they must be quick.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

from .. import protocol
from ..paths import BOOT, SPARE_CLOUDPICKLE_VARIABLE, spare_cloudpickle
from ..protocol import Launch, Stop
from ..system import log_rotation, procfs

TOPIC = "spooler"
PIECE = 4 << 20

_TICK, _ANNOUNCE_EVERY, _MEASURE_EVERY = 0.02, 1.0, 0.2
_ABANDONED_AFTER = 600.0

_slots: dict[str, Slot] = {}
_cards_in_use: set[str] = set()
_lock = threading.Lock()


class Slot:
    """One job's state on this worker, which ``hold_slot`` shares with the functions that the relay calls."""

    def __init__(self, worker: Any, key: str) -> None:
        self.folder = tempfile.mkdtemp(prefix="job-", dir=worker.local_directory)
        self.launch: Launch | None = None
        self.python = sys.executable
        self.mem: int | None = None
        self.stop: Stop | None = None
        self.report: bytes | None = None
        """The lines for the attempt's record, once the attempt is over."""
        self.is_released = False
        self.last_request_at = time.monotonic()
        self._worker, self._key = worker, key

    def is_abandoned(self) -> bool:
        """Tells whether the relay has released the slot or gone, or the worker is closing.

        Dask cannot stop a task whose client has gone, but it marks it as cancelled.
        """
        task = self._worker.state.tasks.get(self._key)
        is_cancelled = not task or task.state == "cancelled" or self._worker.status.name in ("closing", "closed")
        return self.is_released or is_cancelled or time.monotonic() > self.last_request_at + _ABANDONED_AFTER


def hold_slot(key: str, gpus: int) -> None:
    """Occupies a slot, announces it to the relay, and runs the job when the relay orders the start."""
    worker = importlib.import_module("distributed").get_worker()
    slot, announce_at = Slot(worker, key), 0.0
    _slots[slot.folder] = slot
    try:
        while not slot.is_abandoned():
            if slot.launch and slot.report is None:
                with _reserve_cards(worker, gpus) as cards:
                    slot.report = _run(slot, slot.launch, cards)
            elif not slot.launch and time.monotonic() >= announce_at:
                worker.log_event(TOPIC, {"key": key, "worker": worker.address, "folder": slot.folder})
                announce_at = time.monotonic() + _ANNOUNCE_EVERY
            time.sleep(_TICK)
    finally:
        del _slots[slot.folder]
        shutil.rmtree(slot.folder, ignore_errors=True)


@contextlib.contextmanager
def _reserve_cards(worker: Any, count: int) -> Iterator[list[str]]:
    """Picks cards that no other slot of this worker uses. Dask counts a worker's GPUs, but does not assign them."""
    total = sum(amount for name, amount in worker.state.total_resources.items() if name.upper() == "GPU")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with _lock:
        cards = visible.split(",") if visible else map(str, range(int(total)))
        cards = [card for card in cards if card not in _cards_in_use][:count]
        _cards_in_use.update(cards)
    try:
        yield cards
    finally:
        _cards_in_use.difference_update(cards)


def _uuid_of(card: str) -> str:
    """Returns a card's UUID if the worker is itself a job, and otherwise the worker's own name for the card."""
    names, uuids = (os.environ.get(name, "").split(",") for name in ("CUDA_VISIBLE_DEVICES", "SPOOL_GPU_UUIDS"))
    return (dict(zip(names, uuids)).get(card) if len(names) == len(uuids) else None) or card


def _run(slot: Slot, launch: Launch, cards: list[str]) -> bytes:
    """Runs the job under a new launcher, and returns the lines for the attempt's record."""
    env = {**os.environ, **launch.env, "CUDA_VISIBLE_DEVICES": ",".join(cards), "PWD": launch.cwd}
    if cards:
        env["SPOOL_GPU_UUIDS"] = ",".join(map(_uuid_of, cards))
    else:
        env.pop("SPOOL_GPU_UUIDS", None)
    if slot.python != sys.executable:
        env["PATH"] = os.pathsep.join([os.path.dirname(slot.python), *os.get_exec_path(env)])
    env[SPARE_CLOUDPICKLE_VARIABLE] = spare_cloudpickle()
    argv = [slot.python, BOOT, spare_cloudpickle()] if launch.call else [slot.python, BOOT]
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile("a+b", dir=slot.folder) as file:
        record = file.fileno()
        try:
            with theirs:
                process = subprocess.Popen(
                    argv,
                    env=env,
                    cwd="/",
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            data = json.dumps(launch._replace(env=env)).encode() + b"\n"
            ours.sendall(data[socket.send_fds(ours, [data], [record]) :])
        except OSError as error:
            return protocol.line(verdict=protocol.Verdict(False, "cannot_start", f"cannot run {argv[0]}: {error}"))
        peak = _supervise(slot, process, ours, record)
        found = protocol.read(record)
    process.wait()
    ending = found.ending and found.ending._replace(peak_mem=max(found.ending.peak_mem, peak))
    return protocol.line(verdict=found.verdict, ending=ending)


def _supervise(slot: Slot, process: subprocess.Popen[bytes], channel: socket.socket, record: int) -> int:
    """Waits for the launcher, passes on orders to stop, and polls the job's memory. It returns the peak that it saw."""
    peak, ordered, pids = 0, None, list[int]()
    channel.settimeout(_MEASURE_EVERY)
    while True:
        with contextlib.suppress(socket.timeout):
            try:
                is_done = channel.recv(1) == protocol.DONE
            except ConnectionError:
                is_done = False
            if not is_done:  # its launcher died
                procfs.send(pids, signal.SIGKILL)
            return peak
        pids = procfs.descendants(process.pid)
        peak = max(peak, used := procfs.memory_of(pids))
        stop = Stop(0, protocol.MEMORY, used) if used > (slot.mem or used) else slot.stop
        stop = Stop(0) if slot.is_abandoned() else stop
        if stop and (not ordered or stop.grace < ordered.grace):
            protocol.append(record, stop=stop)
            ordered = stop
        if ordered and protocol.read(record).launcher:  # before that, the signal would end it
            process.send_signal(protocol.ORDER_SIGNAL)


def _touch_slot(folder: str) -> Slot:
    """Returns the slot with this folder, and remembers that its relay is still there."""
    _slots[folder].last_request_at = time.monotonic()
    return _slots[folder]


def put(folder: str, pieces: list[tuple[str, int, bytes]]) -> None:
    """Writes files, links and folders into the slot's folder. Each piece is a path, its mode, and bytes to append."""
    for name, mode, data in pieces:
        path = os.path.join(_touch_slot(folder).folder, os.fsdecode(name))
        os.makedirs(path if stat.S_ISDIR(mode) else os.path.dirname(path), exist_ok=True)
        if stat.S_ISLNK(mode):
            os.symlink(data, path)
        elif not stat.S_ISDIR(mode):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode & 0o777 | 0o600), "wb") as file:
                file.write(data)


def check_paths(folder: str, paths: list[str]) -> tuple[str, list[bool]]:
    """Returns the worker's Python, and whether each of these paths exists on the worker."""
    return _touch_slot(folder).python, list(map(os.path.exists, paths))


def start(folder: str, launch: str, python: str, mem: int | None) -> None:
    slot = _touch_slot(folder)
    slot.python, slot.mem = python, mem
    slot.launch = Launch(*json.loads(launch))


def poll(folder: str, positions: list[int], grace: float | None) -> tuple[list[tuple[int, bytes]], bytes | None]:
    """Returns what each log has past its position, and the record's lines once the job is over and the logs are read.

    A ``grace`` other than None orders the job to stop.
    """
    slot = _touch_slot(folder)
    assert slot.launch
    slot.stop, report = None if grace is None else Stop(grace), slot.report
    logs = zip((slot.launch.stdout, slot.launch.stderr), positions)
    pieces = [log_rotation.read(log, position, PIECE) for log, position in logs]
    return pieces, None if any(len(data) == PIECE for _, data in pieces) else report


def list_files(folder: str, top: str) -> dict[str, tuple[int, int, int]]:
    """Returns the size, modification time and mode of each file, link and folder beneath ``top``."""
    found = {}
    for parent, folders, names in os.walk(os.path.join(_touch_slot(folder).folder, top)):
        for path in (os.path.join(parent, name) for name in (*folders, *names)):
            with contextlib.suppress(OSError):
                if stat.S_IFMT((file := os.lstat(path)).st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                    found[os.path.relpath(path, folder)] = file.st_size, file.st_mtime_ns, file.st_mode
    return found


def get(folder: str, name: str, offset: int) -> tuple[bytes, int] | None:
    """Returns a piece of a file, or a link's target, with the file's modification time.

    It is None if the file is gone.
    """
    try:
        if os.path.islink(path := os.path.join(_touch_slot(folder).folder, name)):
            return os.fsencode(os.readlink(path)), 0
        with open(path, "rb") as file:
            return os.pread(file.fileno(), PIECE, offset), os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


def release(folder: str) -> None:
    _touch_slot(folder).is_released = True
