"""The command that runs when a job ends: what it gets, what bounds it, and that it runs once."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from harness import SPOOLCTL, is_alive, needs_cgroups, text_of, until, write
from receivers import daemon_with, settle

SHORT_LIMITS = (
    "from spooler.daemon.notifying import delivery, notifier_process as process; "
    "delivery.ON_END_TAKES, process._OVERTIME = 1, 4"
)


def log_of(spool, job):
    return text_of(spool.folder(job) / "on_end.log")


def test_it_gets_the_status_the_directory_and_the_environment_and_sees_the_job_as_ended(spool):
    work = write(spool.scratch / "work", {})
    line = f'cat > got.json; echo "$A $B [$CUDA_VISIBLE_DEVICES]"; {SPOOLCTL} status $SPOOL_JOB_ID --json > seen.json'
    job = spool.submit("--on-end", line, "--env", "A=1", "--command", "exit 3", env={"B": "2"}, cwd=work)
    status = settle(spool, job)
    assert (json.loads(text_of(work / "got.json")), status["exit_code"]) == (status, 3)
    assert json.loads(text_of(work / "seen.json"))[0]["state"] == "failed"
    assert log_of(spool, job) == "1 2 []\n"


def test_it_runs_once_for_a_sweep_and_for_a_run_of_attempts_and_again_after_a_retry(idle):
    spool = idle.configure(top='retry_backoff = "10ms"').start()
    sweep = spool.submit("--on-end", "echo ran", "--array", "0-3", "--cwd", "case{id}", "--", "true")
    job = spool.submit("--on-end", "echo ran", "--retries", 2, "--", "false")
    settle(spool, sweep, job)
    assert (log_of(spool, sweep), log_of(spool, job)) == ("ran\n", "ran\n")
    spool.ctl("retry", job)
    settle(spool, job)
    assert log_of(spool, job) == "ran\nran\n"


def test_it_runs_for_a_job_that_could_not_start_or_was_rejected_but_not_past_the_cap_on_the_queue(idle):
    spool = idle.configure(rest="[users]\nqueued = 1").start()
    for number, option in enumerate(('python = "/no/python"', 'cwd = "/no/folder"', "cpus = 999")):
        status = settle(spool, spool.drop(f"{number}.toml", f'command = "true"\non_end = ["pwd"]\n{option}'))
        assert status["state"] != "completed" and log_of(spool, status).endswith(f"{spool.folder(status)}\n")
    spool.submit("--hold", "--", "true")
    status = settle(spool, spool.drop("more.toml", 'command = "true"\non_end = ["pwd"]'))
    assert (status["reason_code"], log_of(spool, status)) == ("too_many", "")


def test_with_a_snapshot_it_finds_the_new_files_in_the_project_as_the_message_says(spool, hook):
    project = write(spool.scratch / "project", {"train.sh": "echo weights > model"})
    subprocess.run(["git", "init", "-q", project], check=True)
    flags = "--snapshot", "--notify", hook.url, "--on-end", "pwd; cat model"
    status = settle(spool, spool.submit(*flags, "train.sh", cwd=project))
    assert log_of(spool, status) == f"{project}\nweights\n"
    assert f"note: moved to {project}: model" in hook.message()["message"]


def test_failure_is_noted_and_changes_nothing_else(spool):
    job = spool.submit("--on-end", "head -c 3000000 /dev/zero; exit 7", "--", "true")
    before, after = spool.final(job), settle(spool, job)
    assert after == before | {"notes": ["on_end exited with code 7; its output is in on_end.log"]}
    assert log_of(spool, job) == "\0" * 2**20 + "\nspooler: output past 1M is not kept\n"
    status = settle(spool, spool.drop("a.toml", 'command = "true"\non_end = ["no-such-program"]'))
    assert status["notes"] == ["on_end could not start: no-such-program: No such file or directory"]


@pytest.mark.parametrize("kind", [[], ["--array", "0-1"]], ids=["job", "sweep"])
def test_failure_of_an_earlier_run_stays_only_in_the_history(spool, kind):
    job = spool.submit(*kind, "--on-end", "test -e mended", "--", "false")
    assert settle(spool, job)["notes"] == ["on_end exited with code 1; its output is in on_end.log"]
    (spool.scratch / "mended").touch()
    spool.ctl("retry", job)
    assert settle(spool, job)["notes"] == []
    assert "notification_fails" in [entry["event"] for entry in spool.ask("history", job="1")["entries"]]


def test_it_is_killed_at_its_limit_and_leaves_no_process(limited):
    spool = limited.start(daemon_with(SHORT_LIMITS))
    lines = (
        "setsid sleep 600 & echo $!",
        "setsid sleep 600 & echo $!; wait",
        "echo $$; kill -STOP $PPID; exec sleep 600",
    )
    jobs = [spool.submit("--on-end", line, "--", "true") for line in lines]
    settle(spool, *jobs)
    notes = [" ".join(spool.status(job)["notes"]) for job in jobs]
    assert notes[:2] == ["", "on_end was killed at its time limit of 1s; its output is in on_end.log"]
    assert notes[2].startswith("on_end was cut short")
    until(lambda: not any(is_alive(int(pid)) for job in jobs for pid in log_of(spool, job).split()))


def test_its_memory_is_limited(limited):
    spool = limited.start(daemon_with("from spooler.daemon.notifying import delivery; delivery.MEMORY = 99 << 20"))
    line = f"exec {sys.executable} -c 'import time; data = b\"x\" * (200 << 20); time.sleep(600)'"
    (note,) = settle(spool, spool.submit("--on-end", line, "--", "true"))["notes"]
    assert "99M of memory" in note


def test_it_outlives_a_crash_of_the_daemon_and_does_not_run_twice(spool, gate):
    jobs = [spool.submit("--on-end", f"echo began; {gate.wait}; exit 5", "--", "true") for _ in range(3)]
    until(lambda: [spool.final(job) and log_of(spool, job) for job in jobs].count("began\n") == 2)
    spool.crash()
    spool.start()
    gate.open()
    settle(spool, *jobs)
    for job in jobs:
        assert log_of(spool, job) == "began\n"
        assert spool.status(job)["notes"] == ["on_end exited with code 5; its output is in on_end.log"]


@needs_cgroups
def test_one_that_dies_with_the_daemon_is_noted_and_not_run_again(spool):
    job = spool.submit("--on-end", "echo $$ $PPID; exec sleep 600", "--", "true")
    command, notifier = map(int, until(lambda: log_of(spool, job)).split())
    spool.crash()
    os.kill(notifier, signal.SIGKILL)
    (note,) = settle(spool.start(), job)["notes"]
    assert note.startswith("on_end was cut short, and is not run again")
    assert log_of(spool, job) == f"{command} {notifier}\n" and not is_alive(command)


@needs_cgroups
def test_next_daemon_removes_its_cgroup_even_without_its_record(spool, gate):
    job = spool.submit("--on-end", f"echo $PPID; {gate.wait}", "--", "true")
    notifier = int(until(lambda: log_of(spool, job)))
    spool.end()
    gate.open()
    until(lambda: not is_alive(notifier))
    shutil.rmtree(spool.layout.state)
    assert spool.cgroups()
    spool.start()
    until(lambda: not spool.cgroups())


def test_default_that_submits_a_job_is_not_given_to_that_job(spool):
    (spool.home / ".config/spooler").mkdir(parents=True)
    write(spool.home / ".config/spooler/defaults.toml", f'on_end = "{SPOOLCTL} submit -- true"')
    settle(spool, spool.submit("--", "true", env={"XDG_CONFIG_HOME": ""}))
    assert "on_end" not in spool.final(2)
