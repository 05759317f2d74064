"""The relay's line to one worker, which has nothing of ours installed."""

from __future__ import annotations

import glob
import hashlib
import os
import pickle
import time
from concurrent import futures
from typing import Any, Callable

from ..paths import SPOOLER_FOLDER

_TIMEOUT = 120.0


class WorkerGone(Exception):
    """The worker has died, or given up the place."""


def source_files() -> tuple[str, dict[str, bytes]]:
    """The executor and ``spooler.current``, and a name for this version of them."""
    paths = [f"{SPOOLER_FOLDER}/__init__.py", f"{SPOOLER_FOLDER}/current.py"]
    texts = {}
    for path in sorted(paths + glob.glob(f"{glob.escape(SPOOLER_FOLDER)}/executor/**/*.py", recursive=True)):
        with open(path, "rb") as file:
            texts[os.path.relpath(path, SPOOLER_FOLDER)] = file.read()
    return "_spooler_" + hashlib.sha256(b"".join(texts.values())).hexdigest()[:16], texts


def remote_entry_point() -> Callable[..., bytes]:
    """Nested, so that it is pickled whole. What it takes and gives is pickled too, or Dask would reshape it."""

    def spooler_job(package: str, request: bytes) -> bytes:
        import importlib.machinery
        import pickle
        import sys
        import tempfile
        import types

        name, arguments, texts = pickle.loads(request)
        if texts and package not in sys.modules:
            scratch = importlib.import_module("distributed").get_worker().local_directory
            top = os.path.join(tempfile.mkdtemp(prefix="spooler-", dir=scratch), "spooler")
            for path, text in texts.items():
                os.makedirs(os.path.dirname(os.path.join(top, path)), exist_ok=True)
                with open(os.path.join(top, path), "wb") as file:
                    file.write(text)
            module = types.ModuleType(package)
            module.__spec__, module.__path__ = importlib.machinery.ModuleSpec(package, None, is_package=True), [top]
            sys.modules.setdefault(package, module)
        worker_module = importlib.import_module(f"{package}.executor.dask_relay.worker")
        try:
            return pickle.dumps((None, getattr(worker_module, name)(*arguments)))
        except OSError as error:  # the worker's disk, which must not pass for a fault of the line
            return pickle.dumps((str(error), None))

    return spooler_job


class WorkerRpc:
    def __init__(self, client: Any, package: str, worker: str, folder: str) -> None:
        self.worker, self.folder = worker, folder
        self._client, self._package = client, package
        self._threads = futures.ThreadPoolExecutor()

    def ask(self, name: str, *arguments: object, may_repeat: bool = True) -> Any:
        """Calls a function of ``worker.py``. A worker that is only slow, or cut off for a moment, is waited for."""
        request, deadline = pickle.dumps((name, (self.folder, *arguments), None)), time.monotonic() + _TIMEOUT
        while True:
            try:
                trouble, answer = pickle.loads(self._run(request, deadline))
                break
            except Exception as error:
                if (
                    not may_repeat
                    or isinstance(error, (KeyError, ImportError))
                    or time.monotonic() > deadline
                    or not self._is_known()
                ):
                    raise WorkerGone from error
            time.sleep(0.2)
        if trouble:
            raise RuntimeError(f"on {self.worker}: {trouble}")
        return answer

    def _run(self, request: bytes, deadline: float) -> Any:
        """The scheduler would go on trying to reach a dead worker for half a minute."""
        asked = self._threads.submit(
            self._client.run, remote_entry_point(), self._package, request, workers=[self.worker]
        )
        while not futures.wait([asked], 0.5).done:
            if time.monotonic() > deadline or not self._is_known():
                raise TimeoutError
        return asked.result()[self.worker]

    def _is_known(self) -> bool:
        try:
            return self.worker in self._client.nthreads(callback_timeout=_TIMEOUT)
        except Exception:
            return False
