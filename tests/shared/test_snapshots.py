"""Snapshots and the git field on a shared spool, with real uids."""

import fcntl
import os

from checkout import Checkout
from harness import text_of, until
from lab import identity


def test_snapshot_is_its_owners_alone_and_keep_for_frees_it_but_spares_results(shared):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    project = Checkout(alice.home / "project", {"table.csv": "old\n", "fixed.txt": "text"}, **identity("alice"))
    (project / "fixed.txt").chmod(0o444)
    line = "cat table.csv; mkdir -p out/locked; echo 1 > out/locked/a; chmod 555 out/locked"
    job = alice.submit("--snapshot", "--hold", "--command", line, cwd=project.path)
    project.write({"table.csv": "new\n"})
    alice.ctl("release", job)
    assert alice.final(job)["state"] == "completed" and alice.stdout(job) == "old\n"
    assert (project / "out/locked/a").stat().st_uid == alice.uid and os.listdir(alice.boxes.copies) == []
    assert alice.status(job)["git"] == {"commit": project.head, "branch": "main", "dirty": False}
    assert not {"git", "snapshot"} & bob.status(job).keys()
    assert "denied" in bob.shell(f"cat {alice.folder(job)}/.snapshot-0").stderr

    appends = alice.final(alice.submit("--snapshot", "--command", "echo row >> table.csv", cwd=project.path))
    later, folder = alice.final(alice.submit("--", "true")), alice.folder(job)
    last = alice.folder(later)
    until(lambda: shared.configure(rest='[users.alice]\nkeep_for = "1s"').reload() or not last.exists())
    assert not folder.exists() and text_of(alice.folder(appends) / "kept-files/attempt-1/table.csv") == "new\nrow\n"
    until(lambda: all(entry.stat().st_nlink == 2 for entry in os.scandir(alice.inbox / ".store")))


def test_others_get_the_cpus_of_a_job_whose_files_are_being_moved(shared):
    alice, bob = map(shared.configure(cpus=1).start().user, ("alice", "bob"))
    project = Checkout(alice.home / "project", {"a": ""}, **identity("alice"))
    job = alice.submit("--snapshot", "--command", "echo 1 > result; echo $$; exec sleep 600", cwd=project.path)
    alice.pids(job)
    fcntl.flock(lock := os.open(alice.boxes.copies, os.O_RDONLY), fcntl.LOCK_EX)  # a delivery waits for it
    try:
        alice.kill(job, grace=0)
        assert bob.run("job.sh", "true")["state"] == "completed" and alice.status(job)["state"] == "running"
    finally:
        os.close(lock)
    assert alice.final(job)["state"] == "cancelled" and text_of(project / "result") == "1\n"
