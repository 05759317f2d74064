"""What can be shown of ``spoolctl install`` and the units without a running systemd. The rest is in tests/system."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import write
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
    assert "systemd is not running" in idle.ctl("install", "--user", code=1).stderr


def test_personal_spool_that_the_shared_one_hides_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "SYSTEM_SPOOL", tmp_path / "system")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("SPOOL_DIR", raising=False)
    write(tmp_path / "spooler", {"state": {"ledger.sqlite": ""}})
    assert layout.hidden_spool(None) is None
    (tmp_path / "system").mkdir()
    assert (layout.hidden_spool(None), layout.hidden_spool("/named")) == (tmp_path / "spooler", None)
