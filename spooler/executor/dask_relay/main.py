"""The relay, which is the local process of a job that runs on a Dask worker.

The launcher supervises it like any other job. It passes orders to stop on to the worker, and brings back the output,
the files and the ending.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import queue
import signal
import sys
import time
import warnings
from typing import Any, NoReturn

from .. import protocol
from ..protocol import Launch, Relay, RelayProgress, Verdict
from ..serialization import exceptions
from ..system import disk
from . import cluster, rpc
from .rpc import WorkerGone, WorkerRpc
from .transfer import FileTransfer
from .worker import PIECE, TOPIC

_MAX_FAILED_SETUPS = 5
_SHORTEST_POLL, _LONGEST_POLL, _FETCH_EVERY = 0.01, 1.0, 2.0


def run(launch: Launch) -> NoReturn:
    """Relays one attempt, leaves its outcome in the verdict file for the launcher, and exits."""
    warnings.simplefilter("ignore")
    attempt = _RemoteAttempt(launch, Relay(**launch.relay or {}))
    try:
        report = attempt.run()
    except ModuleNotFoundError as error:
        reason = f"dask needs {error.name} in {sys.executable}; run {sys.executable} -m pip install distributed"
        report = protocol.line(verdict=Verdict(False, "missing_module", reason))
    except Exception as error:
        code = protocol.RELAY_DIED if attempt.has_started else "cannot_start"
        report = protocol.line(verdict=Verdict(False, code, f"its relay to Dask failed: {exceptions.summary(error)}"))
    disk.when_there_is_room(lambda: disk.replace(launch.verdict, lambda file: file.write(report), synced=False))
    with contextlib.suppress(OSError):
        os.unlink(attempt.progress_file)
    os._exit(0)


class _RemoteAttempt:
    """One attempt on a Dask worker, as its relay sees it."""

    def __init__(self, launch: Launch, relay: Relay) -> None:
        self.has_started = False
        self.progress_file = relay.note
        self._launch, self._relay = launch, relay
        self._lacks_cwd = False
        self._progress: RelayProgress | None = None
        self._failed_setups = 0
        self._grace: float | None = None
        """The grace period in seconds. It is None until the relay is told to stop the job."""

    def run(self) -> bytes:
        """Waits for the cluster and a slot, runs the job there, and returns the lines for the attempt's record."""
        while True:
            try:
                client = cluster.connect(self._relay.cluster)
            except cluster.Unreachable as error:
                self._report_progress(RelayProgress(False, f"Dask: {error}"))
                time.sleep(1)
                continue
            worker = None
            try:
                slot_task, worker = self._acquire_slot(client)
                report = self._supervise(worker)
                with contextlib.suppress(WorkerGone):
                    worker.ask("release", may_repeat=False)
                    slot_task.result(5)
                return report
            except WorkerGone as gone:
                self._failed_setups += bool(worker)
                if not self.has_started and self._failed_setups >= _MAX_FAILED_SETUPS:
                    raise gone.__cause__ or gone from None
                if self.has_started and worker:
                    reason = f"its Dask worker, {worker.worker}, died or was cut off, so its fate is unknown"
                    return protocol.line(verdict=Verdict(False, protocol.WORKER_DIED, reason))
            finally:
                with contextlib.suppress(Exception):
                    client.close(timeout=2)
            time.sleep(1)

    def _report_progress(self, progress: RelayProgress) -> None:
        """Writes the progress file, from which the daemon makes the job's reason."""
        if progress != self._progress:
            self._progress = progress
            with contextlib.suppress(OSError):
                disk.replace(self.progress_file, lambda file: file.write(progress.encode()), synced=False)

    def _acquire_slot(self, client: Any) -> tuple[Any, WorkerRpc]:
        """Submits the Dask task that holds a slot, and waits until a worker announces that it runs it.

        It returns that task's future and a connection to the worker.
        """
        relay, (package, texts) = self._relay, rpc.source_files()
        key, offers = f"spooler-{os.urandom(16).hex()}", queue.SimpleQueue[Any]()

        def on_event(event: tuple[float, dict[str, str]]) -> None:
            _, offer = event
            if offer["key"] == key:
                offers.put(offer)

        try:
            client.subscribe_topic(TOPIC, on_event)
            declared = {name.upper(): name for _, has in cluster.workers(client) for name in has}
        except OSError:
            raise WorkerGone from None
        needs = {declared.get(name, name): n for name, n in relay.needs.items() if name in (*declared, "GPU")}
        request = pickle.dumps(("hold_slot", (key, relay.needs.get("GPU", 0)), texts))
        slot_task = client.submit(
            rpc.remote_entry_point(), package, request, key=key, resources=needs or None, priority=relay.priority
        )
        while True:
            with contextlib.suppress(queue.Empty):
                offer = offers.get(timeout=0.5)
                return slot_task, WorkerRpc(client, package, offer["worker"], offer["folder"])
            if slot_task.status == "error" and type(error := slot_task.exception()).__name__ != "KilledWorker":
                raise error
            if slot_task.status == "finished" and (trouble := pickle.loads(slot_task.result())[0]):
                raise RuntimeError(f"on the worker: {trouble}")
            if slot_task.done() or client.status != "running":
                raise WorkerGone
            wanted = ", ".join(f"{name}={amount}" for name, amount in needs.items())
            self._report_progress(RelayProgress(False, f"a Dask worker with {wanted}" if wanted else "a Dask worker"))

    def _supervise(self, worker: WorkerRpc) -> bytes:
        """Sends the files, starts the job, and copies its output and files back. It returns the job's record lines."""
        relay = self._relay
        files = FileTransfer(worker, relay.bundle, os.path.dirname(self._launch.stderr))
        launch, python = self._remote_launch(worker, files, files.send(relay.accepted, self._launch.followed))
        for number in (signal.SIGTERM, protocol.KILL_REMOTE_SIGNAL):
            signal.signal(number, self._on_signal)
        self.has_started = True  # from here on, nothing is tried again
        worker.ask("start", json.dumps(launch), python, relay.needs.get("MEMORY"), may_repeat=False)
        self._report_progress(RelayProgress(True, worker.worker))
        positions, pause, fetch_at = [0, 0], _SHORTEST_POLL, time.monotonic() + _FETCH_EVERY
        while True:
            pieces, report = worker.ask("poll", positions, self._grace)
            for stream, (start, data) in enumerate(pieces):
                positions[stream] = start + len(data)
                with contextlib.suppress(OSError), open(stream + 1, "wb", closefd=False) as log:
                    log.write(data)
            if report is not None or self._grace or time.monotonic() >= fetch_at:
                began = time.monotonic()
                files.fetch(is_over=report is not None)
                fetch_at = time.monotonic() + max(_FETCH_EVERY, 10 * (time.monotonic() - began))
            if report is not None:
                if self._lacks_cwd and (ending := protocol.parse(report).ending) and ending.exit_code:
                    disk.warn(f"{worker.worker} has no {relay.cwd}, so the job ran in a copy of its folder")
                return bytes(report)
            pause = 0 if any(len(data) == PIECE for _, data in pieces) else min(pause * 1.1 + 0.01, _LONGEST_POLL)
            self._sleep(pause)

    def _on_signal(self, number: int, frame: object) -> None:
        if number == protocol.KILL_REMOTE_SIGNAL:
            self._grace = 0
        elif self._grace is None:
            self._grace = self._launch.grace

    def _sleep(self, seconds: float) -> None:
        """Sleeps for up to ``seconds``, and wakes early if an order to stop arrives."""
        grace, until = self._grace, time.monotonic() + (seconds if self._grace is None else min(seconds, 0.05))
        while self._grace == grace and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))

    def _remote_launch(self, worker: WorkerRpc, files: FileTransfer, followed: dict[str, str]) -> tuple[Launch, str]:
        """Returns the launch with its paths translated for the worker, and the Python to run it under.

        The job keeps its directory, and an interpreter that it asked for, if the worker has them.
        """
        launch, relay = self._launch, self._relay
        python, (has_cwd, has_python) = worker.ask("check_paths", [relay.cwd, relay.python])
        python = relay.python if has_python and relay.is_python_chosen else python
        folder = files.remote(os.path.dirname(launch.stderr))
        self._lacks_cwd = not has_cwd and not relay.cwd.startswith(relay.bundle)
        cwd = folder if self._lacks_cwd else files.remote(relay.cwd)
        argv = [
            python if index == 0 and word == relay.python else files.remote(word)
            for index, word in enumerate(relay.argv)
        ]
        paths: dict[str, Any] = {name: files.remote(getattr(launch, name)) for name in ("verdict", "stdout", "stderr")}
        return launch._replace(
            argv=argv,
            call=list(map(files.remote, relay.call)),
            env={name: files.remote(value) for name, value in relay.env.items()},
            cwd=os.path.normpath(cwd),
            followed=followed,
            output=None,
            error=None,
            input=None,
            preload=[],
            time=relay.time,
            relay=None,
            is_tied=True,
            cgroup=None,
            **paths,
        ), python
