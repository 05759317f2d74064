"""Forks the next call's process while the launcher is idle, so that the call need not wait for the fork.

The preforked process exists only between attempts, so during one the launcher's descendants are still the job's
processes and no others. It holds nothing, and any signal may end it: the call is then forked when it comes.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import signal
from typing import Callable

from . import channel, child


class Prefork:
    """A launcher's handle on its preforked process, of which it has at most one."""

    def __init__(self) -> None:
        self._waiting: tuple[int, _socket.socket] | None = None

    def fork(self, warm_up: Callable[[], object]) -> tuple[bytes, int] | None:
        """Forks a process that waits for the next launch.

        It returns None in the launcher. In the new process it returns the launch's line and record, once they arrive.
        """
        self.discard()
        ours, theirs = _socket.socketpair()
        try:
            pid = os.fork()
        except OSError:  # the user has reached their limit on processes
            ours.close()
            theirs.close()
            return None
        if pid:
            theirs.close()
            self._waiting = pid, ours
            return None
        message = None
        try:
            ours.close()
            # Otherwise, if this process were suspended, it would keep the lock of a record that waits in its socket.
            child.die_with_launcher(True)
            child.detach_from_launcher()
            warm_up()  # copies the pages that a call writes to
            message = channel.receive(theirs)
            theirs.close()
            child.die_with_launcher(False)
        finally:
            if not message:
                os._exit(0)
        return message

    def hand_over(self, line: bytes, record: int) -> int | None:
        """Sends a launch to the preforked process, and returns its pid for the caller to reap.

        It returns None if there is no such process. The process may also have died meanwhile: only the record tells
        whether it lived to start the job.
        """
        if not self._waiting:
            return None
        (pid, ours), self._waiting = self._waiting, None
        with contextlib.closing(ours), contextlib.suppress(OSError):
            channel.send(ours, line, record)
        return pid

    def discard(self) -> None:
        if self._waiting:
            (pid, ours), self._waiting = self._waiting, None
            ours.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
