"""Keeps a job from inheriting variables that point at something which ended with its submitter's login.

A job may start days after that login, whose sockets, tickets and private folders are gone by then. Programs fail on
such a variable, and do well without it. This runs in the launcher, with the rights of the job's owner.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Mapping, MutableMapping

from ..protocol import Launch

_FIRST_X_PORT = 6000
_LISTENING = "0A"


def _is_missing(path: str) -> bool:
    """A relative path starts at the job's directory, so it is not the login's."""
    return path.startswith("/") and not os.access(path, os.F_OK)


def _is_not_writable(folder: str) -> bool:
    return folder.startswith("/") and not os.access(f"{folder}/", os.W_OK | os.X_OK)


def _is_ticket_cache_gone(cache: str) -> bool:
    """Caches of the kinds KEYRING and KCM are not files, and stay."""
    return _is_missing(cache.removeprefix("FILE:").removeprefix("DIR:").removeprefix(":"))


def _is_bus_gone(addresses: str) -> bool:
    def is_gone(address: str) -> bool:
        keys = dict(part.partition("=")[::2] for part in address.removeprefix("unix:").split(","))
        if "%" in address:  # an escaped name
            return False
        return _lacks_abstract_socket(keys["abstract"]) if "abstract" in keys else _is_missing(keys.get("path", ""))

    return all(map(is_gone, addresses.split(";")))


def _is_display_gone(display: str) -> bool:
    """A display on another machine stays. It never connects, since the number may now be another user's."""
    host, _, screen = display.rpartition(":")
    number = screen.partition(".")[0]
    if not number.isdecimal() or len(number) > 5:
        return False
    if host in ("", "unix"):
        path = f"/tmp/.X11-unix/X{number}"
        return _is_missing(path) and _lacks_abstract_socket(path)
    return host in ("localhost", "127.0.0.1", os.uname().nodename) and _lacks_listener(_FIRST_X_PORT + int(number))


def _lacks_abstract_socket(name: str) -> bool:
    with contextlib.suppress(OSError), open("/proc/net/unix", "rb") as table:
        ending = os.fsencode(f" @{name}\n")
        return not any(row.endswith(ending) for row in table)
    return False


def _lacks_listener(port: int) -> bool:
    """Tells whether no socket of this user or of root listens on a TCP port."""
    for path in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(path, encoding="ascii") as table:
            next(table, None)
            for row in map(str.split, table):
                if row[3] != _LISTENING:
                    break  # the kernel lists those first
                if row[1].endswith(f":{port:04X}") and int(row[7]) in (0, os.getuid()):
                    return False
    return True


_TEMPORARY = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")
_IS_GONE: dict[str, Callable[[str], bool]] = {
    **dict.fromkeys(_TEMPORARY, _is_not_writable),
    **dict.fromkeys(("XDG_RUNTIME_DIR", "SSH_AUTH_SOCK", "XAUTHORITY", "ICEAUTHORITY"), _is_missing),
    **dict.fromkeys(("VSCODE_IPC_HOOK_CLI", "VSCODE_GIT_IPC_HANDLE"), _is_missing),
    "KRB5CCNAME": _is_ticket_cache_gone,
    "DBUS_SESSION_BUS_ADDRESS": _is_bus_gone,
    "DISPLAY": _is_display_gone,
    "GPG_AGENT_INFO": lambda value: _is_missing(value.partition(":")[0]),
    "PULSE_SERVER": lambda value: _is_missing(value.removeprefix("unix:")),
}
_GO_WITH = {
    "XDG_RUNTIME_DIR": ("WAYLAND_DISPLAY",),
    "SSH_AUTH_SOCK": ("SSH_AGENT_PID",),
    "DBUS_SESSION_BUS_ADDRESS": ("DBUS_SESSION_BUS_PID",),
    "VSCODE_GIT_IPC_HANDLE": ("GIT_ASKPASS",),
}
"""The variables that are of no use without another."""

_AT_START = {name: os.environ[name] for key in _IS_GONE for name in (key, *_GO_WITH.get(key, ())) if name in os.environ}
"""Those that the launcher was started with, which a function inherits."""


def mend(launch: Launch) -> None:
    """Takes the stale variables out of the environment that this attempt is about to get."""
    if launch.given_names is None:
        return
    if launch.argv:
        _apply(_changes(launch.env, launch.given_names), launch.env)
    elif _AT_START:  # what was gone for the last call may be back
        _apply({**_AT_START, **_changes(_AT_START, launch.given_names)}, os.environ)


def _changes(environment: Mapping[str, str], given: list[str]) -> dict[str, str | None]:
    """Returns the new value of each stale variable, or None for one that is to be unset."""
    changes: dict[str, str | None] = {}
    for name, is_gone in _IS_GONE.items():
        if name in environment and name not in given and is_gone(environment[name]):
            changes[name] = _temporary_folder(environment[name]) if name in _TEMPORARY else None
            changes.update((other, None) for other in _GO_WITH.get(name, ()) if other not in given)
    return changes


def _apply(changes: Mapping[str, str | None], environment: MutableMapping[str, str]) -> None:
    for name, value in changes.items():
        if value is None:
            environment.pop(name, None)
        elif environment.get(name) != value:
            environment[name] = value


def _temporary_folder(gone: str) -> str:
    """Makes the folder again, or else one that is the user's alone.

    The variable is neither unset nor pointed at /tmp, because scripts end with ``rm -rf "$TMPDIR"/*``.
    """
    for folder in (gone, f"/tmp/spooler-tmp-{os.getuid()}"):
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            found = os.lstat(folder)
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not _is_not_writable(folder):
                return folder
    with contextlib.suppress(OSError):  # another user has taken that name
        os.mkdir(folder := f"/tmp/spooler-tmp-{os.getuid()}-{os.urandom(6).hex()}", 0o700)
        return folder
    return gone
