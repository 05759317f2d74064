"""Who runs as whom, and who may see and do what."""

import json
import os
import pickle

import pytest

from harness import Gate, bundle, preforked_process_of, until
from lab import GROUPS, UIDS
from spooler.model.errors import SpoolError

pytestmark = pytest.mark.xdist_group("shared")


def test_first_contact_makes_a_private_pair_and_the_job_runs_as_its_owner(shared):
    alice = shared.start().user("alice")
    assert os.listdir(shared.layout.users) == []
    status = alice.final(
        alice.submit("--command", "id -u; id -G; grep -E '^(Uid|CapEff)' /proc/self/status; touch made")
    )
    assert alice.stdout(status).split() == ["61001", "61001", "62001", "Uid:", *["61001"] * 4, "CapEff:", "0" * 16]
    assert {(path.lstat().st_uid, path.lstat().st_gid) for path in (alice.home / "made", *alice.outbox.rglob("*"))} == {
        (61001, 61001)
    }
    assert [
        (path.stat().st_uid, path.stat().st_mode & 0o777) for path in (alice.inbox.parent, alice.inbox, alice.outbox)
    ] == [
        (0, 0o755),
        (61001, 0o700),
        (61001, 0o700),
    ]
    assert (
        shared.user("bob")
        .shell(f"ls {alice.outbox} || ls {shared.layout.state} || cat {shared.layout.ledger}")
        .returncode
    )


def test_drops_and_functions_get_their_owners_login(shared):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    alice.shell("echo 'export PROFILE_RAN_AS=$(id -u)' > .profile")
    assert alice.stdout(alice.run("job.sh", "echo $PROFILE_RAN_AS $HOME $USER")) == f"61001 {alice.home} alice\n"
    assert [user.result(user.run("call", bundle(os.getresuid))) for user in (alice, bob)] == [
        (61001,) * 3,
        (61002,) * 3,
    ]
    assert bob.ctl("result", "call").stdout == "(61002, 61002, 61002)\n"


def test_preforked_process_serves_only_its_owner_and_only_with_the_groups_that_they_have(shared):
    def look():
        return os.getpid(), os.getppid(), os.getresuid(), sorted(os.getgroups())

    def call(user, name):
        return user.result(user.run(name, bundle(look)))

    alice, bob = map(shared.start().user, ("alice", "bob"))
    preforked = preforked_process_of(launcher := call(alice, "first")[1])
    assert call(bob, "other")[2] == (61002,) * 3
    assert call(alice, "second") == (preforked, launcher, (61001,) * 3, [61001, 62001])
    preforked_process_of(launcher)
    shared.set_accounts(UIDS, GROUPS | {"lab": (62001, ["bob"])})
    shared.reload()
    assert call(alice, "third")[3] == [61001]


def test_allowed_group_gets_pairs_ahead_and_others_are_refused(shared):
    shared.configure(top='allowed_group = "lab"').start()
    assert sorted(os.listdir(shared.layout.users)) == ["alice", "bob"]
    dave = shared.user("dave")
    assert "dave is not in the group lab" in dave.ctl("submit", "--", "true", code=1).stderr
    shared.set_accounts(UIDS, GROUPS | {"lab": (62001, ["dave"])})
    shared.reload()
    assert dave.stdout(dave.run("job.sh", "id -G")) == "61004 62001\n"
    assert shared.user("bob").shell(f"echo true > {shared.user('bob').inbox}/job.sh").returncode == 0
    assert "bob is not in the group lab" in shared.user("bob").when("job.sh", reason_code="stuck")["reason"]


def test_nothing_runs_as_root(shared):
    assert "nothing runs as root" in shared.start().ctl("submit", "--", "true", code=1).stderr
    alice = shared.user("alice")
    alice.ask("enrol")
    (alice.inbox / "roots.sh").write_text("true")
    assert "belongs to uid 0" in alice.final("roots.sh")["reason"]


def test_everyone_sees_the_queue_but_not_what_the_jobs_are(shared):
    alice, bob, carol = map(shared.start().user, ("alice", "bob", "carol"))
    alice.run("secret.py", "raise ValueError('secret')")
    alice.when(alice.drop("secret.toml", 'command = "secret"\nretries = 1\nmem = "1G"'), reason_code="backoff")
    with alice.acting():
        (alice.inbox / "secret-folder").mkdir()
    alice.when("secret-folder", state="incomplete")
    shown = bob.ctl("status").stdout + json.dumps([bob.jobs(), bob.status(2), bob.ask("wait", id=1)])
    assert "secret" not in shown
    assert [(job["user"], job["request"]["mem"]) for job in bob.jobs()] == [("alice", None), ("alice", 1 << 30)]
    assert shown.splitlines()[1].split()[:4] == ["1", "alice", "-", "failed"]
    assert [job["name"] for job in carol.jobs()] == ["secret.py", "secret.toml", "secret-folder"]
    with pytest.raises(SpoolError, match="no job is named"):
        bob.status("secret.py")


def test_only_the_owner_and_admins_read_or_act_on_a_job(shared):
    alice, bob, carol = map(shared.start().user, ("alice", "bob", "carol"))
    alice.run("call", bundle(abs, -7))
    alice.pids(alice.drop("job.sh", "echo 5; sleep 600"))
    for what, fields in {
        "kill": {"jobs": ["2"], "grace": 0},
        "hold": {"jobs": ["2"]},
        "retry": {"jobs": ["1"], "failed": False, "limits": {}},
        "cleanable": {"jobs": ["1"], "states": [], "older_than": 0},
        "clean": {"jobs": [[1, alice.status(1)["ended"]]]},
        "release": {"jobs": ["2"]},
        "cancel": {"job": "2", "waiting_tasks": False},
        "tasks": {"id": 2, "start": 0, "most": 1, "states": []},
        "history": {"job": "2"},
    }.items():
        with pytest.raises(SpoolError, match="belongs to alice"):
            bob.ask(what, **fields)
    with pytest.raises(SpoolError, match="only an admin can read another user's files"):
        bob.ask("read", id=1, attempt=1, file="result", position=0)
    assert bob.ask("cleanable", jobs=[], states=[], older_than=0)["jobs"] == []
    assert bob.run("after.sh", "#SPOOL --after 1\ntrue")["reason"] == "after: job 1 is another user's"
    assert "job 2 belongs to alice" in bob.ctl("logs", 2, code=1).stderr
    assert carol.ctl("logs", 2).stdout == "5\n"
    assert "unpickling could run their code" in shared.ctl("result", 1, code=1).stderr
    assert pickle.loads(carol.ctl("result", "--raw", 1, text=False, errors=None).stdout) == 7
    carol.kill(2)
    assert alice.final(2)["state"] == "cancelled"
    assert "deleted 3 job folders" in shared.ctl("clean", "--yes").stdout


def test_only_admins_pause_or_stop(shared):
    alice, carol = map(shared.start().user, ("alice", "carol"))
    for what in ("pause", "resume", "stop"):
        with pytest.raises(SpoolError, match=f"only an admin can {what}"):
            alice.ask(what, reason="")
    alice.run("first.sh", "true")
    carol.ask("pause", reason="")
    alice.when(alice.drop("second.sh", "true"), reason_code="paused")
    carol.ctl("stop")
    assert "only root can start" in carol.ctl("start", code=1).stderr
    assert "no inbox there yet" in shared.user("dave").ctl("submit", "--", "true", code=1).stderr
    ticket = alice.ctl("submit", "--", "true").stdout.strip()
    assert [job["name"] for job in json.loads(alice.ctl("status", "--json").stdout)] == [
        "first.sh",
        "second.sh",
        "true",
    ]
    shared.start().ask("resume")
    assert alice.final(ticket)["state"] == "completed"


def test_jobs_outlive_the_daemon_and_their_owners_account(shared):
    alice, gate = shared.configure(cpus=1).start().user("alice"), Gate(shared.scratch / "gate")
    alice.pids(alice.drop("a.sh", f"echo 1; {gate.wait}; exit 3"))
    alice.when(alice.drop("b.sh", "true"), state="queued")
    shared.crash()
    shared.set_accounts({"bob": UIDS["bob"]}, {"wardens": (62002, [])})
    gate.open()
    assert shared.start().final(1)["exit_code"] == 3
    shared.when(2, reason="there is no account called alice any more")
    shared.set_accounts(UIDS | {"alice": 61999}, GROUPS)
    shared.reload()
    assert "alice is now uid 61999" in until(lambda: (r := shared.status(2)["reason"]).startswith("/") and r)
    shared.set_accounts(UIDS, GROUPS)
    shared.reload()
    assert alice.final(2)["state"] == "completed"


def test_newcomer_goes_ahead_of_a_long_queue_and_use_lasts_through_a_restart(shared):
    alice, bob = map(shared.configure(cpus=1).start().user, ("alice", "bob"))
    gate = Gate(shared.scratch / "gate")
    names = [alice.drop(f"{number}.sh", f"#SPOOL --priority 100\n{gate.wait}") for number in range(30)]
    alice.when(names[-1], state="queued")
    bob.when(bob.drop("first.sh", "#SPOOL --priority -100\ntrue"), state="queued")
    shared.end()
    shared.start()
    rows = [line.split() for line in bob.ctl("status", "--users").stdout.splitlines()]
    assert [row[:4] + row[-1:] for row in rows[1:]] == [["bob", "0", "1", "0", "0%"], ["alice", "1", "29", "1", "100%"]]
    gate.open()
    assert bob.final("first.sh")["ended"] <= alice.final(2)["started"]


def test_caps_and_default_and_largest_limits(shared):
    limits = (
        '[users]\ncpus = 1\nqueued = 2\ndefault_mem = "100M"\nmax_mem = "1G"\nmax_time = "1d"\n[users.bob]\ncpus = 2'
    )
    alice, bob = map(shared.configure(cpus=4, rest=limits).start().user, ("alice", "bob"))
    status = alice.when(alice.drop("a.sh", "sleep 600"), state="running")
    assert (status["request"]["mem"], status["request"]["time"]) == (100 << 20, 86400)
    for flags, reason in (
        ("--cpus 2", "asks for 2 CPUs, and its owner's cap is 1 CPU"),
        ("--mem 2G", "asks for 2G of memory, and a job may have 1G"),
        ("--grace 2d", "asks for a grace of 2d, and a job may have 10m"),
        ("--time 2d", "asks for 2d, and a job may have 1d"),
    ):
        assert alice.run("big.sh", f"#SPOOL {flags}\ntrue")["reason"] == reason
    for name in ("b.sh", "c.sh", "d.sh"):
        alice.drop(name, "true")
    assert alice.final("d.sh")["reason"] == "alice may have 2 jobs queued at a time"
    alice.when("c.sh", reason="waiting at its owner's cap of 1 CPU")
    assert bob.run("wide.sh", "#SPOOL --cpus 2\ntrue")["state"] == "completed"


def test_shared_spool_needs_root_and_a_path_that_only_root_can_change(shared):
    assert "only root can run" in shared.user("alice").ctl("daemon", code=1).stderr
    shared.scratch.chmod(0o777)
    assert f"others than root can change {shared.scratch}" in shared.ctl("daemon", code=1).stderr
    shared.scratch.chmod(0o755)
    shared.start().layout.settings.write_text("shared = false")
    shared.reload()
    assert "shared cannot change" in shared.log("err.log")
    shared.end()
    assert "has been a shared spool" in shared.ctl("daemon", code=1).stderr


def test_python_sweep_runs_as_its_owner_and_others_see_only_its_counts(shared):
    alice, bob, carol = map(shared.start().user, ("alice", "bob", "carol"))
    code = "import os, spooler; print(spooler.Spool().sweep(lambda x: os.getuid(), x=['secret']).result())"
    done = alice.shell(f'SPOOL_DIR={shared.root} {os.path.dirname(shared.spoolctl)}/python -c "{code}"')
    assert done.stdout == f"[({{'x': 'secret'}}, {alice.uid})]\n", done.stderr
    alice.run("grid.toml", 'command = "echo {x}"\nparam = "x=secret"')
    shown = bob.ctl("status", "--json", 1, 2, "2.0").stdout
    assert "secret" not in shown and json.loads(shown)[1]["tasks"] == {"completed": 1}
    with pytest.raises(SpoolError, match="belongs to alice"):
        bob.tasks(2)
    assert "0,secret,completed,secret," in carol.ctl("result", 2).stdout
    assert "could run their code" in carol.ctl("result", 1, code=1).stderr
