"""Looks up user accounts, and starts processes with their rights.

Every process that runs something of a user's is started here. On a shared spool the caller is root, so a user's command
and environment must have no effect until the process has that user's ids and is in its cgroups.
"""

import contextlib
import ctypes
import os
import pwd
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from spooler.host.rights import Rights, acting_as

_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1

# A wrapper that runs as the user, but with none of the user's code or environment. It waits for a byte on a pipe, and
# then executes the command that it finds, with its environment, in a file.
_WAIT_THEN_EXEC = """
import os, sys
go, file, count = map(int, sys.argv[1:])
if os.read(go, 1):
    words = os.pread(file, os.fstat(file).st_size, 0).split(b"\\0")
    os.close(go), os.close(file)
    try:
        os.execvpe(words[0], words[:count], dict(word.split(b"=", 1) for word in words[count:]))
    except OSError as error:
        sys.exit(error.strerror)
"""


@dataclass(frozen=True)
class Account:
    """A user's account on this machine."""

    name: str
    uid: int
    home: str
    shell: str
    rights: Rights | None = None
    """The ids to take on for this user. It is None for the daemon's own account."""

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

    @classmethod
    def look_up(cls, user: str | int) -> "Account | None":
        """Finds an account by its name or uid. It may block while a directory server answers."""
        try:
            entry = pwd.getpwuid(user) if isinstance(user, int) else pwd.getpwnam(user)
        except KeyError:
            return None
        rights = Rights(entry.pw_uid, entry.pw_gid, tuple(sorted(os.getgrouplist(entry.pw_name, entry.pw_gid))))
        return cls(entry.pw_name, entry.pw_uid, entry.pw_dir, entry.pw_shell or "/bin/sh", rights)

    def acting(self) -> AbstractContextManager[None]:
        """Returns a context in which this thread has the user's rights."""
        return acting_as(self.rights)

    def expand(self, path: str) -> str:
        return self.home + path[1:] if path == "~" or path.startswith("~/") else os.path.expanduser(path)

    def private_file(self) -> int:
        """Returns the descriptor of a new file in memory, which only this user may open.

        Its mode is all that guards it from another user's link into the daemon's /proc/self/fd.
        """
        descriptor = _create_memfd()
        os.fchmod(descriptor, 0o600)
        os.fchown(descriptor, self.uid, -1)
        return descriptor

    def start(
        self, argv: Sequence[str], env: Mapping[str, str], join_cgroups: Callable[[int], None] | None, **streams: Any
    ) -> subprocess.Popen[bytes]:
        """Starts a process as this user, in a session of its own and with none of the daemon's descriptors.

        ``join_cgroups`` is called with the pid, to put it in its cgroups, before ``argv`` or ``env`` have any effect.
        A wrapper executes any program but our own Python, since ``Popen`` would wait for the program's filesystem.
        """
        if self.rights:
            streams |= {"user": self.rights.uid, "group": self.rights.gid, "extra_groups": self.rights.groups}
        streams |= {"cwd": "/", "umask": 0o022, "start_new_session": True}
        if not join_cgroups and argv[0] == sys.executable:
            return subprocess.Popen(argv, env=env, **streams)
        reading, writing = os.pipe()
        with open(reading, "rb"), open(writing, "wb", 0) as go, open(self.private_file(), "wb") as file:
            file.write(b"\0".join(map(os.fsencode, [*argv, *(f"{name}={value}" for name, value in env.items())])))
            file.flush()
            wrapper = [
                sys.executable,
                "-I",
                "-S",
                "-c",
                _WAIT_THEN_EXEC,
                str(reading),
                str(file.fileno()),
                str(len(argv)),
            ]
            process = subprocess.Popen(wrapper, env=libraries(), pass_fds=(reading, file.fileno()), **streams)
            try:
                if join_cgroups:
                    join_cgroups(process.pid)
            except BaseException:
                process.kill()
                process.wait()
                raise
            go.write(b"!")
        return process


def _create_memfd() -> int:
    """Goes to libc, because conda-forge's builds of Python have no ``os.memfd_create``."""
    if (descriptor := int(_libc.memfd_create(b"spooler", _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def libraries() -> dict[str, str]:
    """Returns the only environment variables that our own Python may need in order to start."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
