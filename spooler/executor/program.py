"""Making a function call look like a newly started Python program, from ``__main__`` to the exit handlers."""

from __future__ import annotations

import atexit
import ctypes
import gc
import importlib
import io
import os
import sys
import threading
from typing import NoReturn

from . import call, disk, pickles, protocol, script
from .protocol import CallFiles, Launch

_flush_c_streams = ctypes.CDLL(None).fflush


def warm_up(spare_cloudpickle: str) -> None:
    pickles.import_cloudpickle(spare_cloudpickle)


def run(launch: Launch) -> NoReturn:
    pid, modules = os.getpid(), len(sys.modules)
    files = CallFiles(*launch.call)
    _look_for_modules_in(launch.cwd, os.path.dirname(files.function))
    script.become_main(files.function)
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
