"""One user's own space is full, as under a quota, and the others' jobs go on."""

import gzip
import os
import pickle
import subprocess
from pathlib import Path

import psutil
import pytest

from faults.rig import on_a_shared_spool
from harness import Gate, bundle, needs_cgroups, until
from nvml import Driver, G

pytestmark = on_a_shared_spool


@pytest.fixture
def gate(rig):
    gate = Gate(rig.scratch / "gate")
    yield gate
    gate.open()


@pytest.fixture
def driver(rig, nvml_library):
    driver = Driver(rig.scratch / "driver")
    rig.env |= {"LD_LIBRARY_PATH": str(nvml_library), "NVML_STAND_IN": str(driver.path)}
    rig.configure(capacity="")
    return driver


def returns_with_no_room(promises, gate, name, options, **function):
    """Returns its pid, once it has the reason."""
    rig, then = promises.rig, function.pop("then", lambda: None)
    wait = gate.function
    function = promises.witness.function(
        name, then=lambda: (print(os.getpid(), flush=True), wait(), then()), **function
    )
    (pid,) = rig.pids(promises.drop(name, bundle(function) | {"job.toml": options}))
    rig.filler.fill()
    gate.open()
    rig.hurry(lambda: rig.status(name)["reason"] == "waiting for room on the disk for its result")
    return pid


def test_others_get_the_cpus_and_memory_of_a_function_that_waits_for_room_and_its_owner_does_not(rig, promises, gate):
    rig.configure(capacity='gpus = []\nmem = "1G"').start()
    later = rig.when(promises.script("full-later", options="--hold"), state="held")
    returns_with_no_room(promises, gate, "full", 'cpus = 2\nmem = "1G"')
    rig.ask("release", jobs=[str(later["id"])])
    for restart in range(2):
        assert rig.final(promises.script(f"other{restart}", options="--cpus 2 --mem 900M"))["state"] == "completed"
        assert "its owner's jobs" in rig.when("full-later", state="queued", reason_code="disk")["reason"]
        rig.restart()
    assert {job["state"] for job in promises.check()} == {"completed"}


@needs_cgroups
def test_job_that_only_claims_to_wait_is_throttled_until_it_books_its_cpus_again(rig, promises, gate):
    def quota():
        (group,) = (g for g in rig.attempts_cgroups() if any(g.glob("cpu.max")) or any(g.glob("cpu.cfs_quota_us")))
        return next(path for path in (group / "cpu.max", group / "cpu.cfs_quota_us") if path.exists()).read_text()

    name = "printf {} > /proc/$$/comm".format
    rig.start().drop("claims.sh", f"{name('spool-disk-full')}; {gate.wait}; {name('sh')}; sleep 600")
    rig.hurry(lambda: rig.status("claims.sh")["reason_code"] == "disk")
    assert (quota().split()[0], rig.ask("load")["cpus"][0]) == ("25000", 0)
    gate.open()
    rig.hurry(lambda: rig.status("claims.sh")["reason_code"] == "running")
    assert quota().split()[0] in ("-1", "max") and rig.ask("load")["cpus"][0] == 1


def test_function_lets_go_of_its_cards_and_ends_as_a_script_would(rig, promises, driver, gate):
    """An open file stands in for the driver's, which a process keeps for as long as it has used a card."""
    home = str(rig.full_user.home)

    def leave_things_open():
        import atexit
        import sys

        os.set_inheritable(os.open(f"{home}/card", os.O_CREAT), True)
        sys.log = gzip.open(f"{home}/log.gz", "wt")  # noqa: SIM115
        atexit.register(lambda: sys.log.write("at exit"))

    rig.start()
    pid = returns_with_no_room(promises, gate, "full", "gpus = 2\ncpus = 2", then=leave_things_open, size=300_000)
    assert f"{home}/card" not in [file.path for file in psutil.Process(pid).open_files()]
    assert gzip.decompress(Path(home, "log.gz").read_bytes()) == b"at exit"
    assert rig.final(promises.script("other", options="--gpus 2"))["allocation"]["gpus"] == [0, 1]
    assert [job["reason_code"] for job in promises.check()] == ["returned", "exit_code"]
    assert len(pickle.loads((rig.folder("full") / "result").read_bytes())[1]) == 300_000


@needs_cgroups
def test_result_too_large_to_copy_is_kept_and_so_is_the_card_that_its_process_is_on(rig, promises, driver, gate):
    rig.start()
    pid = returns_with_no_room(promises, gate, "full", 'gpus = 2\nmem = "60M"', size=40 << 20)
    assert "--keep-result" not in psutil.Process(pid).cmdline()
    driver.set(processes=[(0, pid, G)])
    rig.skip(5)
    assert rig.final(promises.script("one", options="--gpus 1"))["allocation"]["gpus"] == [1]
    reason = rig.when(promises.script("both", options="--gpus 2"), reason_code="gpus")["reason"]
    assert "GPU 0 is held by job 1, which waits for room on the disk" in reason
    driver.set()
    subprocess.run(["mount", "-o", "remount,size=50m", rig.space], check=True)
    assert {job["state"] for job in promises.check()} == {"completed"}


@pytest.mark.parametrize(("what", "options"), [("inodes", ""), ("blocks", "--output ~/out")])
def test_job_with_no_room_to_start_gives_up_its_cpus(rig, promises, what, options):
    rig.start().ask("pause", reason="")
    status = rig.when(promises.script("full", options=f"--cpus 2 {options}"), reason_code="paused")
    until(lambda: rig.on_disk(status) == status)
    rig.filler.fill(what)
    rig.ask("resume")
    rig.hurry(lambda: rig.status("full")["reason"] == "waiting for room on the disk to start")
    promises.script("other", options="--cpus 2")
    rig.hurry(lambda: promises.witness.has_run("other"))
    assert [job["reason_code"] for job in promises.check()] == ["cannot_start", "exit_code"]
    assert not promises.witness.has_run("full")
