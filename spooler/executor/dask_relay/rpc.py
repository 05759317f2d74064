"""Calls the functions of ``worker.py`` on a Dask worker.

Spooler need not be installed there, because the first call brings the executor's source files along. The answers are
unpickled, so the cluster is trusted as far as the job's owner is.
"""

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
    """The worker has died, cannot be reached, or has given up the slot."""


def source_files() -> tuple[str, dict[str, bytes]]:
    """Returns a package name for this version of the code, and the files of the executor and ``spooler.current``."""
    paths = [f"{SPOOLER_FOLDER}/__init__.py", f"{SPOOLER_FOLDER}/current.py"]
    texts = {}
    for path in sorted(paths + glob.glob(f"{glob.escape(SPOOLER_FOLDER)}/executor/**/*.py", recursive=True)):
        with open(path, "rb") as file:
            texts[os.path.relpath(path, SPOOLER_FOLDER)] = file.read()
    return "_spooler_" + hashlib.sha256(b"".join(texts.values())).hexdigest()[:16], texts


def remote_entry_point() -> Callable[..., bytes]:
    """Returns the function that Dask runs on the worker for each request.

    It is nested, so that it is pickled by value. Its request and its answer are pickled too, or Dask would reshape
    them.
    """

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
        except OSError as error:  # an error of the worker's disk must not look like a broken connection
            return pickle.dumps((str(error), None))

    return spooler_job


class WorkerRpc:
    """The relay's connection to its slot on one worker."""

    def __init__(self, client: Any, package: str, worker: str, folder: str) -> None:
        self.worker, self.folder = worker, folder
        self._client, self._package = client, package
        self._threads = futures.ThreadPoolExecutor()

    def ask(self, name: str, *arguments: object, may_repeat: bool = True) -> Any:
        """Calls a function of ``worker.py``, and returns its answer.

        It waits for a worker that is only slow, or cut off for a moment.
        """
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
        """Sends one request, and gives up as soon as the scheduler no longer lists the worker.

        Left alone, the scheduler would go on trying to reach a dead worker for half a minute.
        """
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
