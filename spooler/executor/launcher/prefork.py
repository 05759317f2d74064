"""The process of the next call, forked while its launcher has nothing to do, so that the call need not wait for that.

It exists only between attempts, so the launcher's descendants are still the job's processes and no others. It holds
nothing, and any signal may end it: the call is then forked when it comes.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import signal
from typing import Callable

from . import channel, child


class Prefork:
    def __init__(self) -> None:
        self._waiting: tuple[int, _socket.socket] | None = None

    def fork(self, run_dummy_call: Callable[[], object]) -> tuple[bytes, int] | None:
        """Returns None in the launcher; and in the standby, once it has them, a launch and its record."""
        self.discard()
        ours, theirs = _socket.socketpair()
        try:
            pid = os.fork()
        except OSError:  # its owner has all the processes that they may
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
            child.die_with_launcher(True)  # if suspended, it would keep the lock of a record that waits in its socket
            child.detach_from_launcher()
            run_dummy_call()  # copies the pages that a call writes to
            message = channel.receive(theirs)
            theirs.close()
            child.die_with_launcher(False)
        finally:
            if not message:
                os._exit(0)
        return message

    def hand_over(self, line: bytes, record: int) -> int | None:
        """The pid, for the caller to reap. Only the record tells whether it lived to begin."""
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
