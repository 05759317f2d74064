"""Finds an account's login environment by running its login shell, and its conda by running an interactive one.

The user's profile runs with that user's rights, in a process of its own. It may hang or print anything, so the wait and
the size of its output are limited.
"""

import contextlib
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from spooler.host import helper
from spooler.host.account import Account
from spooler.model import following
from spooler.model.errors import SpoolError
from spooler.model.text import read_start

_TIMEOUT = 10.0

_SHELLS = {"bash", "zsh", "fish", "ksh", "sh", "dash"}
_SYSTEM_FILES = ("/etc/environment", "/etc/default/locale", "/etc/locale.conf")
_RC_FILES = (".bashrc", ".zshrc", ".config/fish/config.fish")
_PROFILES = (".profile", ".bash_profile", ".bash_login", ".zprofile", ".zshenv", *_RC_FILES)
_MARK = "SPOOLER-LOGIN"
_REPORT = f"printf '{_MARK}'; umask; exec /usr/bin/env -0"
# Older installers only put conda on PATH. sh looks there, since the user's shell may have functions of these names.
_REPORT_TOOLS = f"""exec /bin/sh -c '
export CONDA_EXE="${{CONDA_EXE:-$(command -v conda)}}"
export MAMBA_EXE="${{MAMBA_EXE:-$(command -v micromamba || command -v mamba)}}"
printf {_MARK}; umask; exec /usr/bin/env -0'"""
_TOOL_VARIABLES = re.compile(
    r"CONDA_(EXE|ENVS_PATH|ENVS_DIRS|PKGS_DIRS)|MAMBA_(EXE|ROOT_PREFIX)|(CONDA|MAMBA)RC|MODULE(SHOME|PATH|PATH_ROOT)"
)
_MENTIONS_TOOLS = re.compile(rb"^[^#\n]{0,200}(conda|mamba|lmod|\bmodules?\b)", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Login:
    """The environment and the umask that a user has after logging in."""

    environment: Mapping[str, str] = field(repr=False)
    umask: int = 0o022
    trouble: str | None = None
    """Why the profile's settings are missing, if they are."""
    mentions_tools: bool = False
    """Whether a file that only an interactive shell reads to its end may set up conda, mamba or modules."""
    notes: tuple[str, ...] = ()
    """What the job that this environment was made for is to be told about it."""


def profile_files(home: str) -> list[str]:
    return [*_SYSTEM_FILES, "/etc/profile", "/etc/profile.d", *(f"{home}/{name}" for name in _PROFILES)]


def fingerprint(home: str) -> list[int]:
    """Returns a value that changes whenever one of the usual profile files does. It follows the user's paths."""
    return [found.st_ctime_ns for found in map(following.stat, profile_files(home)) if found]


async def log_in(account: Account, join_cgroups: Callable[[int], None] | None) -> Login:
    """Runs the user's login shell. If that fails, the result has a basic environment and says why."""
    shell = account.shell if Path(account.shell).name in _SHELLS else "bash"
    return await _ask_shell([shell, "-l", "-c", _REPORT], _base_environment(account), account, join_cgroups)


async def with_tools_of_prompt(login: Login, account: Account, join_cgroups: Callable[[int], None] | None) -> Login:
    """Adds the variables that tell where conda, mamba and modules are at the user's prompt, and no others.

    ``conda init`` writes to ~/.bashrc, below the line at which a shell that is not interactive stops reading it.
    """
    shell = account.shell if Path(account.shell).name in _SHELLS - {"sh", "dash"} else "bash"
    prompt = await _ask_shell([shell, "-i", "-c", _REPORT_TOOLS], login.environment, account, join_cgroups)
    tools = {name: value for name, value in prompt.environment.items() if value and _TOOL_VARIABLES.fullmatch(name)}
    return replace(login, environment={**login.environment, **tools})


def mentions_tools(home: str) -> bool:
    """Works out ``Login.mentions_tools``. It follows the user's paths."""
    for path in ("/etc/bash.bashrc", *(f"{home}/{name}" for name in _RC_FILES)):
        with contextlib.suppress(OSError, SpoolError):
            if _MENTIONS_TOOLS.search(read_start(path, 64 << 10)):
                return True
    return False


async def _ask_shell(
    argv: list[str], base: Mapping[str, str], account: Account, join_cgroups: Callable[[int], None] | None
) -> Login:
    """Returns what a shell reports, or else ``base`` with the cause."""
    shell, flag = argv[:2]
    # The shell reports to a file, since a pipe would stay open in whatever the profile leaves running.
    with open(account.private_file(), "rb") as report:
        try:
            quiet = subprocess.DEVNULL
            process = account.start(argv, base, join_cgroups, stdin=quiet, stdout=report.fileno(), stderr=quiet)
        except OSError as error:
            return Login(base, trouble=f"{shell} cannot be run: {error.strerror}")
        try:
            if not await helper.has_exited(process, _TIMEOUT):
                return Login(base, trouble=f"{shell} {flag} did not finish in {_TIMEOUT:g}s")
        finally:
            if process.returncode is None:
                helper.kill_group(process)
        report.seek(0)
        umask, _, variables = os.fsdecode(report.read(8 << 20)).partition(_MARK)[2].partition("\n")
    environment = dict(item.split("=", 1) for item in variables.split("\0") if "=" in item[1:] and item[0] != "=")
    if not environment or not umask or umask.strip("01234567"):
        return Login(base, trouble=f"{shell} {flag} ended before it ran a command")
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
