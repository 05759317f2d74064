import contextlib
import json
import os
import shutil
import signal
import sqlite3
import time

import psutil
import pytest

from harness import bundle, is_alive, text_of, until
from spooler.executor import protocol
from spooler.executor.system import cgroup
from spooler.host.machine import boot_id


def wait_for(path, value):
    print(os.getpid())
    while not os.path.exists(path):
        time.sleep(0.02)
    return value


def launcher_of(pid):
    return psutil.Process(pid).ppid()


def end(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(is_alive, pids)))


def pretend_reboot(spool):
    for record in spool.layout.records.iterdir():
        if group := protocol.parse(record.read_bytes()).cgroup:
            until(lambda group=group: cgroup.kill(group) or cgroup.remove(group))
        record.write_text(record.read_text().replace(boot_id(), "an-earlier-boot"))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["kill-9", "stop"])
def test_restart_adopts_running_jobs_and_goes_on_with_the_queue(spool, gate, how):
    spool.drop("long.sh", f"#SPOOL --cpus 2\necho $$; {gate.wait}; exit 3")
    queued = [spool.drop(f"{number}.sh", f"echo {number} >> {spool.scratch}/ran") for number in range(3)]
    (pid,) = spool.pids("long.sh")
    spool.when(queued[-1], state="queued")
    spool.end(how)
    spool.start()
    assert spool.run("free.sh", "#SPOOL --cpus 9\ntrue")["state"] == "rejected"  # the scheduler has had its turn
    assert [job["state"] for job in spool.jobs()[:4]] == ["running", "queued", "queued", "queued"]
    assert is_alive(pid)
    gate.open()
    assert (spool.final("long.sh")["exit_code"], spool.stdout("long.sh")) == (3, f"{pid}\n")
    assert [spool.final(name)["state"] for name in queued] == ["completed"] * 3
    assert sorted((spool.scratch / "ran").read_text().split()) == ["0", "1", "2"]


def test_true_endings_are_recorded_for_jobs_that_end_while_the_daemon_is_down(idle, gate):
    spool = idle.configure(cpus=3).start()
    spool.drop("seven.sh", f"echo $$; {gate.wait}; exit 7")
    spool.drop("segfault.sh", f"ulimit -c 0; echo $$; {gate.wait}; kill -SEGV $$")
    spool.drop("function", bundle(wait_for, str(gate.path), 42))
    launchers = [launcher_of(spool.pids(job)[0]) for job in ("seven.sh", "segfault.sh", "function")]
    spool.crash()
    gate.open()
    until(lambda: not any(map(is_alive, launchers)))
    spool.start()
    assert (spool.final(1)["state"], spool.final(1)["exit_code"]) == ("failed", 7)
    assert spool.final(2)["signal"] == signal.SIGSEGV
    assert (spool.final(3)["state"], spool.result(3)) == ("completed", 42)
    assert (
        spool.final(1)["ended"] < spool.log().split(" INFO    Spooler")[1][-24:]
    )  # when it ended, not when we learned
    until(lambda: not os.listdir(spool.layout.records))


def test_adopted_job_can_be_killed_and_the_grace_holds_with_no_daemon(spool):
    spool.drop("stubborn.sh", "trap '' TERM; echo $$; while :; do sleep 0.05; done")
    (pid,) = spool.pids("stubborn.sh")
    spool.crash()
    spool.start().kill(1, grace=1)
    spool.crash()
    until(lambda: not is_alive(pid))
    assert (spool.start().final(1)["state"], spool.final(1)["signal"]) == ("cancelled", signal.SIGKILL)


def test_job_whose_launcher_dies_stays_booked_until_it_is_gone_and_is_then_lost(limited, gate):
    spool = limited.start()
    spool.drop("long.sh", f"#SPOOL --cpus 2\necho $$; (setsid sleep 600 & echo $!); {gate.wait}")
    spool.drop("next.sh", "true")
    pid, stray = spool.pids("long.sh", 2)
    end(launcher_of(pid))
    spool.when(1, state="running", reason_code="launcher_died")
    assert spool.status(2)["state"] == "queued"
    gate.open()
    assert (spool.final(1)["state"], spool.final(1)["exit_code"]) == ("lost", None)
    assert not is_alive(stray)
    assert spool.final(2)["started"] >= spool.final(1)["ended"]
    assert spool.stdout(1) == f"{pid}\n{stray}\n"


def test_job_whose_launcher_died_can_be_killed(limited):
    spool = limited.start()
    spool.drop("long.sh", "trap '' TERM; echo $$; sleep 600")
    (pid,) = spool.pids("long.sh")
    end(launcher_of(pid))
    spool.kill(1, grace=0.1)
    assert spool.final(1)["state"] == "cancelled"
    assert not is_alive(pid)


def test_function_that_outlives_its_launcher_keeps_its_outcome(spool, gate):
    spool.drop("function", bundle(wait_for, str(gate.path), 42))
    end(launcher_of(spool.pids("function")[0]))
    gate.open()
    assert (spool.final(1)["state"], spool.result(1)) == ("completed", 42)


def test_idle_launcher_that_died_costs_no_job(spool):
    end(int(spool.stdout(spool.run("first.sh", "echo $PPID"))))
    assert spool.run("second.sh", "true")["state"] == "completed"


def test_launcher_sits_out_the_signals_of_a_logout_or_a_pkill(spool, gate):
    spool.drop("long.sh", f"echo $PPID; {gate.wait}")
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        os.kill(spool.pids("long.sh")[0], number)
    gate.open()
    assert spool.final(1)["state"] == "completed"


@pytest.mark.parametrize("record_survives", [True, False])
def test_attempt_that_a_power_cut_ended_is_lost_and_not_run_again(spool, record_survives):
    spool.drop("long.sh", "#SPOOL --cpus 2\necho $$; exec sleep 600")
    spool.drop("next.sh", "true")
    (pid,) = spool.pids("long.sh")
    spool.when("next.sh", state="queued")
    spool.crash()
    end(launcher_of(pid), pid)
    pretend_reboot(spool)
    if not record_survives:
        shutil.rmtree(spool.layout.records)
    spool.start()
    assert spool.final(2)["state"] == "completed"
    assert (spool.final(1)["state"], spool.stdout(1)) == ("lost", f"{pid}\n")


@pytest.mark.parametrize("daemon_ends", ["first", "last"])
def test_job_that_exits_0_on_a_shutdowns_term_is_lost(spool, daemon_ends):
    spool.drop("polite.sh", "trap 'exit 0' TERM; echo $$; while :; do sleep 0.05; done")
    (pid,) = spool.pids("polite.sh")
    launcher = launcher_of(pid)
    if daemon_ends == "first":
        spool.end()
    for process in (launcher, pid):
        os.kill(process, signal.SIGTERM)
    until(lambda: "ending" in spool.layout.record(1, 1).read_text())
    spool.end()
    until(lambda: not is_alive(launcher))
    pretend_reboot(spool)
    assert (spool.start().final(1)["state"], spool.final(1)["reason_code"]) == ("lost", "reboot")


def test_status_files_that_a_power_cut_emptied_are_written_again(spool):
    status = spool.run("job.sh", "exit 4")
    spool.crash()
    (spool.folder(status) / "status.json").write_text("")
    (spool.outbox / "job.sh").unlink()
    spool.start()
    assert json.loads((spool.outbox / "job.sh/status.json").read_text()) == status


def test_second_daemon_is_refused(spool):
    refusal = spool.ctl("daemon", code=1).stderr.splitlines()[-1]
    assert refusal == f"spoolctl: a daemon is already running on {spool.root} (pid {spool.daemon.pid})"
    assert spool.log().count("starting on") == 1
    assert spool.run("job.sh", "true")["state"] == "completed"


def test_daemon_stops_when_its_lock_is_removed(spool):
    shutil.rmtree(spool.layout.state)
    assert spool.daemon.wait() == 1
    assert "daemon.lock was removed" in text_of(spool.scratch / "daemon.stderr")


def test_ledger_of_a_newer_format_is_refused_and_left_as_it_is(spool):
    spool.end()
    with contextlib.closing(sqlite3.connect(spool.layout.ledger)) as ledger:
        ledger.execute("PRAGMA user_version = 99")
    before = spool.layout.ledger.read_bytes()
    assert "has format 99, from a newer Spooler" in spool.ctl("start", code=1).stderr
    assert spool.layout.ledger.read_bytes() == before


def test_ids_are_not_used_again_after_the_ledger_is_deleted(spool):
    spool.run("job.sh", "echo first")
    spool.end()
    shutil.rmtree(spool.layout.state)
    assert spool.start().run("job.sh", "echo second")["id"] == 2
    assert (spool.outbox / "job.sh@1/stdout.log").read_text() == "first\n"
