"""Runs a function of ours in a short-lived process of a user's, for work that runs their files or may be given up.

The request and the reply are JSON, in files in memory. The user controls the process, so the wait and the size of the
reply are limited, and the caller must check what it gets.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from spooler.executor.paths import IMPORT_FOLDER
from spooler.host.account import Account, libraries
from spooler.model.errors import SpoolError

TIMEOUT = 30.0
_POLL = 0.01
_MOST_REPLY = 4 << 20
_MAIN = """
import importlib, json, sys
sys.path.append(sys.argv[1])
from spooler.model.errors import explain
try:
    reply = {"value": getattr(importlib.import_module(sys.argv[2]), sys.argv[3])(*json.load(sys.stdin))}
except Exception as error:
    reply = {"error": explain(error)}
json.dump(reply, sys.stdout)
"""


async def call_as(
    account: Account, join_cgroups: Callable[[int], None] | None, function: Callable[..., object], *arguments: object
) -> Any:
    """Returns what the function returns in a process of the user's. Raises a SpoolError if it fails or hangs."""
    argv = [
        sys.executable,
        "-I",
        "-S",
        "-X",
        "utf8",
        "-c",
        _MAIN,
        IMPORT_FOLDER,
        function.__module__,
        function.__name__,
    ]
    with open(account.private_file(), "w+b") as request, open(account.private_file(), "rb") as reply:
        request.write(json.dumps(arguments).encode())
        request.seek(0)
        process = account.start(argv, libraries(), join_cgroups, stdin=request, stdout=reply, stderr=subprocess.DEVNULL)
        try:
            if not await has_exited(process, TIMEOUT):
                raise SpoolError(f"it did not finish in {TIMEOUT:g}s")
        finally:
            kill_group(process)  # and whatever the user's scripts left running
        try:
            found = json.loads(os.pread(reply.fileno(), _MOST_REPLY, 0))
            if "value" in found:
                return found["value"]
            cause = str(found["error"])[:1000]
        except (ValueError, LookupError, TypeError, RecursionError):
            cause = f"its process ended with no answer, and exit code {process.returncode}"
    raise SpoolError(cause)


async def has_exited(process: subprocess.Popen[bytes], patience: float) -> bool:
    """Waits for a process to exit, for at most this many seconds."""
    deadline = time.monotonic() + patience
    while process.poll() is None and time.monotonic() < deadline:
        await asyncio.sleep(_POLL)
    return process.returncode is not None


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    reap(process)


def reap(process: subprocess.Popen[bytes]) -> None:
    """Collects a killed process without waiting for it. A filesystem that hangs may keep it alive."""
    if process.poll() is None:
        asyncio.get_running_loop().call_later(0.1, reap, process)
