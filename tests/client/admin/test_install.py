"""What can be shown of ``spoolctl install`` and the units without a running systemd. The rest is in tests/system."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import SPOOLCTL, write
from spooler.client.admin.install import unit_text
from spooler.model import layout


@pytest.mark.xdist_group("shared")
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda path: path.chmod(0o666), "others than root can write to"),
        (lambda path: path.chmod(0o600), "users cannot read"),
        (lambda path: os.chown(path, 61001, -1), "uid 61001 owns"),
    ],
)
def test_interpreter_that_users_cannot_run_or_can_modify_is_refused_with_a_recipe(public_python, spoil, fault):
    def refusal():
        check = "from spooler.client.admin import interpreter; interpreter.check()"
        return subprocess.run([public_python, "-c", check], capture_output=True, text=True, cwd="/").stderr

    assert refusal() == ""
    path = next(public_python.parent.parent.glob("lib/*/site-packages/tomli_w/py.typed"))
    try:
        spoil(path)
        said = refusal()
    finally:
        os.chown(path, 0, 0)
        path.chmod(0o644)
    assert f"{fault} {path}" in said
    assert "python3 -m venv /opt/spooler" in said


@pytest.mark.parametrize("for_user", [False, True])
def test_unit_names_this_interpreter_and_spool_and_has_nothing_that_leaks_into_jobs(for_user):
    lines = unit_text(Path("/data/my 100% $pool"), for_user).splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))
    assert unit["ExecStart"].startswith(f'"{sys.executable}" ')
    assert unit["ExecStart"].endswith(' -m spooler.daemon "/data/my 100%% $$pool"')
    assert (unit["Type"], unit["Restart"], "WatchdogSec" in unit, "ExecReload" in unit) == (
        "notify",
        "on-failure",
        True,
        True,
    )
    assert not [
        key for key in unit if key.startswith(("Private", "Protect", "NoNew", "Restrict", "SystemCall", "Capab"))
    ]
    assert not [key for key in unit if key.startswith(("IPAddress", "SocketBind"))]  # NIS needs the network


@pytest.mark.skipif(os.path.isdir("/run/systemd/system"), reason="needs a machine without systemd")
def test_daemon_tells_systemd_how_it_is_and_jobs_cannot(idle):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0spooler-test-{os.getpid()}")
        idle.env |= {"NOTIFY_SOCKET": f"@spooler-test-{os.getpid()}", "WATCHDOG_USEC": "200000"}

        def hear(fact):
            while fact not in systemd.recv(1000).decode().split("\n"):
                pass

        spool = idle.start()
        hear("READY=1")
        hear("WATCHDOG=1")
        os.kill(spool.pid(), signal.SIGHUP)
        hear("RELOADING=1")
        hear("READY=1")
        assert spool.stdout(spool.run("job.sh", "echo [$NOTIFY_SOCKET]")) == "[]\n"


def without_bus(spool, *command, has_systemd=True, lingers=True):
    """The command, run with a /run of its own in which no systemd and no bus answers."""
    lines = ["mount -t tmpfs none /run", "[ ! -d /var/lib/systemd ] || mount -t tmpfs none /var/lib/systemd"]
    lines += ["mkdir -p /run/systemd/system"] * has_systemd
    lines += ["mkdir /var/lib/systemd/linger", f"touch /var/lib/systemd/linger/{layout.own_name()}"] * lingers
    for name in ("XDG_RUNTIME_DIR", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "DBUS_SESSION_BUS_ADDRESS"):
        spool.env.pop(name, None)
    return ["unshare", "--mount", "sh", "-ec", "\n".join([*lines, 'exec "$@"']), "sh", *command]


needs_namespace = pytest.mark.skipif(
    not os.path.isdir("/var/lib/systemd")
    or not shutil.which("systemctl")
    or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0,
    reason="needs systemd's programs, and root for a mount namespace",
)


@needs_namespace
@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"has_systemd": False}, "systemd is not running"),
        ({"lingers": False}, "until root has run loginctl enable-linger"),
        ({}, "your own systemd does not answer (Failed to connect"),
    ],
    ids=["no systemd", "no lingering", "no answer"],
)
def test_personal_install_that_can_have_no_service_starts_the_daemon_and_says_what_to_expect(idle, machine, cause):
    def install(*more):
        command = without_bus(idle, SPOOLCTL, "--spool", idle.root, "install", "--user", *more, **machine)
        return subprocess.run(command, env=idle.env, capture_output=True, text=True, check=True).stderr

    install("--dry-run")
    assert (idle.pid(), os.listdir(idle.home)) == (None, [])
    said = install()
    assert cause in said
    assert "go on after you log out" in said
    assert "after a reboot" in said
    assert idle.stdout(idle.run("job.sh", "echo ran")) == "ran\n"
    assert (idle.home / ".local/bin/spoolctl").exists()
    assert not (idle.home / ".config").exists()
    first = idle.pid()
    install()
    assert idle.pid() not in (None, first)
    idle.end()
    subprocess.run(said.partition("@reboot ")[2], shell=True, env={"HOME": idle.home}, check=True)
    assert idle.pid()


@needs_namespace
def test_personal_service_with_no_bus_polls_its_limits(idle):
    idle.env["NOTIFY_SOCKET"] = str(idle.scratch / "notify")
    spool = idle.start(without_bus(idle, sys.executable, "-m", "spooler.daemon"))
    assert spool.stdout(spool.run("job.sh", "echo ran")) == "ran\n"
    spool.reload()
    assert spool.doctor()["means"].startswith("polling, since systemd cannot be asked for a cgroup: there is no bus")
    assert "dbus-user-session" in spool.doctor()["for more"]
    assert "\nKillMode=process\n" in unit_text(spool.root, for_user=True)


@needs_namespace
@pytest.mark.xdist_group("shared")
def test_shared_service_with_no_bus_says_what_to_install(shared):
    command = without_bus(shared, shared.python, "-I", "-m", "spooler.daemon", shared.root)
    env = shared.env | {"NOTIFY_SOCKET": str(shared.scratch / "notify")}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "there is no bus at /run/dbus/system_bus_socket; have root install D-Bus" in done.stderr


def test_personal_spool_that_the_shared_one_hides_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "SYSTEM_SPOOL", tmp_path / "system")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("SPOOL_DIR", raising=False)
    write(tmp_path / "spooler", {"state": {"ledger.sqlite": ""}})
    assert layout.hidden_spool(None) is None
    (tmp_path / "system").mkdir()
    assert (layout.hidden_spool(None), layout.hidden_spool("/named")) == (tmp_path / "spooler", None)
