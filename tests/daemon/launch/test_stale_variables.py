"""Variables that point at something which ended with the submitter's login."""

import os
import socket
from pathlib import Path


def environment_of(spool, *words, env):
    job = spool.final(spool.submit(*words, "env", "-0", env=env))
    return dict(item.split("=", 1) for item in spool.stdout(job).split("\0") if item)


def login_in(folder):
    return {
        "XDG_RUNTIME_DIR": str(folder),
        "WAYLAND_DISPLAY": "wayland-0",
        "SSH_AUTH_SOCK": f"{folder}/there",
        "SSH_AGENT_PID": "1",
        "KRB5CCNAME": f"FILE:{folder}/there",
        "DBUS_SESSION_BUS_ADDRESS": f"unix:path={folder}/there,guid=0",
        "XAUTHORITY": f"{folder}/there",
    }


def test_what_is_gone_is_unset_and_what_exists_stays(spool, tmp_path):
    login = login_in(tmp_path / "login")
    assert environment_of(spool, env=login).keys().isdisjoint(login)
    (tmp_path / "login").mkdir()
    (tmp_path / "login/there").touch()
    assert login.items() <= environment_of(spool, env=login).items()


def test_what_was_given_or_cannot_be_looked_at_stays(spool):
    given = {"TMPDIR": "/gone/tmp", "SSH_AUTH_SOCK": "/gone/agent"}
    others = {"KRB5CCNAME": "KEYRING:persistent:1000", "DISPLAY": "desk.invalid:0", "TMP": "relative"}
    found = environment_of(spool, *(f"--env={name}={value}" for name, value in given.items()), env=others)
    assert (given | others).items() <= found.items()


def test_forwarded_display_and_abstract_bus_last_as_long_as_their_sockets(spool):
    with socket.create_server(("127.0.0.1", 0)) as display, socket.socket(socket.AF_UNIX) as bus:
        bus.bind(f"\0spooler-test-{os.getpid()}")
        login = {
            "DISPLAY": f"localhost:{display.getsockname()[1] - 6000}.0",
            "DBUS_SESSION_BUS_ADDRESS": f"unix:abstract=spooler-test-{os.getpid()}",
        }
        assert login.items() <= environment_of(spool, env=login).items()
    assert environment_of(spool, env=login).keys().isdisjoint(login)


def test_temporary_folder_that_went_while_the_job_waited_is_made_again(spool, tmp_path):
    (folder := tmp_path / "tmp").mkdir()
    spool.ask("pause", reason="")
    job = spool.submit("mktemp", env={"TMPDIR": str(folder)})
    folder.rmdir()
    spool.ask("resume")
    assert Path(spool.stdout(spool.final(job)).strip()).parent == folder


def test_each_call_of_a_warm_launcher_looks_again(executor, tmp_path, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(agent := tmp_path / "agent"))
    for is_there in (True, False, True):
        agent.touch() if is_there else agent.unlink()
        assert executor.submit(os.getenv, "SSH_AUTH_SOCK").result() == (str(agent) if is_there else None)


def test_look_has_the_owners_rights(shared):
    alice, bob = shared.start().user("alice"), shared.user("bob")
    (bob.home / "there").touch()
    found = environment_of(alice, env={"TMPDIR": str(bob.home), "SSH_AUTH_SOCK": f"{bob.home}/there"})
    folder = Path(found["TMPDIR"])
    owner, mode = folder.stat().st_uid, folder.stat().st_mode & 0o777
    folder.rmdir()
    assert (owner, mode, found.get("SSH_AUTH_SOCK")) == (alice.uid, 0o700, None)
