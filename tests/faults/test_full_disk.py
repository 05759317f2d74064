"""A real filesystem, filled to its last block or its last inode."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

import spooler
from faults.rig import Filler, on_both_kinds
from harness import bundle, is_alive, preforked_process_of, text_of, until
from spooler.executor.system.claims import CLAIMS
from spooler.executor.system.disk import WAITS_FOR_ROOM, WAITS_TO_START
from spooler.model.errors import SpoolError


@pytest.fixture
def root(small_disk):
    subprocess.run(["mount", "-o", "remount,nr_inodes=500", small_disk], check=True)
    return small_disk / "spool"


@pytest.fixture
def filler(rig, small_disk):
    filler = Filler(small_disk)
    yield filler
    filler.remove()


@pytest.mark.parametrize("what", ["blocks", "inodes"])
def test_jobs_go_on_submits_fail_clearly_and_work_resumes_by_itself(rig, promises, filler, gate, what):
    witness, daemon = promises.witness, rig.configure(cpus=2).start().pid()
    promises.drop("function", bundle(witness.function("function", then=gate.function)))
    promises.script("command", then=f"{gate.wait}; touch {rig.scratch}/went-on; exit 7")
    until(lambda: witness.has_run("function") and witness.has_run("command"))
    rig.when(promises.script("queued"), reason_code="cpus")
    (rig.inbox / ".late").write_text(f"#!/bin/sh\n{witness.command('late')}")
    filler.fill(what)

    said = rig.ctl("submit", "--name", "refused", "--", "true", code=1).stderr
    assert "nothing was submitted" in said and "No space left on device" in said
    with pytest.raises(SpoolError, match=r"nothing was submitted.*No space left on device"):
        spooler.Spool(rig.root, snapshot=False).options(name="refused").submit(abs, 1)
    promises.refused.add("refused")
    (rig.inbox / ".late").rename(rig.inbox / "late")
    promises.acknowledged.add("late")
    reason = rig.when("late", reason_code="stuck")["reason"]
    assert "disk is full" in reason or "No space left" in reason
    gate.open()
    until((rig.scratch / "went-on").exists)
    rig.skip(60)
    assert "function" in rig.ctl("status").stdout

    filler.remove()
    jobs = promises.check_new()
    assert [job["exit_code"] for job in jobs] == [0, 7, 0, 0]
    assert rig.pid() == daemon
    promises.check()


def test_function_whose_result_does_not_fit_says_that_it_waits_for_room(rig, promises, filler, small_disk):
    (small_disk / "filler").mkdir()
    (small_disk / "filler/most").write_bytes(bytes(4 << 20))
    rig.start()
    promises.drop("large", bundle(promises.witness.function("large", size=4 << 20)))
    waiting = rig.hurry(lambda: (status := rig.status("large"))["reason_code"] == "disk" and status)
    assert "waiting for room" in waiting["reason"] and "result" in waiting["reason"]
    until(lambda: rig.on_disk(waiting)["reason_code"] == "disk")
    assert rig.restart().status("large")["reason_code"] == "disk"
    assert rig.final(promises.script("other"))["state"] == "completed"
    filler.remove()
    assert rig.final("large")["state"] == "completed"
    promises.check()


@pytest.mark.parametrize("what", ["blocks", "inodes"])
def test_call_in_a_preforked_process_waits_for_room_and_runs_once(rig, promises, filler, what):
    promises.drop("first", bundle(promises.witness.function("first", then=lambda: print(os.getppid()))))
    preforked = preforked_process_of(int(rig.stdout(rig.start().final("first"))))
    os.kill(preforked, signal.SIGSTOP)
    promises.drop("second", bundle(promises.witness.function("second")))
    until(lambda: '"launcher"' in text_of(rig.layout.record(2, 1)))
    filler.fill(what)
    os.kill(preforked, signal.SIGCONT)
    until(lambda: psutil.Process(preforked).name() == (WAITS_TO_START if what == "inodes" else WAITS_FOR_ROOM))
    filler.remove()
    assert [job["state"] for job in promises.check()] == ["completed"] * 2


def test_automatic_chunks_wait_for_room_for_their_claims_and_make_each_call_once(rig, promises, filler, gate):
    count, held, witness = 1500, gate.function, promises.witness  # the claims take several blocks
    executor = spooler.Spool(rig.start().root, snapshot=False).options(name="calls")
    values = executor.map(witness.call("calls", lambda number, _: held()), range(count), chunksize="auto")
    until(lambda: len(witness.calls("calls")) == 2)
    running = [each for each in psutil.Process(rig.pid()).children(recursive=True) if holds_claims(each)]
    filler.fill()
    gate.open()
    until(lambda: [each.name() for each in running] == [WAITS_FOR_ROOM] * 2)
    assert sum(map(len, witness.calls("calls").values())) < count
    filler.remove()
    rig.hurry(lambda: rig.status("calls")["ended"])
    assert [len(data) for _, data, _ in values] == list(range(count))
    (sweep,) = promises.check()
    promises.check_calls(sweep, count)
    assert sweep["state"] == "completed"


def holds_claims(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(file.path.endswith(CLAIMS) for file in process.open_files())


def test_status_says_why_nothing_changes_while_the_ledger_cannot_be_written(rig, promises, filler, gate):
    rig.start()
    promises.script("ended", then=gate.wait)
    until(lambda: promises.witness.has_run("ended"))
    filler.fill()
    gate.open()
    until(lambda: any("disk is full" in line for line in rig.ask("notices")["lines"]))
    assert "disk is full" in (done := rig.ctl("status")).stdout + done.stderr
    filler.remove()
    assert [job["state"] for job in promises.check()] == ["completed"]
    assert not rig.ask("notices")["lines"]


@on_both_kinds
def test_jobs_that_end_on_a_full_disk_are_still_shown(rig, promises, filler):
    owner = rig.configure(cpus=1).start().owner("ended")
    (pid,) = rig.pids(promises.script("ended", then="echo $$; exec sleep 600"))
    waiting = rig.when(promises.script("withdrawn"), reason_code="cpus")
    filler.fill()
    rig.ctl("kill", waiting["id"], code=1)
    os.kill(pid, signal.SIGKILL)
    rig.when("ended", state="running", reason_code="disk")
    shown = owner.ctl("status").stdout
    assert "it failed, and the spool's disk cannot record that yet" in shown and "it was cancelled, and" in shown
    filler.remove()
    assert [job["state"] for job in promises.check()] == ["failed", "cancelled"]


def test_status_says_why_no_job_starts_while_there_is_no_inode(rig, promises, filler):
    rig.start().final(promises.script("job"))
    promises.check_new()
    filler.fill("inodes")
    rig.ask("retry", jobs=["job"], failed=False, limits={})
    until(lambda: any("cannot start jobs" in line for line in rig.ask("notices")["lines"]))
    filler.remove()
    assert [(job["state"], job["attempt"]) for job in promises.check()] == [("completed", 2)]


def test_job_that_fills_the_disk_can_be_killed(rig, promises, filler):
    rig.start()
    (pid,) = rig.pids(promises.script("hog", then="echo $$; exec sleep 600"))
    filler.fill()
    said = rig.ctl("kill", "--grace", "0", "hog", code=1).stderr
    assert "holds, but is not on the disk yet" in said and "disk is full" in said
    until(lambda: not is_alive(pid))
    filler.remove()
    assert [job["state"] for job in promises.check()] == ["cancelled"]


@pytest.mark.parametrize("what", ["blocks", "inodes"])
def test_clean_makes_room_on_a_full_disk(rig, promises, filler, what):
    rig.start()
    status = rig.final(promises.script("large", then="head -c 2000000 /dev/zero > data; touch $(seq 50)"))
    promises.check_new()
    filler.fill(what)
    promises.removed.add("large")
    rig.ctl("clean", "--yes", "large")
    assert not rig.folder(status).exists()
    assert rig.final(promises.script("next"))["state"] == "completed"
    promises.check()


@pytest.mark.soak
@pytest.mark.parametrize(("end", "what"), [("crash", "inodes"), ("end", "blocks")])
def test_daemon_starts_on_a_full_disk_and_adopts_its_jobs(rig, promises, filler, gate, end, what):
    rig.configure(cpus=1).start()
    promises.script("running", then=gate.wait)
    until(lambda: promises.witness.has_run("running"))
    rig.when(promises.script("queued"), reason_code="cpus")
    getattr(rig, end)()
    filler.fill(what)
    assert [job["state"] for job in rig.start().jobs()] == ["running", "queued"]
    gate.open()
    filler.remove()
    assert [job["state"] for job in promises.check()] == ["completed"] * 2


def test_retry_of_a_sweep_on_a_full_disk_holds_up_no_other_request(rig, promises, filler):
    rig.start().final(promises.script("sweep", then='[ "$SPOOL_ATTEMPT" = 2 ]', options="--array 0-1"))
    rig.when(promises.script("hog", then="exec sleep 600"), state="running")
    filler.fill()
    rig.ctl("kill", "hog", code=1)
    assert "repeat it later" in rig.ctl("retry", "sweep", code=1).stderr
    filler.remove()
    rig.final("hog")
    rig.ctl("retry", "sweep")
    assert [job["state"] for job in promises.check()] == ["completed", "cancelled"]


def test_daemon_that_finds_no_inode_says_so_and_harms_nothing(rig, promises, filler):
    rig.start().final(promises.script("job"))
    rig.end()
    filler.fill("inodes")
    assert "No space left on device" in rig.ctl("start", code=1).stderr.splitlines()[-1]
    filler.remove()
    assert [job["state"] for job in promises.check()] == ["completed"]
    assert "rebuil" not in rig.log()
