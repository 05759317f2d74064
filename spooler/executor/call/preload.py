"""Imports heavy modules once in a launcher, so that the calls which are forked from it need not.

This only saves time. If a module cannot be preloaded, each call imports it for itself. Each call also reseeds the
random generators that it inherited.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from .. import protocol
from ..serialization.sources import is_installed
from ..system import disk

_IMPORT_TIMEOUT = 300.0
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"  # with it, torch.cuda.is_available() does not start CUDA
_CUDA_NOT_STARTED = 3


def in_launcher(names: Sequence[str]) -> None:
    """Imports the modules. If one fails or makes forking unsafe, the launcher restarts without it.

    The launcher has blocked its signals by now, so no thread that a library starts can receive one of them.
    """
    remaining = list(names)
    watchdog = threading.Thread(target=_watchdog, args=(remaining,), daemon=True)
    watchdog.start()
    is_ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    for name in names:
        try:
            if _is_installed(name):  # the user's own modules may be edited before the next call
                importlib.import_module(name)
            can_fork = threading.active_count() == 2 and not _has_cuda_started()
        except BaseException:
            can_fork = False
        if not can_fork:
            _restart_without(name)
        remaining.remove(name)
    if is_ours:
        del os.environ[_NVML_CHECK]
    signal.pthread_kill(watchdog.ident or 0, protocol.ORDER_SIGNAL)
    watchdog.join()
    for stream in (sys.stdout, sys.stderr):  # or each call would print it again
        stream.flush()


def _is_installed(name: str) -> bool:
    spec = importlib.util.find_spec(name.partition(".")[0])
    locations = (spec.submodule_search_locations or [str(spec.origin)] * spec.has_location) if spec else None
    return locations is not None and all(map(is_installed, locations))


def _watchdog(remaining: list[str]) -> None:
    """Restarts the launcher without a module whose import hangs, or exits if the job is killed during the imports."""
    received = signal.sigtimedwait([protocol.ORDER_SIGNAL], _IMPORT_TIMEOUT)
    if remaining and received:
        os._exit(1)
    if remaining:
        _restart_without(remaining[0])


def _restart_without(name: str) -> NoReturn:
    os.execve(
        sys.executable,
        [sys.executable, *_ARGUMENTS[:2], *(other for other in _ARGUMENTS[2:] if other != name)],
        _ENVIRONMENT,
    )


_ARGUMENTS, _ENVIRONMENT = list(sys.argv), dict(os.environ)


def _has_cuda_started() -> bool:
    """Tells whether this process has initialised CUDA, after which its forks cannot use a GPU."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_STARTED)


def in_call(names: Sequence[str]) -> None:
    """Reseeds NumPy and PyTorch in a call's process, and imports the modules that could not be preloaded.

    Python's own ``random`` reseeds itself at a fork.
    """
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if hasattr(sys.modules.get("torch"), "default_generator"):
        sys.modules["torch"].default_generator.seed()
    for name in names:
        if name not in sys.modules:
            importlib.import_module(name)
            disk.warn(f"{name} was imported for this call alone: it is the project's own, or starts a thread or CUDA")
