"""Finds an account's login environment by running its login shell.

The user's profile runs with that user's rights, in a process of its own. It may hang or print anything, so the wait and
the size of its output are limited.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from spooler.host.account import Account

_TIMEOUT = 10.0

_SHELLS = {"bash", "zsh", "fish", "ksh", "sh", "dash"}
_SYSTEM_FILES = ("/etc/environment", "/etc/default/locale", "/etc/locale.conf")
_PROFILES = (".profile", ".bash_profile", ".bash_login", ".bashrc", ".zprofile", ".zshenv", ".config/fish/config.fish")
_MARK = "SPOOLER-LOGIN"
_REPORT = f"printf '{_MARK}'; umask; exec /usr/bin/env -0"


@dataclass(frozen=True)
class Login:
    """The environment and the umask that a user has after logging in."""

    environment: Mapping[str, str] = field(repr=False)
    umask: int = 0o022
    trouble: str | None = None
    """Why the profile's settings are missing, if they are."""


def fingerprint(account: Account) -> list[int]:
    """Returns a value that changes whenever one of the usual profile files does."""
    stamps = []
    for path in (*_SYSTEM_FILES, "/etc/profile", "/etc/profile.d", *(f"{account.home}/{name}" for name in _PROFILES)):
        with contextlib.suppress(OSError), account.acting():
            stamps.append(os.stat(path).st_ctime_ns)
    return stamps


def log_in(account: Account, join_cgroups: Callable[[int], None] | None) -> Login:
    """Runs the user's login shell. If that fails, the result has a basic environment and says why."""
    base = _base_environment(account)
    shell = account.shell if Path(account.shell).name in _SHELLS else "bash"
    # The shell reports to a file, since a pipe would stay open in whatever the profile leaves running.
    with open(account.private_file(), "rb") as report:
        try:
            quiet = subprocess.DEVNULL
            process = account.start(
                [shell, "-l", "-c", _REPORT], base, join_cgroups, stdin=quiet, stdout=report.fileno(), stderr=quiet
            )
        except OSError as error:
            return Login(base, trouble=f"{shell} cannot be run: {error.strerror}")
        try:
            process.wait(_TIMEOUT)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return Login(base, trouble=f"{shell} -l did not finish in {_TIMEOUT:g}s")
        report.seek(0)
        umask, _, variables = os.fsdecode(report.read(8 << 20)).partition(_MARK)[2].partition("\n")
    environment = dict(item.split("=", 1) for item in variables.split("\0") if "=" in item[1:] and item[0] != "=")
    if not environment or not umask or umask.strip("01234567"):
        return Login(base, trouble=f"{shell} -l ended before it ran a command")
    for name in ("PWD", "OLDPWD", "SHLVL", "_"):
        environment.pop(name, None)
    return Login(environment, int(umask, 8) & 0o777)


def _base_environment(account: Account) -> dict[str, str]:
    """Returns the environment that login and PAM would hand to the shell, before any profile runs."""
    environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
    for path in _SYSTEM_FILES:
        with contextlib.suppress(OSError):
            for line in Path(path).read_text(errors="surrogateescape").splitlines():
                name, equals, value = line.strip().removeprefix("export ").partition("=")
                if equals and name.isidentifier():
                    environment[name] = value.strip("\"'")
    return environment | {"HOME": account.home, "USER": account.name, "LOGNAME": account.name, "SHELL": account.shell}
