"""Messages about a job's end read as English, and the command that they advise works."""

import re
import sys

import pytest

from spooler.client.output import state_in_words
from spooler.model.states import State
from spooler.model.status import Request, Status

HOG = [sys.executable, "-c", "import time; data = b'x' * 200_000_000; time.sleep(60)"]


@pytest.mark.parametrize(
    ("state", "code", "reason", "words"),
    [
        ("failed", "exit_code", "exit code 7", "failed: exit code 7"),
        ("failed", "exception", "failedError: x", "failed: failedError: x"),
        ("cancelled", "cancelled", "cancelled", "was cancelled"),
        ("cancelled", "cancelled", "cancelled before it started", "was cancelled before it started"),
        ("held", "held", "held until spoolctl release", "is held until spoolctl release"),
        ("queued", "cpus", "waiting for 2 CPUs", "is queued: waiting for 2 CPUs"),
        ("running", "stopping", "stopping", "is being stopped"),
        ("timeout", "time", "ran past its time limit of 2h; exit code 1", "reached its time limit of 2h"),
        ("timeout", "timeout", "timeout", "timed out"),  # another user's job
        ("out_of_memory", "mem", "ran out of memory: peak 1G", "ran out of memory: peak 1G"),
        ("out_of_memory", "machine_mem", "killed when the machine ran out", "was killed when the machine ran out"),
        ("lost", "reboot", "the machine restarted under it", "was lost: the machine restarted under it"),
    ],
)
def test_state_and_reason_make_one_sentence(state, code, reason, words):
    assert state_in_words(Status(7, "name", "user", State(state), reason, code, request=Request(time=7200))) == words


def follow(spool, message):
    return spool.ctl(*re.search("`spoolctl (.*)`", message)[1].split()).stdout


def test_timeout_advises_twice_the_time_up_to_what_the_spool_allows(idle):
    spool = idle.configure(rest='[users]\nmax_time = "0.5s"').start()
    spool.submit("--time", "0.2s", "--", "sleep", "60")
    message = spool.ctl("wait", 1, code=1).stderr
    advice = "continue it with `spoolctl retry 1 --time 0.4s`"
    assert message == f"spoolctl: job 1 (sleep) reached its time limit of 0.2s; {advice}\n"
    assert spool.ctl("result", 1, code=1).stderr == message
    assert "up to 0.4s" in follow(spool, message)
    assert "up to 0.5s" in follow(spool, spool.ctl("wait", 1, code=1).stderr)
    assert spool.ctl("wait", 1, code=1).stderr.endswith("; the spool allows no longer limit\n")


def test_out_of_memory_advises_twice_the_memory_up_to_what_the_spool_has(idle):
    spool = idle.configure(capacity='mem = "120M"').start()
    spool.submit("--mem", "50M", "--", *HOG)
    assert "100M of memory" in follow(spool, spool.ctl("wait", 1, code=1).stderr)
    assert "120M of memory" in follow(spool, spool.ctl("wait", 1, code=1).stderr)
    assert spool.ctl("wait", 1, code=1).stderr.endswith("; the spool allows no more memory\n")


def test_sweep_is_advised_to_retry_only_its_failed_tasks_and_a_cleaned_job_nothing(spool):
    spool.submit("--time", "1s", "--array", "0-1", "--command", "[ {task} = 0 ] || sleep 60")
    message = spool.ctl("wait", 1, code=1).stderr
    assert "`spoolctl retry 1.1 --time 2s`" in spool.ctl("wait", "1.1", code=1).stderr
    assert "`spoolctl retry 1 --failed --time 2s`" in message and "1/2 done" in follow(spool, message)
    spool.final(1)
    spool.ctl("clean", "--yes")
    assert "retry" not in spool.ctl("wait", 1, code=1).stderr
