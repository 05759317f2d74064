"""spoolctl at a real terminal, whose screen can be read."""

import contextlib
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios

import pyte

from harness import until
from lab import Member, identity


class Terminal(contextlib.AbstractContextManager):
    def __init__(self, spool, *words, columns=80, lines=30, program=None):
        self._master, slave = pty.openpty()
        self.screen = pyte.Screen(columns, lines)
        self.resize(columns, lines)
        self.output = b""
        self._stream = pyte.ByteStream(self.screen)
        env = {key: value for key, value in spool.env.items() if key not in ("COLUMNS", "LINES", "NO_COLOR")}
        self.process = subprocess.Popen(
            [program or spool.spoolctl, *map(str, words)],
            env=env | {"TERM": "xterm-256color"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            **identity(spool.name) if isinstance(spool, Member) else {},
            cwd=spool.scratch,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def text(self):
        with contextlib.suppress(OSError):
            while select.select([self._master], [], [], 0)[0]:
                self.output += (data := os.read(self._master, 1 << 16))
                self._stream.feed(re.sub(rb"\x1b\[[?>][\d;]*m", b"", data))  # pyte takes these for colours
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def shows(self, *texts):
        try:
            return until(lambda: all(text in self.text() for text in texts) and self.text())
        except AssertionError:
            raise AssertionError(f"no {texts} in\n{self.text()}") from None

    def press(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))

    def is_raw(self):
        return not termios.tcgetattr(self._master)[3] & termios.ICANON

    def hang_up(self):
        """As a dropped ssh connection does."""
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self._master, inheritable=False)
        until(lambda: self.process.poll() is not None)

    def ended(self):
        until(lambda: self.text() is not None and self.process.poll() is not None)
        return self.text()

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
