"""The account that a job runs as. Every process that runs something of a user's starts here."""

import contextlib
import os
import pwd
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    home: str
    shell: str

    @classmethod
    def own(cls) -> "Account":
        uid = os.geteuid()
        name, home, shell = str(uid), "/", "/bin/sh"
        with contextlib.suppress(KeyError):  # containers run under uids that have no entry
            entry = pwd.getpwuid(uid)
            name, home, shell = entry.pw_name, entry.pw_dir, entry.pw_shell or shell
        with contextlib.suppress(KeyError, OSError):
            if os.stat(os.environ["HOME"]).st_uid == uid:  # sudo may have kept someone else's
                home = os.environ["HOME"]
        return cls(name, uid, home, shell)

    def expand(self, path: str) -> str:
        return self.home + path[1:] if path == "~" or path.startswith("~/") else os.path.expanduser(path)

    def start(
        self, argv: Sequence[str], env: Mapping[str, str], *, stdin: int, stdout: int, stderr: int, umask: int = -1
    ) -> subprocess.Popen[bytes]:
        """In a session of its own, and with none of the daemon's descriptors."""
        return subprocess.Popen(
            argv, env=env, cwd="/", stdin=stdin, stdout=stdout, stderr=stderr, umask=umask, start_new_session=True
        )
