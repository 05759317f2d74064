"""The ``requeue`` option, and what a status says of earlier attempts."""

import json
import os

import psutil

import spooler
from harness import until
from spooler.model.events import Change, Event, transition
from spooler.model.states import State
from spooler.model.status import EARLIER_ATTEMPTS, Status, timestamp


def by_attempt(*lines):
    return f"case $SPOOL_ATTEMPT in {' '.join(f'{n}) {line};;' for n, line in enumerate(lines, 1))} esac"


def states(status):
    return [attempt["state"] for attempt in status["attempts"]]


def test_a_job_that_times_out_is_requeued_with_no_back_off_until_none_is_left(idle):
    spool = idle.configure(top='retry_backoff = "10m"').start()
    status = spool.run("a.toml", 'command = "sleep 600"\ntime = "0.2s"\nrequeue = 2')
    assert (states(status), status["requeues_left"]) == (["timeout"] * 3, 0)
    assert spool.on_disk(status) == status
    spool.ctl("pause")
    spool.ctl("retry", 1)
    assert spool.status(1)["requeues_left"] == 2


def test_a_job_that_is_lost_is_requeued(spool):
    job = spool.drop("a.sh", f"#SPOOL --requeue 1\n{by_attempt('echo $$; exec sleep 600', 'true')}")
    process = psutil.Process(*spool.pids(job))
    process.parent().kill()
    spool.when(job, reason_code="launcher_died")
    process.kill()
    assert states(spool.final(job)) == ["lost", "completed"]


def test_a_crash_uses_no_requeue(spool):
    status = spool.final(spool.submit("--requeue", 2, "--", "false"))
    assert status.items() >= {"state": "failed", "attempt": 1, "requeues_left": 2}.items()


def test_a_timeout_uses_a_requeue_before_a_retry(idle):
    spool = idle.configure(top="retry_backoff = 0").start()
    line = by_attempt("sleep 600", "exit 3", "sleep 600", "true")
    status = spool.final(spool.submit("--time", "2s", "--requeue", 1, "--retries", 2, "--command", line))
    assert states(status) == ["timeout", "failed", "timeout", "completed"]
    assert (status["requeues_left"], status["retries_left"]) == (0, 0)
    shown = spool.ctl("status", 1).stdout
    assert "attempt 1  reached its time limit of 2s;" in shown and "attempt 2  failed (exit code 3);" in shown
    assert json.loads(spool.ctl("status", 1, "--json").stdout)[0]["attempts"] == status["attempts"]


def test_a_job_that_is_killed_past_its_time_limit_is_not_requeued(spool, gate):
    line = f"trap 'echo $$; {gate.wait}; exit' TERM; sleep 600 & wait"
    spool.pids(job := spool.submit("--time", "2s", "--requeue", 1, "--command", line))
    spool.kill(job)
    gate.open()
    assert spool.final(job).items() >= {"state": "cancelled", "attempt": 1}.items()


def test_each_task_has_its_own_requeues_and_a_future_sees_only_the_last_attempt(spool):
    def slow_at_first(value):
        import time

        time.sleep(600 if os.environ["SPOOL_ATTEMPT"] == "1" else 0)
        return value

    executor = spooler.Spool(spool.root, snapshot=False).options(time="2s", requeue=1)
    assert list(executor.map(slow_at_first, "ab", timeout=40)) == ["a", "b"]
    assert [states(task) for task in spool.tasks(1)] == [["timeout", "completed"]] * 2
    assert "attempts" not in spool.status(1)


def test_a_rebuild_keeps_the_requeues_that_are_left(spool, gate):
    line = by_attempt("sleep 600", f"echo $$; trap '' TERM; {gate.wait}")
    job = spool.submit("--time", "1s", "--grace", "1h", "--requeue", 2, "--command", line)
    status = spool.when(job, state="running", attempt=2)
    until(lambda: spool.on_disk(status) == status and spool.stdout(job))
    spool.end()
    spool.layout.ledger.unlink()
    assert spool.start().status(job).items() >= {"state": "running", "attempt": 2, "requeues_left": 1}.items()


def test_a_rebuild_keeps_the_earlier_attempts_but_not_one_that_was_tampered_with(spool):
    status = spool.run("a.toml", 'command = "sleep 600"\ntime = "50ms"\nrequeue = 2')
    spool.end()
    spool.layout.ledger.unlink()
    status["attempts"][0]["usage"]["cpu_seconds"] = float("nan")
    (spool.folder(status) / "status.json").write_text(json.dumps(status))
    assert spool.start().status(1)["attempts"] == status["attempts"][1:]


def test_a_status_keeps_only_its_latest_attempts_and_shows_other_users_none():
    job = Status(1, "name", "ada", State.QUEUED, "", "", drop="name")
    for _ in range(EARLIER_ATTEMPTS + 5):
        start = Change(Event.START, fields={"started": timestamp()})
        for change in (start, Change(Event.TIME_OUT, reason="late"), Change(Event.REQUEUE)):
            job, _ = transition(job, change)
    assert [each["attempt"] for each in job.to_json()["attempts"]] == list(range(6, EARLIER_ATTEMPTS + 6))
    assert Status.from_json(json.loads(job.encode())) == job == Status.unpack(json.loads(job.pack()))
    assert "attempts" not in job.public().to_json()
