"""Who is killed when a cgroup that holds the whole spool runs out of memory, and what they are told."""

import os
import signal
from pathlib import Path

import pytest

from harness import Gate, needs_root, skip_without_cgroups, until, write
from spooler.executor import protocol
from spooler.executor.protocol import Cgroup
from spooler.executor.system import cgroup
from spooler.executor.system.oom import OomWatch
from spooler.host.cgroups import own_folders

pytestmark = needs_root

MACHINE = 400 << 20
TAKE = "import os, time; x = b'x' * ({} << 20); print(os.getpid(), flush=True); time.sleep(600)"


def take(megabytes):
    return f'/usr/bin/python3 -S -c "{TAKE.format(megabytes)}"'


@pytest.fixture
def small_machine():
    """A function that starts a spool whose processes have ``MACHINE`` bytes between them."""
    skip_without_cgroups()
    own = own_folders().get("memory")
    folder = own and own / f"spooler-test-{os.getpid()}"

    def start(spool):
        spool.configure(cpus=4, capacity=f'mem = "{MACHINE >> 20}M"')
        if folder:  # under v2, systemd gives the daemon a scope of its own
            folder.mkdir()
        spool.start(preexec_fn=lambda: folder and (folder / "tasks").write_text("0"))
        parent = Path(spool.doctor()["means"].partition("beneath ")[2])
        assert parent.name.startswith("spooler-")
        if not folder:
            (parent / "memory.swap.max").write_text("0")
        else:
            (parent / "memory.swappiness").write_text("0")
        (parent / ("memory.limit_in_bytes" if folder else "memory.max")).write_text(str(MACHINE))
        return spool

    yield start
    if folder:
        until(lambda: not folder.exists() or cgroup.remove(Cgroup(1, str(folder), str(folder), None, None)))


@pytest.fixture(params=["personal", "shared"])
def users(request, small_machine):
    """Two users, who are one on a personal spool."""
    if request.param == "personal":
        spool = small_machine(request.getfixturevalue("idle"))
        return spool, spool
    spool = small_machine(request.getfixturevalue("shared"))
    return spool.user("alice"), spool.user("bob")


@pytest.mark.parametrize("processes", [1, 8])
def test_job_that_booked_nothing_goes_first_however_small_its_processes_are(users, processes):
    alice, bob = users
    alice.pids(alice.drop("booked.sh", f"#SPOOL --mem 290M\n{take(260)}"))
    status = bob.run("unbooked.sh", f"{take(200 // processes)} &\n" * processes + "wait")
    assert (status["state"], status["reason_code"]) == ("out_of_memory", "machine_mem")
    assert status["reason"].startswith("killed when the spool as a whole ran out of memory")
    assert alice.status("booked.sh")["state"] == "running"


@pytest.mark.parametrize("launcher", ["alive", "dead"])
def test_job_near_its_limit_is_not_blamed_when_the_spool_runs_out(users, launcher):
    """Its page cache has touched the limit too. The other job has lowered its own score, and so survives."""
    alice, bob = users
    gate = Gate(alice.root.parent / "gate")
    read = "truncate -s 300M file; cat file > /dev/null"
    launcher_pid, _ = alice.pids(alice.drop("near.sh", f"#SPOOL --mem 250M\necho $PPID; {read}; {take(220)}"), 2)
    if launcher == "dead":
        os.kill(launcher_pid, signal.SIGKILL)
        alice.when("near.sh", reason_code="launcher_died")
    bob.pids(bob.drop("other.sh", f"echo 0 > /proc/$$/oom_score_adj; echo 1; {gate.wait}; {take(200)}"))
    gate.open()
    status = alice.final("near.sh")
    assert (status["state"], status["reason_code"]) == ("out_of_memory", "machine_mem")
    assert "the spool as a whole" in status["reason"]


@pytest.mark.parametrize("before", ["", "sleep 0.3"], ids=["at once", "after the launcher's first look"])
def test_job_over_its_own_limit_is_told_so_after_the_spool_ran_out_under_another(users, before):
    alice, bob = users
    gate = Gate(alice.root.parent / "gate")
    alice.pids(alice.drop("early.sh", f"#SPOOL --mem 20M\necho 1; {gate.wait}; tail /dev/zero"))
    assert bob.run("unbooked.sh", "tail /dev/zero")["reason_code"] == "machine_mem"
    gate.open()
    alice.drop("late.sh", f"#SPOOL --mem 8M\n{before}\ntail /dev/zero")
    assert [alice.final(job)["reason_code"] for job in ("early.sh", "late.sh")] == ["mem", "mem"]


@pytest.mark.parametrize(
    ("own", "above", "cause"), [(1, 3, protocol.MEMORY), (0, 4, protocol.SPOOL_MEMORY), (0, 3, protocol.MACHINE_MEMORY)]
)
def test_cause_needs_no_peak_under_v2(tmp_path, own, above, cause):
    """The files are those of Linux 5.15, which has no memory.peak. The spool has run out three times before."""
    events = "low 0\nhigh 0\nmax 35\noom {}\noom_kill {}\n".format
    job = {"memory.events": events(0, 0), "memory.max": "8192\n", "memory.stat": "anon 4096\nfile 0\n"}
    spool = write(tmp_path / "spool", {"cgroup.procs": "", "memory.events.local": events(3, 0), "job": job})
    group = Cgroup(2, *[str(spool / "job")] * 3, None)
    watch = OomWatch(group)
    assert not watch.cause()
    write(spool / "memory.events.local", events(above, 0))
    assert not watch.cause()
    write(spool / "job/memory.events", events(own, 1))
    assert watch.cause() == cause
    assert cgroup.PeakMemory(group).final(met_limit=bool(own)) == (8192 if own else 4096)
