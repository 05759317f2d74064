"""What the other system tests take for granted."""

import pytest


def test_guest_has_systemd_and_cgroup_v2_and_no_network(guest):
    assert guest.run("cat /proc/1/comm; stat -fc %T /sys/fs/cgroup; ls /sys/class/net").stdout.split() == [
        "systemd",
        "cgroup2fs",
        "lo",
    ]


def test_command_runs_in_a_login_session_that_its_background_outlives(guest):
    done = guest.run("systemctl --user is-active default.target; cat /proc/self/cgroup; sleep 600 & echo $!", "alice")
    state, cgroup, pid = done.stdout.split()
    assert state == "active"
    assert "/session-" in cgroup
    assert guest.run(f"ps -o user= {pid} && kill {pid}").stdout == "alice\n"


def test_failure_and_timeout_bring_their_output(guest):
    done = guest.run("echo out; echo err >&2; exit 3", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (3, "out\n", "err\n")
    with pytest.raises(AssertionError, match=r"(?s)exit code 1.*42"):
        guest.run("echo $((6 * 7)); false")
    with pytest.raises(AssertionError, match="not done in 1s"):
        guest.until("false", timeout=1)
    assert guest.until("echo >>tries; wc -l <tries; [ $(wc -l <tries) = 3 ] && rm tries", "bob").stdout == "3\n"


def test_power_off_keeps_what_was_synced_and_loses_the_rest(guest):
    guest.run("echo kept >synced; sync; echo lost >unsynced")
    guest.power_off()
    guest.boot()
    assert guest.run("cat synced unsynced; rm -f synced unsynced").stdout == "kept\n"
