"""The ``signal`` option warns a job ahead of its time limit."""

import os
import signal
import sys
import time

import psutil
import pytest

import spooler
from harness import until, write
from spooler.executor.protocol import Signalled
from spooler.executor.system.early_signal import EarlySignal

CATCHER = """
import os, signal, time
def on_signal(*_):
    os.write(1, b"signalled\\n" if os.getpid() == main else b"a worker got it\\n")
main = os.getpid()
signal.signal(signal.SIGUSR1, on_signal)
if os.fork():
    print(main)
time.sleep(600)
"""
CATCH = f"{sys.executable} catcher.py"


@pytest.fixture(autouse=True)
def catcher(tmp_path):
    write(tmp_path / "catcher.py", CATCHER)


def started(spool, line, option="USR1@1h"):
    """Returns a job whose signal is an hour away, and the pid that it printed."""
    job = spool.submit("--time", "2h", "--signal", option, "--command", line)
    return job, *spool.pids(job)


def update(spool, job, limit):
    spool.ask("update", jobs=[str(job)], options={"time": limit})


def lines_after(spool, job, signals):
    """Returns all that a job has printed after its pid, once it has had so many signals and has then been killed."""
    until(lambda: spool.stdout(job).count("signalled") >= signals)
    spool.kill(job)
    spool.final(job)
    return spool.stdout(job).splitlines()[1:]


def test_the_signal_comes_before_the_limit_with_the_daemon_down(spool):
    job = spool.submit("--time", "4s", "--signal", "USR1@1s", "--", *CATCH.split())
    (pid,), log = spool.pids(job), spool.folder(job) / "stdout.log"
    spool.crash()
    until(lambda: not psutil.pid_exists(pid))
    assert log.read_text().splitlines()[1:] == ["signalled"]
    assert spool.start().final(job).items() >= {"state": "timeout", "notes": []}.items()


def test_a_function_gets_the_signal_and_may_finish_after_it(spool):
    def wait_for_signal():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        return int(signal.sigwait([signal.SIGUSR2]))

    job = spooler.Spool(spool.root, snapshot=False).options(time="1h", signal="USR2@59m58s").submit(wait_for_signal)
    assert job.result(40) == signal.SIGUSR2


@pytest.mark.parametrize(
    "line",
    [
        f"exec {CATCH}",
        f"{CATCH} | cat; true",
        f"trap 'echo cleaned >&2' EXIT; {CATCH}; true",
        "trap 'echo signalled' USR1; echo $$; while :; do sleep 600 & wait; done",
    ],
    ids=["first", "under-a-shell", "under-an-exit-trap", "a-trap"],
)
def test_only_the_outermost_process_that_catches_the_signal_gets_it(spool, line):
    job, _ = started(spool, line)
    update(spool, job, "1h")
    assert lines_after(spool, job, 1) == ["signalled"]
    assert spool.status(job)["state"] == "cancelled"


def test_a_script_for_slurm_gets_its_signal_under_srun(spool):
    script = write(spool.scratch / "a.sh", f"#!/bin/bash\n#SBATCH --time=120 --signal=SIGUSR1@3600\nsrun {CATCH}\ntrue")
    spool.pids(job := spool.submit(script))
    update(spool, job, "1h")
    assert lines_after(spool, job, 1) == ["signalled"]


@pytest.mark.parametrize("supervisor", ["launcher", "daemon"])
def test_the_signal_follows_a_limit_that_is_shortened_and_then_extended(spool, supervisor):
    job, pid = started(spool, f"exec {CATCH}")
    if supervisor == "daemon":
        psutil.Process(pid).parent().kill()
        spool.when(job, reason_code="launcher_died")
    update(spool, job, "30m")
    until(lambda: "signalled" in spool.stdout(job))
    age = time.time() - psutil.Process(pid).create_time()
    update(spool, job, f"{3600 + age + 2:.0f}s")
    assert lines_after(spool, job, 2) == ["signalled"] * 2


def test_the_daemon_does_not_repeat_the_signal_of_a_launcher_that_died(spool):
    job, pid = started(spool, f"exec {CATCH}")
    update(spool, job, "1h")
    until(lambda: "signalled" in spool.stdout(job))
    os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
    spool.when(job, reason_code="launcher_died")
    assert lines_after(spool, job, 1) == ["signalled"]


@pytest.mark.parametrize(
    ("limit", "was_updated", "sent_after", "due"),
    [
        (600, False, None, 510),
        (600, False, 510.1, float("inf")),
        (900, True, None, 810),
        (900, True, 510.1, 810),
        (550, True, 510.1, float("inf")),
        (60, True, None, -30),
        (60, False, None, float("inf")),
        (0, True, None, float("inf")),
    ],
)
def test_the_signal_is_due_once_for_each_limit(limit, was_updated, sent_after, due):
    sent = sent_after and Signalled(signal.SIGUSR1, sent_after)
    assert EarlySignal(signal.SIGUSR1, 90).due_after(limit, was_updated, sent) == due


def test_a_job_with_no_handler_dies_of_the_signal_and_its_status_says_why(spool):
    job, _ = started(spool, "echo $$; exec sleep 600")
    update(spool, job, "1h")
    status = spool.final(job)
    assert (status["state"], status["signal"]) == ("failed", signal.SIGUSR1)
    assert status["notes"] == ["it had no handler for SIGUSR1 (user defined signal 1), which its signal option sent"]


def test_a_job_that_exits_at_its_signal_is_told_why_it_was_not_requeued(spool):
    options = "--time", "2h", "--signal", "USR1@1h", "--requeue", 1
    spool.pids(job := spool.submit(*options, "--command", "trap 'exit 1' USR1; echo $$; sleep 600 & wait"))
    update(spool, job, "1h")
    status = spool.final(job)
    assert (status["state"], status["attempt"]) == ("failed", 1)
    assert "requeue applies only at the time limit" in status["notes"][-1]


@pytest.mark.parametrize("supervisor", ["launcher", "daemon"])
def test_term_begins_the_stop_early_so_an_exit_code_of_0_is_no_success(spool, supervisor):
    job, pid = started(spool, "trap 'exit 0' TERM; echo $$; sleep 600 & wait", "TERM@1h")
    if supervisor == "daemon":
        psutil.Process(pid).parent().kill()
        spool.when(job, reason_code="launcher_died")
    update(spool, job, "1h")
    assert spool.final(job)["state"] == "timeout"


def test_a_signal_with_no_time_limit_is_warned_of_until_the_job_gets_one(spool):
    done = spool.ctl("submit", "--hold", "--signal", "USR1@90s", "--", "true")
    assert "signal USR1@90s is never sent, since the job has no time limit" in done.stderr
    spool.ctl("update", 1, "--time", "1h")
    assert spool.status(1)["notes"] == []


def test_a_signal_that_does_not_fit_in_the_time_limit_is_refused_at_submit_update_and_retry(spool):
    words = "signal USR1@90s does not fit in the time limit of 1m"
    assert words in spool.ctl("submit", "--time", "1m", "--signal", "USR1@90s", "--", "true", code=1).stderr
    job = spool.submit("--hold", "--time", "1h", "--signal", "USR1@90s", "--", "true")
    assert words in spool.ctl("update", job, "--time", "1m", code=1).stderr
    spool.kill(job)
    assert words in spool.ctl("retry", job, "--time", "1m", code=1).stderr


def test_a_script_for_slurm_runs_without_a_signal_that_does_not_fit(spool):
    status = spool.run("a.sh", "#!/bin/sh\n#SBATCH --time=1 --signal=B:USR1@90\ntrue")
    assert status["state"] == "completed" and "does not fit" in status["notes"][0]
