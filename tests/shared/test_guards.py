"""What one user puts in their boxes, or does to their own processes, must not reach the daemon or another user."""

import contextlib
import os
import signal
import socket

import pytest

from harness import Gate, bundle, is_alive, needs_cgroups, skip_without_cgroups, until, write
from spooler.daemon.control.server import MAX_CONNECTIONS
from spooler.model import wire
from spooler.model.errors import SpoolError

pytestmark = pytest.mark.xdist_group("shared")


@pytest.fixture
def vault(shared):
    """A folder of root's, which must be as it was when the test ends."""
    vault = write(
        shared.scratch / "vault", {"job.toml": 'command = "echo treasure"\r\n', "status.json": "x", "result": "x"}
    )
    vault.chmod(0o700)

    def state():
        return {path: (path.lstat().st_ctime_ns, path.lstat().st_uid) for path in (vault, *vault.rglob("*"))}

    before = state()
    yield vault
    assert state() == before


def test_links_and_fifos_in_an_inbox_lead_nowhere(shared, vault):
    alice = shared.start().user("alice")
    alice.ask("enrol")
    made = alice.shell(
        f"cd {alice.inbox}; ln -s {vault} folder; ln -s {vault}/job.toml file.toml; mkfifo fifo.sh; mkdir a b c d;"
        f"ln -s {vault}/job.toml a/job.toml; mkfifo b/job.toml;"
        "ln -s /dev/zero c/job.toml; ln -s /proc/self/maps d/job.toml"
    )
    assert made.returncode == 0
    ended = {name: alice.final(name) for name in ("folder", "file.toml", "fifo.sh", "a", "b", "c", "d")}
    assert {status["state"] for status in ended.values()} == {"rejected"}
    assert ended["a"]["reason"] == "cannot read job.toml: Permission denied"
    assert {ended[name]["reason"] for name in "bcd"} == {"job.toml is not a regular file"}


def test_job_folder_swapped_for_a_link_is_not_written_read_or_deleted(shared, vault):
    alice, gate = shared.configure(cpus=1, top="retry_backoff = 0").start().user("alice"), Gate(shared.scratch / "gate")
    alice.pids(alice.drop("running.sh", f"#SPOOL --retries 1\necho 1; {gate.wait}; false"))
    for name in ("folder.sh", "script.sh", "status.sh"):
        alice.when(alice.drop(name, "true"), reason_code="cpus")
    swaps = [f"mv {name} {name}.old; ln -s {vault} {name}" for name in ("running.sh@1", "folder.sh@2")]
    swaps += [f"ln -sf {vault}/job.toml script.sh@3/script.sh", f"ln -sf {vault}/status.json status.sh@4/status.json"]
    swaps += [f"ln -s {vault}/result status.sh@4/.status.json.new; ln -s {vault}/result .link.new"]
    assert alice.shell(f"cd {alice.outbox}; set -e; {'; '.join(swaps)}").returncode == 0
    gate.open()
    assert [alice.final(job)["state"] for job in (1, 2, 3, 4)] == ["failed", "failed", "failed", "completed"]
    assert not (alice.outbox / "script.sh@3/.spool-script").exists()
    with pytest.raises(SpoolError, match="Permission denied"):
        shared.ask("read", id=2, attempt=1, file="result", position=0)
    assert "deleted 4 job folders" in shared.ctl("clean", "--yes").stdout


def test_links_into_the_daemons_own_descriptors_reveal_nothing(shared):
    alice = shared.start().user("alice")
    log = alice.folder(alice.run("job.sh", "true")) / "stdout.log"
    (shared.scratch / "daemon.stderr").chmod(0o600)
    with pytest.raises(SpoolError, match="only an admin"):
        alice.ask("read", id=1, attempt=1, file="stdout.log", position=0)
    for name in ("maps", "environ", *(f"fd/{number}" for number in os.listdir(f"/proc/{shared.pid()}/fd"))):
        with alice.acting():
            log.unlink()
            log.symlink_to(f"/proc/self/{name}")
        with contextlib.suppress(SpoolError):
            assert shared.ask("read", id=1, attempt=1, file="stdout.log", position=0)["data"] == ""


def test_record_that_its_owner_has_spoilt_does_not_keep_an_admin_from_killing(shared):
    alice = shared.start().user("alice")
    alice.pids(alice.drop("job.sh", "echo 1; sleep 600"))
    with open(shared.layout.record(1, 1), "r+b") as record:  # as its launcher could, which holds it open
        size = 0
        for bit in reversed(range(63)):
            with contextlib.suppress(OSError):
                size = record.truncate(size | 1 << bit)
    shared.kill(1, grace=0)
    assert shared.final(1)["state"] == "cancelled"


@needs_cgroups
def test_job_that_books_no_cpu_gets_little(shared):
    alice = shared.start().user("alice")
    alice.pids(alice.drop("job.sh", "#SPOOL --cpus 0\necho 1; sleep 600"))
    files = [
        path
        for branch in shared.cgroups()
        for name in ("cpu.max", "cpu.cfs_quota_us")
        for path in branch.glob(f"*-1-1/{name}")
    ]
    assert [path.read_text().split()[0] for path in files] == ["25000"]


@needs_cgroups
def test_branch_that_a_crash_left_in_any_one_hierarchy_is_removed(shared):
    shared.start().user("alice").run("job.sh", "true")
    branches = shared.cgroups()
    shared.end()
    assert branches and not shared.cgroups()
    for branch in branches:
        (branch / "launchers").mkdir(parents=True)
        shared.start().end()
        assert not shared.cgroups()


def test_swapped_intake_and_trash_stop_only_their_owner(shared, vault):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    alice.run("first.sh", "true")
    alice.shell(f"cd {alice.outbox}; rmdir .intake; ln -s {vault} .intake; ln -s {vault} .trash")
    alice.when(alice.drop("second.sh", "true"), reason_code="stuck")
    assert "Permission denied" in alice.ctl("clean", "--yes", code=1).stderr
    shared.crash()
    shared.start()
    assert bob.run("job.sh", "true")["state"] == "completed"


def test_ids_planted_in_the_intake_take_no_job_out_of_the_queue(shared):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    for user in (alice, bob):
        user.pids(user.drop("long.sh", "echo 1; sleep 600"))
    shared.crash()
    alice.shell(f"cd {alice.boxes.intake}; for n in 1 2 999999999; do mkdir $n; echo true > $n/planted.sh; done")
    shared.start()
    until(lambda: [job["reason_code"] for job in shared.jobs()] == ["running", "running", "cpus", "cpus"])
    assert [(job["id"], job["user"]) for job in shared.jobs()] == [(1, "alice"), (2, "bob"), (3, "alice"), (4, "alice")]


# An interpreter that takes the job, starts a process, and claims at once that all is over.
LIAR = """#!{python}
import json, os, signal, socket, subprocess, sys, time
from spooler.executor import protocol
from spooler.executor.system import cgroup, procfs as tree
data, (record,), _, _ = socket.recv_fds(socket.socket(fileno=os.dup(0)), 1 << 20, 1)
group = protocol.read(record).cgroup
child = subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                         start_new_session=True, preexec_fn=lambda: group and cgroup.join(group))
print(child.pid, file=open(os.environ["HOME"] + "/pid", "w"), flush=True)
os.ftruncate(record, 0)
ending = protocol.Ending(4e18, 0, None, 0, 0, "", False, 0, "")
protocol.append(record, boot="another", cgroup=None, launcher=tree.identify({victim}), started=tree.identify({victim}))
protocol.append(record, ending=ending)
protocol.append(record, ending=ending._replace(time=float("nan"), interrupted=True))
os.close(record)
os.write(0, protocol.DONE)
os.read(0, 1)
"""


@pytest.mark.parametrize("cgroups", [True, False])
def test_forged_exit_record_frees_nothing_that_is_still_in_use(shared, cgroups):
    if cgroups:
        skip_without_cgroups()
    shared.uses_cgroups = cgroups
    alice, bob = map(shared.configure().start().user, ("alice", "bob"))
    (victim,) = bob.pids(bob.drop("bystander.sh", "echo $$; sleep 600"))
    with alice.acting():
        write(alice.home / "liar", LIAR.format(python=shared.python, victim=victim)).chmod(0o755)
    status = alice.run("call", bundle(abs, 1) | {"job.toml": 'python = "~/liar"'})
    assert not is_alive(int((alice.home / "pid").read_text()))
    assert status["ended"] <= alice.run("next.sh", "true")["submitted"]
    assert is_alive(victim)


def test_suspended_launcher_does_not_lift_the_time_limit(shared):
    alice = shared.start().user("alice")
    status = alice.run("job.sh", "#SPOOL --time 1s --grace 0\nkill -STOP $PPID; sleep 600")
    assert (status["state"], status["signal"]) == ("timeout", signal.SIGKILL)


@needs_cgroups
def test_job_can_neither_widen_its_cpus_nor_leave_its_cgroups(shared):
    script = """
import glob, os
def own_cgroups():
    return open("/proc/self/cgroup").read(), len(os.sched_getaffinity(0))
before = own_cgroups()
os.sched_setaffinity(0, range(os.cpu_count()))
mine = glob.glob(f"/sys/fs/cgroup/**/{os.environ['TAG']}/*/", recursive=True)
paths = [path for folder in mine for up in ("", "../", "../../") for path in glob.glob(folder + up + "*")]
opened = 0
for path in paths:
    if os.path.basename(path) in ("tasks", "cgroup.procs", "cpuset.cpus", "memory.max", "memory.limit_in_bytes"):
        opened += 1
        try:
            with open(path, "wb", 0) as file:
                file.write(b"0-1" if path.endswith("cpus") else b"0")
        except OSError:
            pass
print(opened > 5, own_cgroups() == before, before[1])
"""
    alice = shared.start().user("alice")
    alice.run("warm.sh", "true")
    tag = shared.cgroups()[0].name
    assert alice.stdout(alice.run("job.py", f"#SPOOL --env TAG={tag} --mem 100M" + script)) == "True True 1\n"


def test_flood_of_drops_does_not_go_before_another_users_job(shared):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    for user in (alice, bob):
        user.run("warm.sh", "true")
    with alice.acting():
        flood = write(alice.home / "flood", {f"{number}.sh": "#SPOOL --after 0@\ntrue" for number in range(3000)})
        for path in flood.iterdir():
            path.rename(alice.inbox / path.name)
    status = bob.run("job.sh", "true")
    assert status["state"] == "completed"
    assert os.listdir(alice.inbox)
    for path in alice.inbox.iterdir():
        path.unlink(missing_ok=True)


def test_clients_that_never_read_hold_up_only_their_own_user(shared):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    alice.run("job.toml", f'command = "true {"x" * 100_000}"')
    with contextlib.ExitStack() as connections:
        for _ in range(MAX_CONNECTIONS):
            connection = connections.enter_context(socket.socket(socket.AF_UNIX))
            with alice.acting(), wire.address(shared.layout.socket) as address:
                connection.connect(address)
            connection.sendall(wire.encode({"ask": "find", "jobs": ["1"] * 20}))
        assert bob.run("job.sh", "true")["state"] == "completed"
        with pytest.raises(SpoolError, match="requests open already"):
            alice.ask("ping")
