"""A filesystem that hangs holds up only the jobs that need it."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import hung_mount
from harness import Gate, bundle, until, write
from lab import UIDS
from spooler.model.errors import SpoolError

pytestmark = pytest.mark.xdist_group("shared")


@pytest.fixture
def mount(shared):
    """Alice's files. Its path is beside her home."""
    with hung_mount.mounted(shared.scratch / "mount", shared.scratch / "behind") as mount:
        os.chown(mount.behind, UIDS["alice"], UIDS["alice"])
        yield mount
        mount.answer()
        shared.close()


@pytest.fixture
def home(shared):
    """Alice's home."""
    with hung_mount.mounted(shared.scratch / "alice", shared.scratch / "behind") as mount:
        os.chown(mount.behind, UIDS["alice"], UIDS["alice"])
        yield mount
        mount.answer()
        shared.close()


def waits_for(user, job, path, state="queued"):
    status = user.when(job, state=state, reason_code="path")
    assert str(path) in status["reason"]
    return status


def link_into_inbox(user, name, files, links):
    user.ask("enrol")
    with user.acting():
        folder = write(user.inbox / ".new", files)
        for link, target in links.items():
            (folder / link).symlink_to(target)
        folder.rename(user.inbox / name)
    return name


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_drop_waits_for_its_hung_home_through_a_restart_and_then_runs(shared, home, how):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    home.hang()
    for name in ("hi.sh", "unwanted.sh"):
        waits_for(alice, alice.drop(name, "echo hi"), home.path)
    assert f"{home.path} does not answer" in shared.log()
    assert str(home.path) not in str(bob.jobs())
    shared.end(how)
    shared.start()
    until(lambda: shared.log().count(f"{home.path} does not answer") > 1)
    assert bob.stdout(bob.run("job.sh", "echo bob")) == "bob\n"
    alice.kill("unwanted.sh")
    assert alice.final("unwanted.sh")["state"] == "cancelled"
    home.answer()
    assert alice.stdout(alice.final("hi.sh")) == "hi\n"


def test_submitted_job_waits_for_its_hung_home_although_it_runs_elsewhere(shared, home):
    write(home.behind / ".openmpi", {"mca-params.conf": "orte_set_default_slots = 9"})
    alice, bob = map(shared.configure(cpus=1).start().user, ("alice", "bob"))
    job = alice.submit("--hold", "--cwd", "/", "--", "sh", "-c", "echo ${OMPI_MCA_orte_set_default_slots-unset}")
    home.hang()
    alice.ask("release", jobs=[str(job)])
    waits_for(alice, job, home.path)
    assert bob.run("job.sh", "true")["state"] == "completed"
    home.answer()
    assert alice.stdout(alice.final(job)) == "unset\n"


def test_each_path_of_a_start_holds_up_only_its_own_job(shared, mount):
    write(mount.behind / "conda", {"conda-meta": {}, "bin": {}})
    for python in ("python", "conda/bin/python"):
        (mount.behind / python).symlink_to(shared.python)
    write(mount.behind / "program", "#!/bin/sh\n").chmod(0o755)
    alice = shared.configure(cpus=8).start().user("alice")
    options = {
        "python": 'command = "true"\npython = "{}"',
        "conda": 'command = "true"\npython = "{}"',
        "out": 'command = "true"\noutput = "{}"',
        "program": 'command = ["{}"]',
        ".": 'command = "true"\ncwd = "{}"\narray = "0-2"',
    }
    mount.hang()
    jobs = {alice.drop(f"a{name}.toml", text.format(mount.path / name)): name for name, text in options.items()}
    for job, name in jobs.items():
        waits_for(alice, job, mount.path / name)
    assert shared.ask("load")["cpus"][0] == 0
    assert alice.run("local.sh", "true")["state"] == "completed"
    mount.answer()
    assert [alice.final(job)["state"] for job in jobs] == ["completed"] * len(jobs)


def test_drop_that_needs_a_hung_file_waits_in_the_inbox_and_can_be_withdrawn(shared, mount):
    call = bundle(abs, -3)
    for name, content in {"list": "a\n\nb\n", "job.toml": 'command = "echo hi"', "data": "1", **call}.items():
        write(mount.behind / name, content)
    alice = shared.start().user("alice")
    mount.hang()
    each = f'command = "echo"\neach = "{mount.path}/list"'
    jobs = {
        alice.drop("each.toml", each): "list",
        alice.drop("unwanted.toml", each): "list",
        link_into_inbox(alice, "toml", {}, {"job.toml": mount.path / "job.toml"}): "job.toml",
        link_into_inbox(alice, "call", {"function": call["function"]}, {"argument": mount.path / "argument"}): "arg",
        link_into_inbox(
            alice, "files", {"job.toml": 'command = "true"\nfiles = ["a"]'}, {"a": mount.path / "data"}
        ): "",
        alice.drop("braces.toml", f'command = "true"\ncwd = "{mount.path}/{{id}}"'): "{id}",
    }
    alice.drop("later.toml", 'command = "true"\nafter = "each.toml"')
    for job, name in jobs.items():
        waits_for(alice, job, mount.path / name, state="incomplete")
    with alice.acting():
        (alice.inbox / "link.sh").symlink_to(mount.path / "script")
    assert "symbolic link" in alice.final("link.sh")["reason"]
    unused = link_into_inbox(alice, "unused", {"job.toml": 'command = "true"'}, {"data": mount.path / "data"})
    assert alice.final(unused)["state"] == "completed"
    for job in ("unwanted.toml", "braces.toml"):
        alice.kill(job)
        assert alice.final(job)["state"] == "cancelled"
        del jobs[job]
    mount.answer()
    assert [alice.final(job)["state"] for job in (*jobs, "later.toml")] == ["completed"] * 5
    assert [task["inputs"]["each"] for task in alice.tasks(alice.status("each.toml")["id"])] == ["a", "b"]
    assert (alice.stdout("toml"), alice.result("call")) == ("hi\n", 3)


def test_many_hung_jobs_take_no_cpu_and_only_one_process(shared, home):
    alice, bob = map(shared.configure(cpus=1).start().user, ("alice", "bob"))
    daemon = psutil.Process(shared.pid())
    home.hang()
    for number in range(100):
        alice.drop(f"job{number}.sh", "true")
    assert bob.run("job.sh", "true")["state"] == "completed"
    until(lambda: sum(job["reason_code"] == "path" for job in alice.jobs()) == 100)
    (worker,) = [child for child in daemon.children() if child.uids().real == alice.uid]
    assert worker.num_threads() < 10
    assert shared.ask("load")["cpus"][0] == 0
    alice.kill(*(job["id"] for job in alice.jobs() if job["user"] == "alice"))


def test_log_retry_and_clean_do_not_wait_for_an_output_or_a_moved_folder(shared, mount):
    alice = shared.start().user("alice")
    job = alice.run("out.toml", f'command = "echo hi"\noutput = "{mount.path}/out"')
    assert shared.ctl("logs", job["id"]).stdout == "hi\n"
    moved = alice.run("moved.sh", "true")
    shared.end()
    folder = alice.folder(moved)
    folder.rename(mount.behind / "moved")
    folder.symlink_to(mount.path / "moved")
    mount.hang()
    shared.start()
    with pytest.raises(SpoolError, match=f"{mount.path}/out does not answer"):
        shared.ask("read", id=job["id"], attempt=1, file="stdout.log", position=0)
    alice.ask("retry", jobs=[str(moved["id"])], failed=False, limits={})  # her own spoolctl would read the folder
    waits_for(alice, moved["id"], mount.path / "moved")
    alice.ctl("clean", "--yes", job["id"])
    assert not alice.folder(job).exists()
    mount.answer()
    assert alice.final(moved["id"])["state"] == "completed"
    until(lambda: alice.on_disk(moved) == alice.status(moved["id"]))


def test_half_accepted_drop_and_rebuild_do_not_wait_for_a_hung_list(shared, mount):
    write(mount.behind / "list", "a\nb\n")
    alice, bob = map(shared.start().user, ("alice", "bob"))
    each = f'command = "echo"\neach = "{mount.path}/list"'
    ended = alice.run("ended.toml", each)
    shared.end()
    with alice.acting():
        write(alice.boxes.intake / "50", {"half.toml": each})
        write(alice.boxes.intake / "51", {"later.toml": 'command = "true"\nafter = "half.toml"'})
    shared.layout.ledger.unlink()
    mount.hang()
    shared.start()
    assert alice.status(ended["id"])["state"] == "completed"
    waits_for(alice, "half.toml", mount.path / "list", state="incomplete")
    assert bob.run("job.sh", "true")["state"] == "completed"
    mount.answer()
    assert alice.final("later.toml")["state"] == "completed"
    assert alice.status("half.toml")["tasks"] == {"completed": 2}


def test_job_that_meets_a_hung_path_only_after_its_start_can_be_killed(shared, mount):
    alice = shared.start().user("alice")
    mount.hang()
    alice.drop("job.toml", f'command = "true"\npython = "python3"\nenv = {{PATH = "{mount.path}:/usr/bin"}}')
    waits_for(alice, "job.toml", mount.path / "python3", state="running")
    alice.kill("job.toml")
    assert alice.final("job.toml")["reason"] == "cancelled before it started"


@pytest.fixture
def mount_in_home(shared):
    """A mount in Alice's home, which is on a healthy disk of its own."""
    image, home = shared.scratch / "image", shared.scratch / "alice"
    make = f"truncate -s 8M {image} && mkfs.ext4 -q {image} && mount -o loop {image} {home}"
    if subprocess.run(make, shell=True, capture_output=True).returncode:
        pytest.skip("needs mkfs.ext4 and a loop device")
    try:
        os.chown(home, UIDS["alice"], UIDS["alice"])
        with hung_mount.mounted(home / "remote", shared.scratch / "behind") as mount:
            yield mount
            mount.answer()
            shared.close()
    finally:
        subprocess.run(["umount", "--lazy", home], check=True)


@pytest.mark.parametrize("name", ["remote", "link"])
def test_hung_mount_in_a_healthy_home_holds_up_only_the_jobs_that_enter_it(shared, mount_in_home, name):
    alice = shared.start().user("alice")
    (alice.home / "link").symlink_to(mount_in_home.path)
    mount_in_home.hang()
    jobs = [alice.drop(f"{number}.toml", f'command = "true"\ncwd = "{alice.home / name}"') for number in range(10)]
    for job in jobs:
        waits_for(alice, job, mount_in_home.path)
    assert alice.run("at-home.sh", "true")["state"] == "completed"
    mount_in_home.answer()
    assert [alice.final(job)["state"] for job in jobs] == ["completed"] * len(jobs)


def test_disk_report_and_clean_do_not_wait_for_a_moved_folder(shared, mount):
    alice = shared.start().user("alice")
    job = alice.run("moved.sh", "true")
    shared.end()
    folder = alice.folder(job)
    folder.rename(mount.behind / "moved")
    folder.symlink_to(mount.path / "moved")
    mount.hang()
    shared.start()
    assert "alice" in shared.ctl("status", "--disk", timeout=30).stdout
    assert "deleted 1 job folder" in shared.ctl("clean", "--yes", timeout=30).stdout
    assert (mount.behind / "moved/stdout.log").exists()


def test_disk_report_and_clean_pass_over_a_folder_with_a_hung_mount_in_it(shared):
    alice = shared.start().user("alice")
    folder = alice.folder(alice.run("mounts.sh", "true"))
    alice.run("plain.sh", "true")
    shared.end()
    with hung_mount.mounted(folder / "remote", shared.scratch / "behind") as mount:
        mount.hang()
        shared.start()
        assert "alice" in shared.ctl("status", "--disk", timeout=30).stdout
        done = shared.ctl("clean", "--yes", code=1, timeout=30)
        assert f"unmount {mount.path} first" in done.stderr
        assert "deleted 1 job folder" in done.stdout


def test_scratch_is_deleted_with_its_owners_rights_and_never_through_a_mount(shared, mount):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    gate = Gate(shared.scratch / "gate")
    job = alice.drop("a.sh", f'#!/bin/sh\n#SBATCH -c 1\ntouch "$SLURM_TMPDIR/own"; echo "$SLURM_TMPDIR"; {gate.wait}')
    alice.when(job, state="running")
    folder = Path(until(lambda: alice.stdout(job)).strip())
    write(folder / "of-root", {"file": "not hers to delete"})
    gate.open()
    assert "file: Permission denied" in alice.final(job)["notes"][0] and os.listdir(folder) == ["of-root"]
    alice.boxes.scratch.rename(alice.outbox / "aside")
    alice.boxes.scratch.symlink_to(mount.path)
    mount.hang()
    shared.end()
    shared.start()
    assert "another filesystem" in alice.final(alice.drop("b.sh", "#!/bin/sh\n#SBATCH -c 1\ntrue"))["reason"]
    assert bob.final(bob.drop("c.sh", "#!/bin/sh\n#SBATCH -c 1\ntrue"))["state"] == "completed"
