"""Reports the daemon's state to systemd, by the sd_notify protocol, when it runs as a service."""

import contextlib
import os
import socket


class Notifier:
    """Sends notifications to systemd. It does nothing unless systemd started the daemon."""

    def __init__(self) -> None:
        """Takes systemd's variables out of the environment, where a child would mistake them for its own."""
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        microseconds, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", str(os.getpid()))
        has_watchdog = microseconds.isdecimal() and pid == str(os.getpid())
        self.watchdog = int(microseconds) / 1e6 if has_watchdog else None
        """The seconds of silence after which systemd restarts us."""

    @property
    def is_service(self) -> bool:
        return bool(self._address)

    def send(self, *assignments: str) -> None:
        """Sends assignments such as ``READY=1``."""
        if self._address:
            address = "\0" + self._address[1:] if self._address.startswith("@") else self._address
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto("\n".join(assignments).encode(), socket.MSG_DONTWAIT, address)
