"""Making a function call look like a newly started Python program, from ``__main__`` to the exit handlers."""

from __future__ import annotations

import atexit
import ctypes
import gc
import importlib
import io
import json
import os
import sys
import threading
import types
from typing import Any, NoReturn

from . import call, disk, pickles, protocol
from .protocol import CallFiles, Launch

_FILES_VARIABLE = "SPOOL_CALL_FILES"
_flush_c_streams = ctypes.CDLL(None).fflush


def warm_up(spare_cloudpickle: str) -> None:
    pickles.import_cloudpickle(spare_cloudpickle)


def run(launch: Launch) -> NoReturn:
    pid, modules = os.getpid(), len(sys.modules)
    files = CallFiles(*launch.call)
    _look_for_modules_in(launch.cwd, os.path.dirname(files.function))
    become_main(files)
    verdict, exit_code = call.run(files, wait_for_room=True)
    if os.getpid() == pid:
        text = protocol.line(verdict=verdict)
        disk.when_there_is_room(lambda: disk.replace(launch.verdict, lambda file: file.write(text), synced=False))
    if len(sys.modules) == modules and not _has_open_files():
        _exit_without_teardown(exit_code)
    sys.exit(exit_code)


def _look_for_modules_in(cwd: str, job_folder: str) -> None:
    # Python resolved PYTHONPATH's relative entries against the launcher's directory, which is the root.
    entries = os.environ["PYTHONPATH"].split(":") if os.environ.get("PYTHONPATH") else []
    moved = {os.path.normpath("/" + entry): os.path.abspath(entry) for entry in entries if not os.path.isabs(entry)}
    sys.path[:] = [*dict.fromkeys((cwd, job_folder)), *(moved.get(path.replace("//", "/"), path) for path in sys.path)]
    importlib.invalidate_caches()


def become_main(files: CallFiles) -> None:
    """Give the call a ``__main__`` of its own.

    What the submitter's script defined arrives by value, yet says that it lives in ``__main__``. ``pickle``, and so
    ``multiprocessing``, looks for it there, and this module finds it when asked.
    """
    main = types.ModuleType("__main__")
    main.__file__ = os.path.join(os.path.dirname(__file__), "boot.py")
    vars(main).update(__getattr__=_definition, __builtins__=sys.modules["builtins"])
    sys.modules["__main__"] = main
    sys.argv[:] = [files.function]
    spare = os.path.dirname(pickles.import_cloudpickle().__file__ or "")
    os.environ[_FILES_VARIABLE] = json.dumps([spare, files.function, files.argument])


def _definition(name: str) -> Any:
    named = None
    for found in () if name.startswith("__") else gc.get_objects():
        if type(found) is types.FunctionType and found.__globals__.get("__name__") == "__main__":
            if name in found.__globals__:
                return found.__globals__[name]
        elif not issubclass(type(found), type):
            continue
        if found.__qualname__ == name and found.__module__ == "__main__":
            named = found
    if named is None:
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    return named


_loaded_in_worker: list[object] = []


def definition_in_worker(name: str) -> Any:
    """The same in a spawned worker, which loads the bundle again as it would import a script again."""
    spare, *paths = json.loads(os.environ[_FILES_VARIABLE])
    while True:
        try:
            return _definition(name)
        except AttributeError:
            if name.startswith("__") or len(_loaded_in_worker) == len(paths):
                raise
        pickles.import_cloudpickle(spare)
        _loaded_in_worker.append(None)  # first, since loading may ask for another name
        _loaded_in_worker[-1] = pickles.load(paths[len(_loaded_in_worker) - 1])


def _has_open_files() -> bool:
    gc.collect()
    return any(issubclass(type(found), io.IOBase) for found in gc.get_objects())


def _exit_without_teardown(exit_code: int) -> None:
    """Python's own exit, less the unloading of modules, which takes longer than a small call does.

    Only for a call that imported nothing and left nothing open, so that nothing is waiting for that unloading.
    """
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
