"""Plans the steps of ``spoolctl install`` and ``uninstall``. Each step can be repeated."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import spooler
from spooler.client.admin import daemon_control, interpreter
from spooler.model import daemon_python, durable
from spooler.model.errors import SpoolError
from spooler.model.layout import (
    SYSTEM_SPOOL,
    Layout,
    check_only_root_can_change,
    find_spool,
    has_systemd,
    lingers,
    own_name,
    personal_spool,
    systemd_bus,
)
from spooler.model.settings import read_settings

_SETTINGS = """\
# See docs/reference/settings.md. "spoolctl reload" makes the daemon read this again.
shared = true
# admin_group = "sudo"
# allowed_group = "lab"
"""
_MANAGER_STARTS_WITHIN = 15.0


@dataclass(frozen=True)
class Step:
    """One step of the installation: the words that describe it, and the function that carries it out."""

    text: str
    run: Callable[[], object]


def plan(spool: str | None, for_user: bool, warn: Callable[[str], None]) -> Iterator[Step]:
    """Returns the steps that are needed. It changes nothing, and raises if the installation could not work.

    Run each step before asking for the next, since a personal spool's last steps depend on how an earlier one went.
    """
    if not daemon_python.is_new_enough():
        raise daemon_python.refusal(not for_user, *(["--spool", spool] if spool else []), "install", "--user")
    if not for_user:
        interpreter.check()
        if not has_systemd():
            raise SpoolError("systemd is not running on this machine; start the daemon with spoolctl start")
    default = personal_spool() if for_user else SYSTEM_SPOOL
    layout = find_spool(spool or str(default))
    if not str(layout.root).isprintable() or re.search(r'["\\]', str(layout.root)):
        raise SpoolError(f"systemd cannot be given the path {layout.root}; choose one with no quote or backslash")
    steps = [*_spool_steps(layout, for_user), *_link(default, layout.root, replace=False)]
    steps += _link(_program_link(for_user), _own_program(), replace=True)
    return itertools.chain(steps, _personal_steps(layout, warn) if for_user else _service_steps(layout, for_user))


def plan_removal(spool: str | None, for_user: bool) -> tuple[list[Step], Layout]:
    """Returns the steps that undo ``plan`` but for the spool, and the spool that they leave."""
    layout = find_spool(spool or str(personal_spool() if for_user else SYSTEM_SPOOL))
    manager, unit, link = _manager(for_user), _unit_file(for_user), _program_link(for_user)
    steps = []
    if unit.exists():
        if f"RequiresMountsFor={_quoted(layout.root)}" not in unit.read_text().split("\n"):
            raise SpoolError(f"{unit} is not the service of {layout.root}; name its spool with --spool")
        steps.append(_systemctl_step(manager, "disable", "--now", daemon_control.UNIT))
        steps += [Step(f"delete {unit}", unit.unlink), _systemctl_step(manager, "daemon-reload")]
    if os.path.exists(layout.service):
        steps.append(Step(f"delete {layout.service}", layout.service.unlink))
    if link.is_symlink() and os.path.realpath(link) == os.path.realpath(_own_program()):
        steps.append(Step(f"delete the link {link}", link.unlink))
    return steps, layout


def _manager(for_user: bool) -> str:
    return "--user" if for_user else "--system"


def _unit_file(for_user: bool) -> Path:
    settings_home = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    return (settings_home / "systemd/user" if for_user else Path("/etc/systemd/system")) / daemon_control.UNIT


def _program_link(for_user: bool) -> Path:
    return Path("~/.local/bin/spoolctl").expanduser() if for_user else Path("/usr/local/bin/spoolctl")


def _own_program() -> Path:
    return Path(sys.executable).with_name("spoolctl")


def _spool_steps(layout: Layout, for_user: bool) -> Iterator[Step]:
    if not for_user:
        check_only_root_can_change(layout.root)
    if not layout.root.is_dir():
        yield Step(f"create the spool {layout.root}", lambda: durable.make_folder(layout.root))
    if not for_user and not layout.settings.exists() and not layout.ledger.exists():
        yield Step(f"write {layout.settings}", lambda: durable.replace(layout.settings, _SETTINGS.encode()))
    elif read_settings(layout.settings).shared == for_user:
        problem = "is a shared spool" if for_user else "is a personal spool, whose settings lack shared = true"
        raise SpoolError(f"{layout.root} {problem}; name another with --spool")


def _link(link: Path, target: Path, replace: bool) -> Iterator[Step]:
    """Yields the step that makes a symbolic link, unless it is there. ``replace`` allows replacing another link."""

    def make() -> None:
        durable.make_folder(link.parent)
        if link.is_dir() and not link.is_symlink():
            link.rmdir()
        else:
            link.unlink(missing_ok=True)
        link.symlink_to(target)

    if os.path.realpath(link) == os.path.realpath(target):
        return
    is_empty = link.is_dir() and not os.listdir(link)
    if link.exists() and not is_empty and not (replace and link.is_symlink()):
        raise SpoolError(f"{link} is in the way of a link to {target}; move it, and install again")
    yield Step(f"link {link} to {target}", make)


def _personal_steps(layout: Layout, warn: Callable[[str], None]) -> Iterator[Step]:
    """Yields the steps of a service under the user's own systemd, or if that cannot keep one, of a plain start."""
    obstacle = None

    def linger() -> None:
        nonlocal obstacle
        obstacle = _enable_linger() or _why_no_manager(_MANAGER_STARTS_WITHIN)

    if not has_systemd():
        obstacle = "systemd is not running on this machine"
    elif lingers(own_name()):
        obstacle = _why_no_manager(0)
    else:
        yield Step("run loginctl enable-linger, or jobs would end at logout", linger)
    if obstacle:
        yield Step("restart the daemon without systemd; running jobs go on", lambda: _restart_by_hand(layout))
        for line in _without_service(layout, obstacle):
            warn(line)
        return
    yield from _service_steps(layout, for_user=True)
    if lingers(own_name()) and not os.path.exists(systemd_bus(os.geteuid())):
        warn("your systemd has no bus, so jobs get no cgroups, and their limits are polled; see spoolctl doctor")


def _why_no_manager(patience: float) -> str | None:
    """Waits for the user's own systemd to answer, and says why if it does not."""
    deadline = time.monotonic() + patience
    while complaint := daemon_control.systemctl("--user", "show", "--property=Version"):
        if time.monotonic() >= deadline:
            return f"your own systemd does not answer ({complaint})"
        time.sleep(0.1)
    return None


def _restart_by_hand(layout: Layout) -> None:
    daemon_control.stop(layout)
    layout.service.unlink(missing_ok=True)  # or a start would go through systemd
    daemon_control.start(layout)


def _without_service(layout: Layout, obstacle: str) -> list[str]:
    """What the user must know about a daemon that is no service."""
    start = shlex.join([str(_own_program()), "--spool", str(layout.root), "start"]).replace("%", r"\%")
    unless = ", unless logind.conf has KillUserProcesses=yes" if has_systemd() else ""
    return [
        f"the daemon is not a service, since {obstacle}",
        f"the daemon and its jobs go on after you log out{unless}",
        "after a reboot or a crash of the daemon, queued jobs wait for your next submit or spoolctl start",
        f"to start it at boot, add this line with crontab -e: @reboot {start}",
    ]


def _service_steps(layout: Layout, for_user: bool) -> Iterator[Step]:
    manager, unit = _manager(for_user), _unit_file(for_user)
    text = unit_text(layout.root, for_user).encode()

    def write() -> None:
        durable.make_folder(unit.parent)
        durable.replace(unit, text)

    def restart() -> None:
        daemon_control.stop(layout)  # also one that was started by hand
        durable.make_folder(layout.state, 0o700)
        durable.replace(layout.service, manager.encode())
        if complaint := daemon_control.systemctl(manager, "restart", daemon_control.UNIT):
            raise SpoolError(f"the service did not start: {complaint}")

    if not unit.exists() or unit.read_bytes() != text:
        yield Step(f"write {unit}", write)
    yield _systemctl_step(manager, "daemon-reload")
    yield _systemctl_step(manager, "enable", daemon_control.UNIT)
    yield Step(f"run systemctl {manager} restart {daemon_control.UNIT}; running jobs go on", restart)


def _systemctl_step(*words: str) -> Step:
    def run() -> None:
        if complaint := daemon_control.systemctl(*words):
            raise SpoolError(complaint)

    return Step(f"run systemctl {' '.join(words)}", run)


def _enable_linger() -> str | None:
    """Has the user's own systemd run from boot on, and says why if that is refused."""
    loginctl = shutil.which("loginctl")
    command = [
        loginctl or "",
        "--no-ask-password",
        "enable-linger",
        own_name(),
    ]  # after su, there is no session to go by
    if loginctl and not subprocess.run(command, capture_output=True).returncode:
        return None
    return f"one would end at logout until root has run loginctl enable-linger {own_name()}; install again after that"


def _quoted(path: Path | str) -> str:
    return f'"{path}"'.replace("%", "%%")


def unit_text(spool: Path, for_user: bool) -> str:
    """Returns the systemd unit that is shipped, with this interpreter and this spool filled in."""
    package = Path(spooler.__file__).parent
    folder = next(folder for folder in (package / "systemd", package.parent / "systemd") if folder.is_dir())
    text = (folder / ("spooler-user.service" if for_user else "spooler.service")).read_text()
    python, root = _quoted(sys.executable), _quoted(spool)
    isolation = "-P" if for_user else "-I"  # a user's packages may be in their own site folder
    lines = {"ExecStart": f"{python} {isolation} -X utf8 -m spooler.daemon {root.replace('$', '$$')}"}
    lines["RequiresMountsFor"] = root
    return re.sub(rf"(?m)^({'|'.join(lines)})=.*", lambda match: f"{match[1]}={lines[match[1]]}", text)
