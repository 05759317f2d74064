"""Who may change which job of a shared spool, and by how much."""

import os
import signal

import psutil
import pytest

from spooler.model.status import seconds_of

pytestmark = pytest.mark.xdist_group("shared")

SLEEP = "echo $$; exec sleep 600"


def running(user, *options):
    job = user.submit(*options, "--command", SLEEP)
    return job, user.pids(job)[0]


def test_only_the_owner_and_admins_update_a_job_and_caps_hold(shared):
    shared.configure(rest="[users]\ncpus = 1").start().ask("pause", reason="")
    alice, bob, carol = map(shared.user, ("alice", "bob", "carol"))
    job = alice.submit("--name", "secret", "--", "true")
    assert "belongs to alice" in bob.ctl("update", job, "--priority", 1, code=1).stderr
    assert "belongs to alice" in bob.ctl("update", "--user", "alice", "--priority", 1, code=1).stderr
    for user in (alice, carol):
        assert "its owner's cap is 1 CPU" in user.ctl("update", job, "--cpus", 2, code=1).stderr
    carol.ctl("hold", job)
    alice.ctl("update", job, "--priority", 7)
    carol.ctl("update", job, "--name", "renamed")
    alice.when(job, state="held", locked_by="carol", priority=7)
    assert [path.lstat().st_uid for path in sorted(alice.outbox.glob("[a-z]*"))] == [alice.uid] * 2
    assert (alice.outbox / "renamed/status.json").stat().st_uid == alice.uid
    assert "updated    by carol" in alice.ctl("status", job).stdout
    assert not {"secret", "renamed"} & set(map(str, bob.status(job).values()))


def test_only_an_admin_extends_a_job_past_max_time_and_that_outlasts_the_ledger(shared):
    shared.configure(rest='[users]\nmax_time = "2h"').start()
    alice, carol = map(shared.user, ("alice", "carol"))
    job, _ = running(alice, "--time", "1h")
    alice.ctl("update", job, "--time", "+1h")
    assert "a job may have 2h, and only an admin" in alice.ctl("update", job, "--time", "+1m", code=1).stderr
    assert alice.ctl("update", job, "--time", "none").stdout.endswith("time stays 2h\n")
    carol.ctl("update", job, "--time", "10h")
    alice.ctl("update", job, "--time", "-1h")
    shared.end()
    shared.layout.ledger.unlink()
    assert shared.start().when(job, state="running")["request"]["time"] == 9 * 3600


def test_job_that_an_admin_extended_can_be_updated_when_it_waits_again_but_not_to_more_time(shared):
    shared.configure(top='retry_backoff = "9m"', rest='[users]\nmax_time = "2h"').start()
    alice, carol = map(shared.user, ("alice", "carol"))
    job, pid = running(alice, "--retries", 1)
    carol.ctl("update", job, "--time", "10h")
    os.kill(pid, signal.SIGKILL)
    alice.when(job, reason_code="backoff")
    assert alice.ctl("update", job, "--mem", "200M").stdout.endswith(": mem from none to 200M\n")
    alice.ctl("update", job, "--time", "-1h")
    assert "a job may have 2h" in alice.ctl("update", job, "--time", "+1m", code=1).stderr
    assert alice.status(job)["request"]["time"] == 9 * 3600


def test_only_an_admin_sets_a_window_or_extends_a_job_into_it(shared):
    alice, carol = map(shared.start().user, ("alice", "carol"))
    job, _ = running(alice, "--time", "10m")
    assert "only an admin" in alice.ctl("pause", "--at", "+1h", code=1).stderr
    carol.ctl("pause", "--at", "+1h")
    assert "maintenance from" in alice.ctl("status").stdout
    alice.ctl("update", job, "--time", "30m")
    assert "would run into the maintenance" in alice.ctl("update", job, "--time", "2h", code=1).stderr
    assert "may run into the maintenance" in carol.ctl("update", job, "--time", "2h").stderr
    assert f"job {job} (echo) of alice reaches its time limit" in carol.ctl("pause", "--at", "+1h").stdout


def test_kill_timer_follows_an_extension_and_ends_a_job_whose_launcher_is_stopped(shared):
    alice = shared.start().user("alice")
    job, pid = running(alice, "--time", "3s", "--grace", 0)
    alice.ask("update", jobs=[str(job)], options={"time": "+6s"})
    os.kill(psutil.Process(pid).ppid(), signal.SIGSTOP)
    ended = alice.final(job)
    assert (ended["state"], ended["signal"]) == ("timeout", signal.SIGKILL)
    assert seconds_of(ended["ended"]) - seconds_of(ended["started"]) >= 9


def test_limit_cut_to_far_less_than_the_job_has_run_leaves_it_its_grace(shared):
    alice = shared.start().user("alice")
    job = alice.submit("--grace", "1s", "--command", "trap 'sleep 0.2; echo saved; exit' TERM; sleep 600 & wait")
    # Once this one has run its time, a timer that counted from the first job's start would be overdue.
    assert alice.final(running(alice, "--time", "7s")[0])["state"] == "timeout"
    alice.ctl("update", job, "--time", "1ms")
    assert (alice.final(job)["state"], alice.stdout(job)) == ("timeout", "saved\n")
