"""sbatch, requeue, scratch folders and mail on a shared spool, where each is its owner's alone."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import receivers
from harness import until
from receivers import settle
from spooler.model.errors import SpoolError

pytestmark = pytest.mark.xdist_group("shared")

BODY = """
echo "$SLURM_JOB_UID $SLURM_CPUS_ON_NODE $SLURM_TMPDIR ${SLURM_RESTART_COUNT-0}"; echo careful >&2
mkdir -p $SLURM_TMPDIR/a/b; chmod 0 $SLURM_TMPDIR/a
[ -n "$SLURM_RESTART_COUNT" ] || { touch ready; sleep 600; }
"""


def sbatch(shared, user, flags, body):
    shared.ctl("install", "--slurm", shared.scratch / "bin", umask=0o022)
    (user.home / "job.sh").write_text(f"#!/bin/bash\n{body}")
    done = user.shell(f"SPOOL_DIR={shared.root} HOME={user.home} {shared.scratch}/bin/sbatch --parsable {flags} job.sh")
    assert (done.returncode, done.stderr) == (0, "")
    return int(done.stdout)


def test_a_job_of_sbatch_is_its_owners_through_a_requeue(shared):
    alice, bob, carol = map(shared.configure(cpus=4, rest="[users]\ncpus = 3").start().user, ("alice", "bob", "carol"))
    job = sbatch(shared, alice, "--exclusive --comment hush -e logs/%j.err", BODY)
    until((alice.home / "ready").exists)
    uid, cpus, scratch, _ = (output := alice.home / f"slurm-{job}.out").read_text().split()
    assert (int(uid), cpus) == (alice.uid, "3")
    assert {os.stat(path).st_uid for path in (scratch, output, alice.home / "logs")} == {alice.uid}
    assert "Permission denied" in bob.shell(f"ls {scratch}").stderr
    assert alice.status(job)["slurm"]["comment"] == "hush" and "slurm" not in bob.status(job)
    with pytest.raises(SpoolError, match="alice"):
        bob.ask("requeue", jobs=[str(job)])
    alice.ask("requeue", jobs=[str(job)])
    assert [alice.final(job)[key] for key in ("state", "attempt", "notes")] == ["completed", 2, []]
    assert output.read_text().split()[3:] == ["1"]
    assert not Path(scratch).exists() and os.listdir(alice.boxes.scratch) == []
    assert carol.ctl("logs", job).stderr == "careful\n"


def test_a_file_that_its_owner_may_not_write_is_not_truncated(shared):
    alice = shared.start().user("alice")
    (roots := shared.scratch / "roots").write_text("kept")
    job = sbatch(shared, alice, "-o link-%j -H", "true")
    (alice.home / f"link-{job}").symlink_to(roots)
    alice.ctl("release", job)
    assert "Permission denied" in alice.final(job)["reason"]
    assert roots.read_text() == "kept"


def test_two_users_arrays_have_different_ids_and_mail_goes_to_the_owner(shared):
    with receivers.mail_server() as (url, mails):
        shared.configure(rest=f'[mail]\nfrom = "spool@lab.test"\nserver = "{urlsplit(url).netloc}"').start()
        users = [shared.user(name) for name in ("alice", "bob")]
        for user in users:
            settle(user, sbatch(shared, user, "-a 0-1 --mail-type=END", "echo $SLURM_JOB_ID"))
    assert len({path.read_text() for user in users for path in user.home.glob("slurm-*.out")}) == 4
    assert [to for to, _ in mails] == [["alice@lab.test"], ["bob@lab.test"]]
