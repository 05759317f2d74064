"""Forks launchers of commands, so that a user's many launchers share most of their memory.

A **template** is a launcher that runs no job. For each socket that the daemon sends it, it forks a launcher that serves
that socket. Those outlive it, as they outlive the daemon.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # makes no enums, whose pages each launcher would copy
import _socket
import os
import sys
from collections.abc import Callable

from .. import protocol
from ..system import kernel_files
from . import channel


def serve(daemon: _socket.socket, is_stale: Callable[[], bool]) -> None:
    """Serves the daemon until its socket closes, and then exits.

    It returns only in a new launcher, in which ``daemon``, at descriptor 0, has become that launcher's own socket.
    """
    kernel_files.try_write("/proc/self", "comm", protocol.TEMPLATE_NAME)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # so that the kernel reaps the launchers
    while (message := channel.receive(daemon)) and not is_stale():
        if not os.fork():
            os.setsid()
            _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
            os.dup2(message[1], 0)
            os.dup2(message[1], 2)
            os.close(message[1])
            os.write(0, protocol.DONE)  # with which the kernel tells the daemon this process's pid
            return
        os.close(message[1])
    sys.exit(0)
