"""Runs one call with no daemon: ``python -m spooler.executor MAP FUNCTION ARGUMENT RESULT``.

It has the caller's rights and unpickles the files that the caller names. It exits with 0 if RESULT was written.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import NoReturn

from .call import invocation, main_module
from .protocol import CallFiles


def main() -> None:
    if len(sys.argv) != 5:
        print("usage: python -m spooler.executor MAP FUNCTION ARGUMENT RESULT", file=sys.stderr)
        sys.exit(2)
    files = CallFiles(*map(os.path.abspath, sys.argv[1:]))
    if os.path.realpath(files.result) in map(os.path.realpath, files[:3]):
        sys.exit(f"spooler.executor: {files.result} is one of the inputs; name another RESULT")
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(files.result)  # if this call dies, an earlier result must not be taken for its own
        for path in (files.function, files.argument, os.path.dirname(files.result)):
            os.stat(path)
        if pid := os.fork():
            _wait_and_exit(pid, files.result)
        main_module.become_main(files.function)
        invocation.run(files)
    except OSError as error:
        sys.exit(f"spooler.executor: {error.filename or files.result}: {error.strerror}")


def _wait_and_exit(pid: int, result: str) -> NoReturn:
    """Waits for the call's process, and exits with 0 only if it wrote the result.

    The call has a process of its own, so that not even ``os._exit(0)`` can report success without a result.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the call's process too
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: os.kill(pid, received))
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if os.path.exists(result):
        sys.exit(0)
    if code != 1:  # with 1, the call's process has said why
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        print(f"spooler.executor: the call ended with no result: {how}", file=sys.stderr)
    sys.exit(128 - code if code < 0 else code or 1)


if __name__ == "__main__":
    main()
