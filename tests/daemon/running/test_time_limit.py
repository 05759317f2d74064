"""A running job's time limit can be changed, and the change holds whoever enforces it."""

import os
import signal

import psutil
import pytest

from harness import text_of, until
from spooler.executor import protocol
from spooler.model.errors import SpoolError
from spooler.model.status import seconds_of
from spooler.model.target import Key

SLEEP = "echo $$; exec sleep 600"


def update(spool, job, time):
    """Without spoolctl, whose start could take longer than a short limit."""
    return spool.ask("update", jobs=[str(job)], options={"time": time})


def seconds_run(job):
    return seconds_of(job["ended"]) - seconds_of(job["started"])


def restart(spool, pid):
    spool.crash()
    spool.start()


def kill_launcher(spool, pid):
    os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
    spool.when(1, reason_code="launcher_died")


def rebuild(spool, pid):
    spool.end()
    spool.layout.ledger.unlink()
    spool.start()


def stay_down(spool, pid):
    spool.crash()
    until(lambda: not psutil.pid_exists(pid))
    spool.start()


@pytest.mark.parametrize("then", [restart, kill_launcher, rebuild, stay_down])
def test_extended_job_runs_to_its_new_limit_and_no_further(spool, then):
    (pid,) = spool.pids(job := spool.submit("--time", "3s", "--command", SLEEP))
    update(spool, job, "+2s")
    then(spool, pid)
    ended = spool.final(job)
    assert (ended["state"], ended["request"]["time"]) == ("timeout", 5)
    assert ended["reason"].startswith("ran past its time limit of 5s") and seconds_run(ended) >= 4.9


@pytest.mark.parametrize("first", [None, restart, kill_launcher])
@pytest.mark.parametrize("limit", [[], ["--time", "1h"]], ids=["unlimited", "limited"])
def test_shortened_job_is_stopped_at_its_new_limit(spool, first, limit):
    (pid,) = spool.pids(job := spool.submit(*limit, "--command", SLEEP))
    if first:
        first(spool, pid)
    update(spool, job, "1s")
    assert spool.final(job)["state"] == "timeout"


def test_limit_can_be_lifted_and_the_jobs_status_file_follows(spool):
    lifted = spool.submit("--time", "3s", "--command", SLEEP)
    spool.pids(lifted)
    update(spool, lifted, None)
    assert spool.final(spool.submit("--time", "3s", "--command", SLEEP))["state"] == "timeout"
    assert spool.on_disk(spool.when(lifted, state="running"))["request"]["time"] is None


@pytest.mark.parametrize("setting", ["default_time", "max_time"])
def test_taking_the_limit_away_never_shortens_a_running_job(idle, setting):
    idle.configure(rest=f'[users]\n{setting} = "1h"').start().pids(job := idle.submit("--command", SLEEP))
    update(idle, job, "10h")
    assert "would be cut to the default limit of 1h" in idle.ctl("update", job, "--time", "none", code=1).stderr
    assert idle.status(job)["request"]["time"] == 10 * 3600


def test_limit_below_the_time_run_stops_the_job_with_its_grace_and_says_so(spool, gate):
    job = spool.submit(
        "--grace", "5m", "--command", f"trap 'echo saving; {gate.wait}; exit' TERM; echo $$; {gate.wait}"
    )
    spool.pids(job)
    assert "so it is being stopped" in spool.ctl("update", job, "--time", "1ms").stderr
    until(lambda: "saving" in spool.stdout(job))
    assert "has already reached its time limit" in spool.ctl("update", job, "--time", "+1h", code=1).stderr
    gate.open()
    assert spool.final(job)["state"] == "timeout"


def test_shortening_a_job_that_will_run_again_says_that_it_keeps_the_limit(spool):
    spool.pids(job := spool.submit("--time", "4h", "--requeue", 1, "--command", SLEEP))
    assert "keeps the limit of 1h in its further attempts" in spool.ctl("update", job, "--time", "1h").stderr
    assert not spool.ctl("update", job, "--time", "2h").stderr


def test_at_a_terminal_it_asks_before_such_a_limit_stops_a_job(spool):
    spool.pids(job := spool.submit("--command", SLEEP))
    ours, theirs = os.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs) as terminal:
        keyboard.write(b"n\n")
        assert "so that limit stops it" in spool.ctl("update", job, "--time", "1ms", stdin=terminal, code=1).stdout
        assert spool.status(job)["request"]["time"] is None
        assert spool.ctl("update", job, "--time", "1h", stdin=terminal).stdout.endswith(": time from none to 1h\n")


def test_only_the_time_of_a_running_job_changes_and_not_while_it_is_being_killed(spool):
    spool.pids(job := spool.submit("--command", f"trap '' TERM; {SLEEP}"))
    assert "only its time can be changed" in spool.ctl("update", job, "--time", "1h", "--mem", "1G", code=1).stderr
    spool.kill(job)
    assert "is being stopped" in spool.ctl("update", job, "--time", "1h", code=1).stderr
    assert "updated" not in spool.status(job)


def test_scheduler_plans_with_the_new_limit(spool, gate):
    spool.when(running := spool.submit("--time", "10m", "--command", gate.wait), state="running")
    spool.submit("--cpus", 2, "--", "true")
    spool.when(filler := spool.submit("--time", "1h", "--", "true"), reason_code="reserved")
    update(spool, running, "+2h")
    assert spool.final(filler)["state"] == "completed"


def test_limit_that_reached_only_the_record_before_a_crash_is_shown_by_the_next_daemon(spool):
    spool.pids(job := spool.submit("--time", "1h", "--command", SLEEP))
    spool.crash()
    with open(spool.layout.record(Key(job), 1), "ab") as record:
        record.write(protocol.line(time_limit=protocol.TimeLimit(7200.0)))
    spool.start().when(job, request={"cpus": 1, "mem": None, "gpus": 0, "time": 7200})
    assert spool.ask("history", job=str(job))["entries"][-1]["reason"] == "time from 1h to 2h"


def test_endless_extensions_are_refused_before_the_record_is_too_long_to_kill_the_job(spool):
    spool.pids(job := spool.submit("--time", "1h", "--command", SLEEP))
    with pytest.raises(SpoolError, match="changed as often as one attempt can"):
        for _ in range(1000):
            update(spool, job, "+1s")
    assert spool.status(job)["request"]["time"] > 3600 + 150
    assert len(text_of(spool.layout.record(Key(job), 1))) < protocol.MAX_RECORD * 0.6
    spool.kill(job)
    assert spool.final(job)["signal"] == signal.SIGTERM
