"""What an admin of a shared spool can do, and what users cannot undo."""

import json
import os
import subprocess

import pytest

from harness import Gate, bundle, until
from lab import GROUPS, UIDS, shared_spool
from spooler.model.errors import SpoolError

pytestmark = pytest.mark.xdist_group("shared")


def queue(user, *names, text="true"):
    return [user.when(user.drop(name, text), state="queued")["id"] for name in names]


def states(spool):
    return [job["state"] for job in spool.jobs()]


def test_selectors_reach_another_users_jobs_only_for_an_admin_who_names_that_user(shared):
    alice, bob, carol = map(shared.start().user, ("alice", "bob", "carol"))
    shared.ask("pause", reason="")
    queue(alice, "secret.sh", "more.sh"), queue(bob, "b.sh"), queue(carol, "c.sh")
    assert json.loads(bob.ctl("status", "--json", "--name", "secret*").stdout) == []
    assert [job["id"] for job in json.loads(bob.ctl("status", "--json", "--user", "alice").stdout)] == [1, 2]
    assert "belongs to alice" in bob.ctl("kill", "--user", "alice", "--yes", code=1).stderr
    carol.ctl("kill", "--state", "queued", "--yes")
    assert states(shared) == ["queued", "queued", "queued", "cancelled"]
    assert "Kill 2 jobs of alice (2 queued)?" in carol.ctl("kill", "--user", "alice", input="y\n").stdout
    assert states(shared) == ["cancelled", "cancelled", "queued", "cancelled"]
    assert "only an admin" in bob.ctl("clean", "--user", "alice", "--yes", code=1).stderr
    assert "deleted 2 job folders" in carol.ctl("clean", "--user", "alice", "--yes").stdout


def test_user_cannot_undo_an_admins_hold_or_kill(shared):
    alice, carol = map(shared.start().user, ("alice", "carol"))
    alice.when(alice.drop("running.sh", "sleep 600"), state="running")
    shared.ask("pause", reason="")
    queue(alice, "held.sh", "own-hold.sh")
    queue(alice, "sweep.sh", text="#SPOOL --array 0-2\ntrue")
    alice.ask("hold", jobs=["3"])
    carol.kill(1, grace=0)
    carol.ask("hold", jobs=["2", "3", "4"])
    alice.final(1)
    shared.crash()
    shared.start()

    def retry(user, job):
        return user.ask("retry", jobs=[job], failed=False, limits={})

    for job in ("2", "3", "4", "4.1"):
        alice.ask("hold", jobs=[job])
        with pytest.raises(SpoolError, match="was held or killed by carol, so only an admin can release it"):
            alice.ask("release", jobs=[job])
    assert "only an admin" in alice.ctl("release", "--mine", code=1).stderr
    alice.kill(2, "4.1")
    for job in ("1", "2", "4.1"):
        with pytest.raises(SpoolError, match="only an admin can retry it"):
            retry(alice, job)
    assert states(shared) == ["cancelled", "cancelled", "held", "held"]
    assert alice.status(4)["reason"] == "held until an admin releases it"
    assert "by carol; only an admin can" in alice.ctl("status", 1).stdout
    retry(carol, "2")
    carol.ask("release", jobs=["3"])
    shared.ask("resume")
    assert [alice.final(job)["state"] for job in (2, 3)] == ["completed"] * 2
    assert retry(alice, "2")["jobs"][0]["attempt"] == 2


def test_owner_of_a_renamed_account_finds_and_kills_their_jobs(shared):
    alice = shared.configure(cpus=1).start().user("alice")
    alice.pids(alice.drop("run.sh", "echo 5; sleep 600"))
    queue(alice, "wait.sh")
    others = {name: uid for name, uid in UIDS.items() if name != "alice"}
    shared.set_accounts(others | {"alicia": UIDS["alice"]}, GROUPS)
    shared.reload()
    for _ in ("before a restart", "after it"):
        mine = json.loads(alice.ctl("status", "--json", "--mine").stdout)
        assert [job["name"] for job in mine] == ["run.sh", "wait.sh"]
        assert alice.ctl("logs", "run.sh").stdout == "5\n"
        shared.end()
        shared.start()
    alice.ctl("kill", "wait.sh")
    alice.ctl("kill", "--mine", "--yes")
    assert [shared.final(job)["state"] for job in (1, 2)] == ["cancelled"] * 2
    assert shared.final(alice.submit("--command", "true"))["user"] == "alicia"
    assert "deleted 3 job folders" in alice.ctl("clean", "--yes").stdout


def test_user_with_a_larger_weight_goes_first_after_the_same_use(shared):
    alice, bob = map(shared.configure(cpus=2, rest="[users.bob]\nweight = 30").start().user, ("alice", "bob"))
    both, blocker = Gate(shared.scratch / "both"), Gate(shared.scratch / "blocker")
    bob.when(bob.drop("use.sh", both.wait), state="running")
    alice.when(alice.drop("use.sh", both.wait), state="running")
    queue(shared.user("dave"), "block.sh", text=f"#SPOOL --cpus 2\n{blocker.wait}")
    first, second = (queue(user, "next.sh", text="#SPOOL --cpus 2\ntrue")[0] for user in (alice, bob))
    until(lambda: len(use := [u["use"] for u in shared.ask("users")["users"] if u["use"] > 0.3]) == 2 and use)
    both.open(), blocker.open()
    assert shared.final(second)["ended"] <= shared.final(first)["started"]
    assert "WEIGHT" in alice.ctl("status", "--users").stdout


def test_clean_deletes_a_deep_tree_and_names_and_passes_over_what_it_cannot_delete(shared):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    nest = "import os\nfor _ in range(1500): os.mkdir('deeper'); os.chdir('deeper')"
    assert alice.run("deep.py", nest)["state"] == "completed"
    stuck = alice.folder(alice.run("stuck.sh", "true")) / "roots"
    stuck.mkdir()
    (stuck / "file").touch()
    bob.run("plain.sh", "true")
    done = shared.ctl("clean", "--yes", code=1)
    assert "deleted 2 job folders" in done.stdout
    (left,) = alice.boxes.trash.iterdir()
    assert f"cannot delete all of {left}: file: Permission denied" in done.stderr
    assert os.listdir(bob.boxes.trash) == []


def test_old_jobs_go_only_for_users_with_keep_for_and_the_disk_report_shows_who_has_what(shared):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    for user in (alice, bob):
        user.run("big.sh", "head -c 3000000 /dev/urandom > data")
    alice.run("needed.sh", "true")
    alice.when(alice.drop("held.sh", "#SPOOL --hold --after 3\ntrue"), state="held")

    def report(user):
        return [line.split()[:3] for line in user.ctl("status", "--disk").stdout.splitlines()[1:]]

    assert report(shared) == [["alice", "2", "2.9M"], ["bob", "1", "2.9M"]]
    assert report(bob) == [["bob", "1", "2.9M"]]
    ended = alice.status(3)["ended"]
    until(lambda: subprocess.check_output(["date", "-ud", "-1 sec", "+%FT%T"], text=True) > ended)
    shared.configure(rest='[users.alice]\nkeep_for = "1s"').reload()
    until(lambda: not alice.folder(1).exists())
    assert [job["id"] for job in shared.jobs()] == [2, 3, 4]


def test_doctor_advises_on_missing_caps_and_warns_of_an_unknown_user(shared):
    alice = shared.start().user("alice")
    assert "set default_mem under [users]" in alice.ctl("doctor").stdout
    assert alice.ctl("doctor", "--check").stdout == "ok\n"
    shared.configure(rest='[users]\ndefault_mem = "1G"\n[users.alise]\ngpus = 0')
    assert "only an admin can reload" in alice.ctl("reload", code=1).stderr
    warning = "has a section [users.alise], and there is no such account"
    assert warning in shared.ctl("reload").stderr
    assert warning in shared.ctl("doctor", "--check", code=1).stdout
    assert "set default_mem" not in shared.ctl("doctor").stdout


def test_backup_of_a_busy_spool_is_restored_with_its_owners_and_runs_nothing_twice(shared, public_python):
    alice, bob = map(shared.configure(cpus=1).start().user, ("alice", "bob"))
    alice.run("call", bundle(abs, -7))
    bob.pids(bob.drop("long.sh", "echo 1; sleep 600"))
    waiting = alice.submit("--env", "WORD=kept", "--command", "echo $WORD")
    assert "only root" in alice.ctl("backup", "mine.tar", code=1).stderr
    shared.ctl("backup", file := shared.scratch / "spool.tar.gz")
    assert file.stat().st_mode & 0o777 == 0o600
    shared.ask("pause", reason="")
    shared.kill(2, grace=0)
    shared.final(2)
    with shared_spool(public_python) as restored:
        restored.layout.settings.unlink()
        subprocess.run(["tar", "-xpf", file, "-C", restored.root], check=True)
        alice = restored.start().user("alice")
        assert alice.ctl("result", "call").stdout == "7\n"
        assert restored.final(2)["state"] == "lost"
        assert "restored from a backup" in restored.when(waiting, reason_code="paused")["reason"]
        restored.ask("resume")
        assert alice.stdout(alice.final(waiting)) == "kept\n"
        assert alice.run("new.sh", "true")["id"] == 4
        assert "ledger" not in restored.doctor()  # it needed no rebuild
