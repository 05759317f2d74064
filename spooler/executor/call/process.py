"""Makes a call's forked process behave like a newly started Python program, from ``__main__`` to the exit handlers."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import json
import os
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from .. import protocol, results
from ..paths import PYTHONPATH_FOLDER, job_pythonpath
from ..protocol import CallFiles, Launch
from ..serialization import call_context, pickles
from ..serialization.sources import SOURCES, Sources
from ..system import disk, fork_hooks
from . import invocation, main_module, plain_bundle, preload, submitter_state
from .result_keeper import ResultKeeper, write_verdict

_SOURCES_VARIABLE = "SPOOL_CALL_SOURCES"
_PYTHONPATH = os.environ.get("PYTHONPATH", "")
_RELATIVE_ENTRIES = [entry for entry in _PYTHONPATH.split(":") if _PYTHONPATH and not os.path.isabs(entry)]
_DUMMY_CALLS = 10  # Python specialises a function's bytecode at its eighth call
_MAX_READ_AHEAD = 4 << 20
_FILE = io.IOBase.__base__ or object  # issubclass with the abstract IOBase would be far slower
_PLAIN_FILES = io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper
_MAIN_THREAD = threading.main_thread()
_OWN_EXIT_HANDLERS = atexit._ncallbacks()
_flush_c_streams = ctypes.CDLL(None).fflush


def _offer_spooler() -> None:
    """Lets this process import ``spooler.current`` where Spooler is not installed."""
    if PYTHONPATH_FOLDER not in sys.path:
        sys.path.append(PYTHONPATH_FOLDER)


def prepare_launcher(spare_cloudpickle: str, modules: list[str]) -> None:
    """Does once, in a launcher of functions, the imports and the set-up that each call would otherwise repeat."""
    pickles.import_cloudpickle(spare_cloudpickle)
    _offer_spooler()
    os.environ["PYTHONPATH"] = job_pythonpath(_PYTHONPATH)  # for the Pythons that a call starts
    if modules:
        fork_hooks.register()
        preload.in_launcher(modules)
    for _ in range(_DUMMY_CALLS):
        run_dummy_call()
    # Nothing is imported from here on, so each call reads folders and archives as they are then.
    importlib.invalidate_caches()
    sys.path_importer_cache.clear()
    getattr(sys.modules.get("zipimport"), "_zip_directory_cache", {}).clear()


def run_dummy_call() -> None:
    """Pickles, loads and calls a trivial function, so that a real call finds the interpreter's caches filled.

    Otherwise each forked process would have to set up again whatever a first call sets up.
    """
    file = io.BytesIO()
    pickles.dump((lambda value: value, {"args": [0], "kwargs": {}}), file, parsl=False)
    function, argument = main_module.load_from(io.BytesIO(file.getvalue()))
    invocation.invoke(function, *invocation.arguments_in(argument))
    submitter_state.restore(call_context.decode(call_context.encode(call_context.Context([""]))))
    json.loads(json.dumps({"format": [1]}).encode())


def prepare_worker() -> None:
    """Installs our import finders in a worker that ``multiprocessing`` has spawned. It inherits only ``sys.path``."""
    _offer_spooler()
    if path := os.environ.get(_SOURCES_VARIABLE):
        Sources(path).install()


class _EnvironmentOverlay:
    """Sets a call's variables in ``os.environ``, on top of the launcher's own, and undoes those of the last call.

    It touches only the variables that differ from the last call's, which are few.
    """

    def __init__(self) -> None:
        self._own: dict[str, str | None] = {}
        self._added: dict[str, str] = {}

    def apply(self, variables: dict[str, str]) -> None:
        for name in self._added.keys() - variables.keys():
            if (own := self._own.pop(name)) is None:
                del os.environ[name]
            else:
                os.environ[name] = own
        for name, value in variables.items() - self._added.items():
            if name not in self._added:
                self._own[name] = os.environ.get(name)
            os.environ[name] = value
        self._added = variables


_environment = _EnvironmentOverlay()


class CallProcess:
    """The process of one Python call, which the launcher prepares and the forked process then runs.

    The constructor does all that it can before the fork, because a forked process pays for each page of memory that it
    touches. It must run nothing of the user's.
    """

    def __init__(self, launch: Launch) -> None:
        self._folder = os.path.dirname(CallFiles(*launch.call).function)
        path = os.path.join(self._folder, SOURCES)
        self._sources_path = path if os.access(path, os.F_OK) else None
        self._sources: Sources | None = None
        self._loaded: invocation.Bundle | None = None
        # On an error the call reads the file itself, within its limits, and can report why that fails.
        with contextlib.suppress(Exception):
            if self._sources_path and os.stat(path).st_size <= _MAX_READ_AHEAD:
                self._sources = Sources(path)
        self.for_task(launch)

    def for_task(self, launch: Launch) -> CallProcess:
        """Turns this into the call of another task of the same sweep."""
        self._launch = launch
        self._files = CallFiles(*launch.call)
        _environment.apply(launch.env | {_SOURCES_VARIABLE: self._sources_path} if self._sources_path else launch.env)
        return self

    def load_ahead(self, tasks: Sequence[int]) -> None:
        """In a lease's runner, loads the function once for these tasks, if that makes no difference to any of them."""
        is_preloaded = all(name in sys.modules for name in self._launch.preload)  # or each call imports them first
        if is_preloaded and plain_bundle.is_plain(self._files, tasks):
            self._become_call()
            self._set_import_path()
            self._loaded = invocation.Bundle(self._files)
            self._loaded.load(tasks)

    def _become_call(self) -> None:
        gc.freeze()  # before any loading, or what a call keeps in the script's globals would never be finalised
        main_module.become_main(self._files.function)
        results.dependency_folders.update(self._launch.followed)

    def run(self) -> NoReturn:
        """Makes the call, or acts as the relay of a Dask job, and exits. It runs in the forked process."""
        fork_hooks.register()
        if self._launch.relay:
            from ..dask_relay import main

            main.run(self._launch)
        launch, pid, modules = self._launch, os.getpid(), len(sys.modules)
        _MAIN_THREAD._native_id = pid  # type: ignore[attr-defined]  # as threading's hook would, from Python 3.13 on
        if not self._loaded:
            self._become_call()
        keeper = ResultKeeper(launch.cgroup) if launch.env.get("CUDA_VISIBLE_DEVICES") else None
        verdict, exit_code = invocation.run(
            self._files, launch.task, self._prepare, wait_for_room=True, keeper=keeper, bundle=self._loaded
        )
        if os.getpid() == pid:
            text = protocol.RETURNED_LINE if verdict is protocol.RETURNED else protocol.line(verdict=verdict)
            if not keeper:
                disk.when_there_is_room(lambda: write_verdict(launch.verdict, text))
            elif keeper.copy is not None or not _has_written_verdict(launch.verdict, text):
                _prepare_for_exec()
                keeper.hand_over(self._files.result, launch.verdict, text, exit_code)
        if len(sys.modules) == modules:
            _exit_without_teardown(exit_code)
        sys.exit(exit_code)

    def _prepare(self) -> None:
        """Sets up the import path and the preloaded modules, just before the function is loaded."""
        if not self._loaded:
            self._set_import_path()
        preload.in_call(self._launch.preload)

    def _set_import_path(self) -> None:
        cwd = self._launch.cwd
        if _RELATIVE_ENTRIES:
            _resolve_import_path()
        if self._sources_path:  # the submitter's own import path comes first
            (self._sources or Sources(self._sources_path)).install()
            sys.path += [cwd] * (cwd not in sys.path)
        else:
            sys.path[:0] = dict.fromkeys((cwd, self._folder))


def _has_written_verdict(path: str, line: bytes) -> bool:
    with contextlib.suppress(OSError):
        write_verdict(path, line)
        return True
    return False


def _prepare_for_exec() -> None:
    """Does what Python does at its exit, as far as others can see it: threads, exit handlers and open files."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    files = [found for found in gc.get_objects() if issubclass(type(found), _FILE)]
    plain = [sys.stdout, sys.stderr, *(file for file in files if isinstance(file, _PLAIN_FILES))]
    others = [file for file in files if not isinstance(file, _PLAIN_FILES)]
    # A compressed file is whole only once it is closed. It may have a plain file above it, and one beneath.
    flushes = [file.flush for file in plain if hasattr(file, "flush")]
    for finish in (*flushes, *(file.close for file in others), *flushes):
        with contextlib.suppress(Exception):
            finish()
    _flush_c_streams(None)


def _resolve_import_path() -> None:
    # Python resolved PYTHONPATH's relative entries against the launcher's directory, which is the root.
    moved = {os.path.normpath("/" + entry): os.path.abspath(entry) for entry in _RELATIVE_ENTRIES}
    sys.path[:] = [moved.get(path.replace("//", "/"), path) for path in sys.path]


def _has_open_files() -> bool:
    gc.collect(2 if gc.get_objects(2) else 1)  # a full collection also empties every free list
    return any(issubclass(kind, _FILE) for kind in set(map(type, gc.get_objects())))


def _exit_without_teardown(exit_code: int) -> None:
    """Exits as Python would, but without unloading modules, which takes longer than a small call does.

    It is only for a call that imported nothing and left nothing open, so that nothing depends on that unloading. If a
    file is still open or a flush fails, it returns, and the caller exits normally.
    """
    if _thread._count() or atexit._ncallbacks() != _OWN_EXIT_HANDLERS:  # only these could notice it
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    if _has_open_files():
        return
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:
        return  # Python's exit knows how to report it
    _flush_c_streams(None)
    os._exit(exit_code)
