"""Copies bytes between descriptors in threads, so that a stream which blocks holds up no other."""

import contextlib
import os
import select
import threading
from collections.abc import Callable

_READ_SIZE = 64 << 10
_MOST_READS_AT_END = 256  # a process that was left in the background may write for ever


def write_all(descriptor: int, data: bytes) -> None:
    """Writes as a blocking descriptor would. One that is shared with another program may have been made not to."""
    while data:
        select.select([], [descriptor], [])
        with contextlib.suppress(BlockingIOError):
            data = data[os.write(descriptor, data) :]


class Copier:
    """Passes what it reads from ``source`` to ``write``, until the source ends, ``write`` fails or it is told to end.

    ``on_error`` is called in its thread if ``write`` fails.
    """

    def __init__(
        self, source: int, write: Callable[[bytes], None], on_error: Callable[[], None] = lambda: None
    ) -> None:
        self.error: OSError | None = None
        self._source, self._write, self._on_error = source, write, on_error
        self._woken, self._wake = os.pipe()
        self._reads_left = _MOST_READS_AT_END
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self.error:
            ready = select.select([self._source, self._woken], [], [])[0]
            self._reads_left -= self._woken in ready
            if self._source not in ready or self._reads_left < 0:
                return
            try:
                data = os.read(self._source, _READ_SIZE)
            except BlockingIOError:
                continue
            except OSError:  # this is how a terminal ends
                return
            if not data:
                return
            self._pass_on(data)

    def _pass_on(self, data: bytes) -> None:
        try:
            self._write(data)
        except OSError as error:
            self.error = error
            self._on_error()

    def stop(self) -> None:
        """Reads no more, and does not wait for a write that is under way."""
        self._reads_left = 0
        os.write(self._wake, b"\0")

    def finish(self, rest: int | None = None) -> None:
        """Passes on what the source has by now, and after that all of the file ``rest``."""
        os.write(self._wake, b"\0")
        self._thread.join()
        while rest is not None and not self.error and (data := os.read(rest, _READ_SIZE)):
            self._pass_on(data)
