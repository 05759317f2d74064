"""Interactive jobs and ``exec`` with real uids."""

import contextlib
import os
import socket

import pytest

from gpu_lab import give_device_nodes
from harness import needs_cgroups, until
from nvml import Driver
from spooler.executor.system import abstract_sockets, launcher_socket
from spooler.model.target import Key
from terminal import Terminal

pytestmark = pytest.mark.xdist_group("shared")


def test_session_is_its_owners_and_outlives_the_daemon(shared):
    alice = shared.start().user("alice")
    alice.env["SHELL"] = "/bin/bash"
    with Terminal(alice, "run") as terminal:
        terminal.press("kept=42; echo $(id -u) $(stat -c %u $(tty)) $(id -G)\r")
        terminal.shows("61001 61001 61001 62001")
        terminal.hang_up()
    shared.crash()
    shared.start()
    for other in (shared.user("bob"), shared.user("carol"), shared):  # a user, an admin and root
        for command in ("attach", "exec"):
            assert "is alice's, and only its owner can" in other.ctl(command, 1, code=1).stderr
    assert "interactive" not in shared.user("bob").status(1)
    assert alice.ctl("exec", 1, "id", "-u").stdout == "61001\n"
    with Terminal(alice, "attach") as terminal:
        terminal.press("echo still$kept; exit\r")
        assert "still42" in terminal.ended()
    assert alice.final(1)["state"] == "completed"
    assert alice.ctl("run", "--", "rev", input="abc\n").stdout == "cba\n"


def test_ctrl_c_while_the_daemon_is_down_leaves_nothing_to_run_later(shared):
    alice = shared.start().user("alice")
    alice.ctl("run", "--", "true")
    shared.end()
    with Terminal(alice, "run", "--", "true") as terminal:
        terminal.shows("not accepted yet")
        terminal.press("\x03")
        assert "nothing was queued" in terminal.ended()
    assert not list(alice.inbox.glob("*/job.toml"))


def test_launcher_serves_no_other_user_and_a_client_trusts_no_other_users_socket(shared):
    alice, bob = shared.start().user("alice"), shared.user("bob")
    alice.submit("--", "sleep", 600)
    prefix = shared.layout.launcher_socket_prefix(Key(1), 1)
    (name,) = until(lambda: abstract_sockets.names_with(prefix))
    with contextlib.ExitStack() as stack, open(os.devnull) as nothing:
        with bob.acting():
            client, *others = (
                stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) for _ in "1234567"
            )
            client.connect(f"\0{name}")
            for other in others:
                other.bind(f"\0{abstract_sockets.new_name(prefix)}")
                other.listen()
        with contextlib.suppress(BrokenPipeError):
            launcher_socket.send(client, "exec", [nothing.fileno()] * 3, argv=["true"], env={}, has_terminal=False)
        assert launcher_socket.receive(client) is None
        assert alice.ctl("exec", 1, "id", "-u").stdout == "61001\n"


@needs_cgroups
def test_exec_and_run_have_the_jobs_card_and_no_other(shared, nvml_library):
    shared.env |= {"LD_LIBRARY_PATH": str(nvml_library), "NVML_STAND_IN": str(Driver(shared.scratch / "driver").path)}
    give_device_nodes(shared)
    alice = shared.configure(cpus=8).start().user("alice")
    probe = "echo [$CUDA_VISIBLE_DEVICES] $(for n in 0 1 7; do head -c1 /dev/nvidia$n >/dev/null && echo $n; done)"
    alice.when(alice.submit("--gpus", 1, "--", "sleep", 600), state="running")
    assert alice.ctl("exec", 1, "sh", "-c", probe).stdout == "[0] 1\n"
    assert alice.ctl("run", "--gpus", 1, "--command", probe).stdout == "[0] 0\n"
    assert alice.ctl("run", "--command", probe).stdout == "[]\n"
