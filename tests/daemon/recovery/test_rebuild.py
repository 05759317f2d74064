import contextlib
import fcntl
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import spooler
from harness import Spool, bundle, is_alive, text_of, until
from spooler.daemon.store import ledger as ledger_module
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.ledger import Ledger
from spooler.host.machine import boot_id
from spooler.model.errors import SpoolError
from spooler.model.events import restore_entry
from spooler.model.layout import Layout
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.target import Key

PAGE = 4096


def zero(path, start, length):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(length))


def lose_ledger(spool):
    spool.end()
    spool.layout.ledger.unlink()


def restore(spool, backup):
    """As docs/guides/recovery.md says."""
    spool.end()
    shutil.rmtree(spool.layout.state)
    backup.rename(spool.layout.state)
    spool.layout.ledger.unlink()


def back_up(spool):
    return shutil.copytree(spool.layout.state, spool.scratch / "backup", ignore=lambda *_: [spool.layout.socket.name])


def edit(folder, **fields):
    path = folder / "status.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def accepted(spool, name, content):
    spool.drop(name, content)
    return until(lambda: (status := spool.status(name))["id"] and status)


def states(jobs):
    return [job["state"] for job in jobs]


def set_aside(layout):
    return {path.name: path.read_bytes() for path in layout.damaged.glob("*/*")}


@pytest.fixture
def layout(tmp_path):
    (tmp_path / "state").mkdir()
    return Layout(tmp_path)


def fill(ledger, count):
    for number in range(1, count + 1):
        job = Status(number, f"job-{number}", "ann", State.QUEUED, "", "queue")
        ledger.add([(job, restore_entry(job), JobSpec(), ())])


def copy_as_a_crash_leaves_it(layout, root):
    shutil.copytree(layout.state, Layout(root).state)
    return Layout(root)


DAMAGE = {
    "cut short": lambda at: os.truncate(at.ledger, at.ledger.stat().st_size - 2 * PAGE),
    "cut within a page": lambda at: os.truncate(at.ledger, at.ledger.stat().st_size - 100),
    "emptied": lambda at: os.truncate(at.ledger, 0),
    "deleted": lambda at: at.ledger.unlink(),
    "zeroed at the start": lambda at: zero(at.ledger, 0, 100),
    "zeroed in the middle": lambda at: zero(at.ledger, 3 * PAGE, 4 * PAGE),
    "log deleted": lambda at: at.ledger_log.unlink(),
    "log cut short": lambda at: os.truncate(at.ledger_log, at.ledger_log.stat().st_size - 1),
    "log zeroed in the middle": lambda at: zero(at.ledger_log, PAGE, 100),
    "emptied beside its log": lambda at: os.truncate(at.ledger, 0),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_damaged_ledger_is_set_aside_byte_for_byte(layout, tmp_path, how):
    with contextlib.closing(Ledger(layout)) as ledger:
        fill(ledger, 60)
    if "log" in how:
        with contextlib.closing(Ledger(layout)) as ledger:
            ledger.update([ledger.get(Key(1))._replace(state=State.RUNNING)], [], {})
            layout = copy_as_a_crash_leaves_it(layout, tmp_path / "crashed")
    DAMAGE[how](layout)
    before = {path.name: path.read_bytes() for path in (layout.ledger, layout.ledger_log) if path.exists()}
    with contextlib.closing(Ledger(layout)) as ledger:
        assert (ledger.last_id(), bool(ledger.file.marker.state.damage)) == (0, True)
    assert {name: data for name, data in set_aside(layout).items() if data or name in before} == before


def test_ledger_that_a_crash_left_whole_is_kept_though_its_commit_marker_lags(layout, tmp_path):
    with contextlib.closing(Ledger(layout)) as ledger:
        lagging = layout.tally.read_bytes()
        fill(ledger, 3)
        layout = copy_as_a_crash_leaves_it(layout, tmp_path / "crashed")
    for marker in (layout.tally.read_bytes(), lagging, b"\xff" * 512):
        layout.tally.write_bytes(marker)
        with contextlib.closing(Ledger(layout)) as ledger:
            assert (ledger.last_id(), set_aside(layout)) == (3, {})


def test_later_release_upgrades_the_ledger_and_this_one_then_refuses_it_even_if_damaged(layout, monkeypatch):
    with contextlib.closing(Ledger(layout)) as ledger:
        fill(ledger, 1)
    with monkeypatch.context() as later:
        later.setattr(ledger_module, "MIGRATIONS", (*ledger_module.MIGRATIONS, "ALTER TABLE jobs ADD colour"))
        for _ in range(2):
            with contextlib.closing(Ledger(layout)) as ledger:
                assert ledger.get(Key(1)).name == "job-1"
                ledger.file.mark_serving()
    with contextlib.closing(sqlite3.connect(layout.ledger)) as file:
        assert file.execute("SELECT colour FROM jobs").fetchall() == [(None,)]
    zero(layout.ledger, 0, 100)
    with pytest.raises(SpoolError, match="from a newer Spooler"):
        Ledger(layout)
    assert not set_aside(layout)


FAILING_READS = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int fails(int file, off_t at) {
    char link[64], path[4096] = "";
    sprintf(link, "/proc/self/fd/%d", file);
    return at > 0 && readlink(link, path, 4095) > 0 && strstr(path, "ledger.sqlite") && (errno = EIO);
}
ssize_t pread64(int file, void *to, size_t size, off_t at) {
    return fails(file, at / 4096) ? -1 : syscall(SYS_pread64, file, to, size, at);
}
ssize_t read(int file, void *to, size_t size) {  /* which some builds of SQLite use in place of pread64 */
    return fails(file, size > 4096 || lseek(file, 0, SEEK_CUR) >= 4096) ? -1 : syscall(SYS_read, file, to, size);
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler, to fail the disk's reads")
def test_disk_that_fails_to_read_is_not_taken_for_damage(idle):
    idle.layout.state.mkdir()
    with contextlib.closing(Ledger(idle.layout)) as ledger:
        fill(ledger, 1)
    library, before = idle.scratch / "failing.so", idle.layout.ledger.read_bytes()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=FAILING_READS, text=True, check=True)
    said = idle.python("-m", "spooler.daemon", idle.root, env=idle.env | {"LD_PRELOAD": str(library)}, code=1).stderr
    assert any(f"cannot open the ledger: {cause}" in said for cause in ("Input/output error", "disk I/O error"))
    assert (idle.layout.ledger.read_bytes(), set_aside(idle.layout)) == (before, {})


def test_rebuilt_queue_is_the_queue_that_was(spool, gate):
    ran = spool.scratch / "ran"
    spool.run("done.sh", f"echo done >> {ran}")
    spool.run("failed.toml", f'command = "echo failed >> {ran}; test $SPOOL_ATTEMPT = 2"')
    spool.run("rejected.sh", "#SPOOL --cpus 9\ntrue")
    spool.ask("pause", reason="for the test")
    accepted(spool, "call", bundle(abs, -7))
    accepted(spool, "held.sh", f"echo held >> {ran}")
    accepted(spool, "dependent.sh", f"#SPOOL --after held.sh --retries 2 --priority 3\necho dependent >> {ran}")
    accepted(spool, "held.sh", "true")  # a later job of the name that the dependent was bound by
    sent = spool.submit("--env", "GIVEN=b", "--", "sh", "-c", "echo $INHERITED $GIVEN", env={"INHERITED": "a"})
    spool.ask("hold", jobs=["5"])
    spool.ask("retry", jobs=["2"], failed=False, limits={"time": "1h"})
    spool.when(6, reason_code="dependency")
    before = spool.jobs()
    spool.end()
    zero(spool.layout.ledger, PAGE, 8 * PAGE)
    damaged = spool.layout.ledger.read_bytes()

    spool.start().when(6, reason_code="dependency")
    assert spool.jobs() == before
    assert spool.status(before[-1]["drop"])["id"] == sent
    assert set_aside(spool.layout)["ledger.sqlite"] == damaged
    (aside,) = spool.layout.damaged.iterdir()
    assert "8 jobs: 5 queued, 1 held, 1 completed, 1 rejected" in spool.doctor()["ledger"]
    assert str(aside) in spool.doctor()["ledger"] and str(aside) in spool.log("err.log")
    assert spool.doctor()["new starts"] == "the spool is paused: for the test"

    spool.ask("resume")
    assert (spool.result(spool.final(4)), spool.stdout(spool.final(sent))) == (7, "a b\n")
    assert (spool.final(2)["state"], spool.status(6)["state"]) == ("completed", "queued")
    spool.ask("release", jobs=["5"])
    spool.final(6)
    assert ran.read_text().split() == ["done", "failed", "failed", "held", "dependent"]


def test_running_jobs_are_adopted_whatever_their_folders_say(idle, gate):
    spool = idle.configure(cpus=4).start()
    jobs = [accepted(spool, f"{name}.sh", f"echo $$; {gate.wait}; exit 3") for name in "abcd"]
    pids = [spool.pids(job["id"])[0] for job in jobs]
    before = [spool.status(job["id"]) for job in jobs]
    accepted(spool, "next.sh", "true")
    spool.crash()
    spool.layout.ledger_log.unlink()
    lagging, forged, emptied, deleted = map(spool.folder, jobs)
    edit(lagging, state="queued", started=None, allocation={"cpus": [], "gpus": []})
    edit(forged, state="completed", ended=before[1]["started"])
    (emptied / "status.json").write_text("")
    shutil.rmtree(deleted)

    spool.start().when(5, reason_code="cpus")
    for was, now in zip(before, spool.jobs(), strict=False):
        assert all(now[field] == was[field] for field in ("id", "state", "started", "request", "allocation"))
    assert all(map(is_alive, pids))
    gate.open()
    assert [spool.final(number)["exit_code"] for number in range(1, 6)] == [3, 3, 3, 3, 0]
    assert [spool.stdout(job) for job in jobs[:3]] == [f"{pid}\n" for pid in pids[:3]]


def test_job_that_may_have_begun_is_lost_and_runs_again_only_when_retried(spool):
    spoilers = [
        lambda folder: edit(folder, state="queued", started=None, ended=None),
        lambda folder: edit(folder, state="running", ended=None, retries_left=1),
        lambda folder: (folder / "status.json").unlink(),
        lambda folder: (folder / "status.json").write_text("[" * 100_000),
        lambda folder: edit(folder, attempt="first"),
        lambda folder: edit(folder, ended="some day"),
        lambda folder: (folder / "status.json").unlink() or os.mkfifo(folder / "status.json"),
    ]
    script = f"#SPOOL --retries 1\necho $SPOOL_JOB_ID >> {spool.scratch}/ran"
    jobs = [spool.run(f"{number}.sh", script) for number in range(len(spoilers))]
    until(lambda: not os.listdir(spool.layout.records))
    lose_ledger(spool)
    for spoil, job in zip(spoilers, jobs, strict=True):
        spoil(spool.folder(job))
    shutil.copytree(spool.folder(jobs[0]), spool.outbox / "copy@50")
    spool.start().run("last.sh", "true")
    assert states(spool.jobs()) == ["lost"] * len(jobs) + ["completed"]
    assert spool.on_disk(jobs[2])["reason_code"] == "rebuilt"
    spool.ask("retry", jobs=["3"], failed=False, limits={})
    assert (spool.final(3)["state"], spool.final(3)["attempt"]) == ("completed", 2)
    assert (spool.scratch / "ran").read_text().split() == [*"1234567", "3"]


def test_no_id_comes_again_and_no_job_runs_without_what_it_needs(spool):
    spool.ask("pause", reason="")
    accepted(spool, "first.sh", "true")
    accepted(spool, "dependent.sh", "#SPOOL --after first.sh\ntrue")
    for secret in ("kept", "gone", "cleaned"):
        spool.submit("--", "printenv", "SECRET", env={"SECRET": secret})
    files = {path: path.read_text() for path in spool.layout.environments.glob("*/*")}
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    spool.kill(5)
    spool.ask("clean", jobs=[[5, spool.final(5)["ended"]]])
    assert [path.exists() for path in files] == ['"cleaned"' not in text for text in files.values()]
    kept = spool.folder(3)
    lose_ledger(spool)
    shutil.rmtree(spool.outbox / "first.sh@1")
    next(path for path, text in files.items() if '"gone"' in text).unlink()
    half_accepted = shutil.copytree(kept, Path(spool.boxes.stage(6), "ticket-1"), ignore=lambda *_: ["status.json"])

    spool.start().ask("resume")
    assert (spool.status(2)["state"], spool.status(2)["reason_code"]) == ("held", "rebuilt")
    assert spool.stdout(spool.final(3)) == spool.stdout(spool.final(half_accepted.name)) == "kept\n"
    assert spool.status(4)["state"] == "rejected"
    assert "the environment that it was submitted with is gone" in spool.status(4)["reason"]
    assert spool.status(half_accepted.name)["id"] > 6


def test_waiting_jobs_are_held_if_the_ledger_was_lost_in_a_power_cut(spool):
    spool.ask("pause", reason="")
    marker = spool.layout.tally.read_text()  # it is not synced either
    accepted(spool, "job.sh", "true")
    accepted(spool, "sweep.sh", "#SPOOL --array 0-3\ntrue")
    spool.crash()
    spool.layout.ledger_log.unlink()
    spool.layout.tally.write_text(marker.replace(boot_id(), "an-earlier-boot"))
    assert [(job["state"], job["reason_code"]) for job in spool.start().jobs()] == [("held", "rebuilt")] * 2
    assert "its log is missing" in spool.doctor()["ledger"]
    spool.ask("resume")
    spool.ask("release", jobs=["1", "2"])
    assert states([spool.final(1), spool.final(2)]) == ["completed"] * 2


def test_job_that_was_running_at_the_time_of_a_backup_keeps_its_true_end(idle, gate):
    spool, ran = idle.configure(top='retry_backoff = "0.1s"').start(), idle.scratch / "ran"
    script = f"#SPOOL --retries 2\necho $SPOOL_JOB_ID.$SPOOL_ATTEMPT >> {ran}; echo $$; {gate.wait}\n"
    spool.pids(spool.drop("once.sh", script))
    spool.pids(spool.drop("twice.sh", f"{script}test $SPOOL_ATTEMPT = 2"))
    backup = back_up(spool)
    gate.open()
    before = [spool.final(1), spool.final(2)]
    restore(spool, backup)
    assert spool.start().jobs() == before
    assert ran.read_text().split() == ["1.1", "2.1", "2.2"]


def test_copy_of_a_colleagues_folder_does_not_displace_the_job_with_its_id(spool):
    own = spool.run("train.sh", "true")
    lose_ledger(spool)
    edit(shutil.copytree(spool.folder(own), spool.outbox / "eval.sh@1"), name="eval.sh", user="a-colleague")
    assert spool.start().jobs() == [own]


def test_lease_on_a_file_does_not_keep_the_spool_from_starting(spool):
    leased, other = spool.run("leased.sh", "true"), spool.run("other.sh", "true")
    lose_ledger(spool)
    with open(spool.folder(leased) / "status.json", "r+b") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGWINCH)  # one that is ignored
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        assert (spool.start().status(1)["state"], spool.status(2)) == ("lost", other)


def test_sweeps_go_on_from_where_they_were(idle, gate):
    spool, ran = idle.configure(cpus=1).start(), idle.scratch / "ran"
    (outside := spool.scratch / "list").write_text("x\ny\n")
    tidied = spool.run("tidied.sh", "#SPOOL --array 0-2\ntrue")
    line = f"echo {{}} >> {ran}; case {{}} in b) exit 1;; d) {gate.wait}; exit 4;; esac"
    accepted(spool, "each", {"job.toml": f'each = "lines"\ncommand = "{line}"', "lines": "a\nb\nc\nd\ne\nf\n"})
    changed = accepted(spool, "changed.sh", f"#SPOOL --each {outside}\necho $1 >> {ran}")
    accepted(spool, "mixed.sh", "#SPOOL --array 0-2\ntrue")
    spool.kill("4.1")
    until(lambda: "d" in text_of(ran))
    sweep, before = spool.folder(2), spool.tasks(2)
    lose_ledger(spool)
    shutil.rmtree(spool.folder(tidied) / "tasks")
    shutil.rmtree(sweep / "tasks/0/0")
    edit(sweep, tasks={"queued": 5, "running": 1})  # as it was some time ago
    outside.write_text("x\ny\nz\n")

    assert states(spool.start().tasks(2)) == ["lost", "failed", "completed", "running", "queued", "queued"]
    assert spool.tasks(2)[1:4] == before[1:4]
    assert spool.status(1) == tidied
    assert "submit it anew" in spool.final(changed["id"])["reason"]
    assert spool.status(4)["tasks"] == {"held": 3}
    gate.open()
    assert spool.final(2)["tasks"] == {"completed": 3, "failed": 2, "lost": 1}
    assert (spool.tasks(2)[3]["exit_code"], ran.read_text().split()) == (4, list("abcdef"))


def test_counts_in_one_users_folders_cannot_swell_the_ledger_without_end(spool):
    spool.ask("pause", reason="")
    sweeps = [accepted(spool, f"{name}.sh", "#SPOOL --array 0-29999\ntrue") for name in "ab"]
    lose_ledger(spool)
    for sweep, failed in zip(sweeps, (10_001, 10_000), strict=True):
        edit(spool.folder(sweep), tasks={"queued": 30_000 - failed, "failed": failed})
    assert [job["tasks"] for job in spool.start().jobs()] == [{"queued": 19_999, "lost": 10_001}, {"lost": 30_000}]


WITHOUT_HISTORY = """
import sys
from spooler.daemon.__main__ import main
from spooler.daemon.running import run_times
run_times._newest_finished = lambda ledger: ()  # as if the job were too old to be learnt from
sys.exit(main(sys.argv[1], detach=False))
"""


def damage_ended_jobs(spool):
    spool.end()
    with contextlib.closing(sqlite3.connect(spool.layout.ledger)) as ledger, ledger:
        ledger.execute("UPDATE jobs SET shelf = 0, status = CAST(zeroblob(length(status)) AS TEXT)")


def test_daemon_that_meets_damage_as_it_learns_run_times_rebuilds_and_loses_no_drop(spool):
    old = spool.run("old.sh", "true")
    damage_ended_jobs(spool)
    spool.start().drop("new.sh", "echo ran")
    until(lambda: "the ledger was rebuilt" in spool.log() and spool.pid() == spool.daemon.pid)
    assert (spool.status(1), spool.stdout(spool.final("new.sh"))) == (old, "ran\n")


def test_start_waits_for_a_daemon_that_meets_damage_just_as_it_is_ready(spool):
    old = spool.run("old.sh", "true")
    spool.end()
    with contextlib.closing(sqlite3.connect(spool.layout.ledger)) as ledger:
        ledger.execute("DROP TABLE notifications")  # which is first read as the socket opens
    said = spool.ctl("start").stdout
    assert f"is running (pid {spool.pid()})" in said and spool.status(1) == old


@pytest.mark.parametrize("how", ["deleted", "unread row"])
def test_daemon_that_meets_damage_while_it_serves_rebuilds_and_goes_on(spool, gate, how):
    old = spool.run("old.sh", "true")
    if how == "unread row":
        damage_ended_jobs(spool)
        spool.start((sys.executable, "-c", WITHOUT_HISTORY))
    accepted(spool, "long.sh", f"#SPOOL --cpus 2\necho $$; {gate.wait}; exit 3")
    accepted(spool, "next.sh", "true")
    (pid,) = spool.pids(2)
    future = spooler.Spool(spool.root).job(3)
    if how == "deleted":
        spool.layout.ledger.unlink()
    else:
        with pytest.raises(SpoolError, match=r"is being rebuilt|is not running"):
            spool.status(1)
    until(lambda: "the ledger was rebuilt" in spool.log() and spool.pid() == spool.daemon.pid)
    assert (spool.status(1), states(spool.jobs())) == (old, ["completed", "running", "queued"])
    gate.open()
    assert (spool.final(2)["exit_code"], spool.stdout(2), spool.final(3)["state"]) == (3, f"{pid}\n", "completed")
    assert future.exception(timeout=40) is None
    assert spool.run("new.sh", "true")["id"] > 3


def test_rebuild_that_finds_no_room_is_done_at_the_next_start(small_disk, tmp_path):
    spool = Spool(small_disk / "spool", tmp_path).configure(limits="min_free_disk = 0").start()
    spool.ask("pause", reason="")
    accepted(spool, "job.sh", "echo ran")
    spool.end()
    with contextlib.closing(sqlite3.connect(spool.layout.ledger)) as ledger, ledger:
        ledger.execute("UPDATE jobs SET status = substr(status, 9)")  # it shows only as the queue is loaded
    damaged = spool.layout.ledger.read_bytes()
    room = os.statvfs(small_disk)
    (small_disk / "filler").write_bytes(bytes(room.f_bavail * room.f_frsize))
    assert spool.start().daemon.wait() == 1
    assert "full" in text_of(tmp_path / "daemon.stderr").splitlines()[-1]
    (small_disk / "filler").unlink()
    spool.start().ask("resume")
    assert (spool.stdout(spool.final(1)), set_aside(spool.layout)["ledger.sqlite"]) == ("ran\n", damaged)
    spool.close()


def test_forged_folders_get_a_user_nothing_and_cost_others_nothing(shared):
    shared.configure(rest='[users]\nmax_time = "1h"\nqueued = 4').start().ask("pause", reason="")
    alice, bob = shared.user("alice"), shared.user("bob")
    hers = accepted(alice, "hers.sh", "id -u")
    greedy, grown, nosy, running = (bob.folder(accepted(bob, f"{name}.sh", "id -u")) for name in "abcd")
    secret = alice.home / "secret.json"
    secret.write_text(json.dumps(hers | {"id": 60, "name": "link", "state": "failed", "ended": hers["submitted"]}))
    lose_ledger(shared)
    with bob.acting():
        for number in (1, 10**17, 10**7):
            edit(shutil.copytree(greedy, bob.outbox / f"a.sh@{number}"), id=number)
        request = {"cpus": 2, "mem": None, "gpus": 1, "time": 86400}
        edit(greedy, user="alice", request=request, priority=10**6, grace=10**6, retries_left=99)
        (grown / "b.sh").write_text("#SPOOL --cpus 9\nid -u")
        edit(nosy, after=[1])
        edit(running, state="running", started=hers["submitted"], allocation={"cpus": [0, 1], "gpus": [0]})
        (bob.outbox / "link@60").mkdir()
        (bob.outbox / "link@60/status.json").symlink_to(secret)

    jobs = shared.start().jobs()
    assert [(job["id"], job["user"], job["state"]) for job in jobs] == [
        (1, "alice", "queued"),
        (2, "bob", "queued"),
        (3, "bob", "rejected"),
        (4, "bob", "rejected"),
        (5, "bob", "lost"),
        (60, "bob", "lost"),
    ]
    assert all(jobs[1][field] == hers[field] for field in ("request", "priority", "grace", "retries_left"))
    assert "3 folders left alone" in shared.doctor()["ledger"]
    shared.ask("resume")
    assert [user.stdout(user.final(job)) for user, job in ((alice, 1), (bob, 2))] == [f"{alice.uid}\n", f"{bob.uid}\n"]
    assert 60 < accepted(alice, "new.sh", "true")["id"] < 1000

    shared.end()
    shutil.rmtree(shared.layout.state)  # and with it the list of whose each id was
    shared.start()
    assert (alice.status("hers.sh")["state"], alice.stdout(alice.status("hers.sh"))) == ("completed", f"{alice.uid}\n")
    assert 1 not in [job["id"] for job in shared.jobs()]


def test_jobs_that_are_newer_than_a_backup_stay_their_owners(shared):
    alice, bob = shared.start().user("alice"), shared.user("bob")
    before = [alice.run("first.sh", "true")]
    backup = back_up(shared)
    before += [bob.run("his.sh", "true"), alice.run("hers.sh", "true")]
    restore(shared, backup)
    with bob.acting():
        edit(shutil.copytree(bob.folder(before[1]), bob.outbox / "his.sh@3"), id=3)
    assert shared.start().jobs() == before
    alice.run("later.sh", "true")
    lose_ledger(shared)
    assert shared.start().jobs()[:3] == before


def test_outbox_that_cannot_be_read_is_named_in_the_log(shared):
    bob = shared.start().user("bob")
    bob.run("his.sh", "true")
    lose_ledger(shared)
    bob.outbox.chmod(0o300)
    assert f"{bob.outbox} cannot be read" in shared.start().log("err.log")


def test_waiting_job_finds_its_inputs_that_were_moved_aside(spool):
    spool.ask("pause", reason="")
    manifest = 'command = "echo {}"\neach = "tasks"\nfiles = ["result"]'
    spool.when(spool.drop("listed", {"job.toml": manifest, "tasks": "a\n", "result": "mine"}), state="queued")
    spool.end()
    spool.layout.ledger.unlink()
    spool.start().ask("resume")
    assert spool.final("listed")["tasks"] == {"completed": 1}
