"""A job is stopped and queued again under its id, with no final state in between."""

import os
import signal
import sys

import pytest

from harness import until, write
from spooler.model.errors import SpoolError

ASK = f"""{sys.executable} -c '
import os, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
from spooler.client.connection import send
from spooler.model import api, layout
send(layout.find_spool(None), api.Requeue(jobs=[os.environ["SPOOL_JOB_ID"]]))'"""
ONCE = "[ $SPOOL_ATTEMPT = 1 ] || exit 0"


def submit(spool, header, body, *flags):
    return spool.submit(*flags, write(spool.scratch / "job.sh", f"#!/bin/bash\n#SBATCH {header}\n{body}\n"))


def endings(status):
    return [(each["state"], each["reason_code"]) for each in status["attempts"]]


def started(spool, job):
    until(lambda: "ready" in spool.ctl("logs", job).stdout)


@pytest.mark.parametrize("then", ["exit 0", "exit 255", "sleep 600 & wait"])
def test_a_job_that_requeues_itself_runs_again_however_it_ends(spool, then):
    job = submit(spool, "-c 1", f"echo ${{SLURM_RESTART_COUNT-0}}; {ONCE}; trap exit TERM; {ASK}; {then}")
    follower = spool.submit("--after", job, "--", "true")
    assert endings(spool.final(job)) == [("cancelled", "requeued"), ("completed", "exit_code")]
    assert (spool.stdout(job), spool.final(follower)["state"]) == ("1\n", "completed")


def test_a_job_may_answer_its_time_limit_with_a_requeue(spool):
    job = submit(spool, "-t 0:01", f"{ONCE}\nagain() {{ {ASK}; exit; }}\ntrap again TERM; sleep 600 & wait")
    assert endings(spool.final(job))[0] == ("cancelled", "requeued")


def test_a_requeue_outlasts_the_daemon(spool):
    gate = spool.scratch / "gate"
    job = submit(spool, "-c 1", f"{ONCE}; trap '' TERM; echo ready; until [ -e {gate} ]; do sleep 0.05; done; exit 3")
    started(spool, job)
    spool.ask("requeue", jobs=[str(job)])
    assert (spool.status(job)["state"], spool.status(job)["reason_code"]) == ("running", "requeued")
    spool.crash()
    gate.touch()
    spool.start()
    assert endings(spool.final(job)) == [("cancelled", "requeued"), ("completed", "exit_code")]


def test_a_kill_wins_over_a_requeue_before_or_after_it(spool):
    job = submit(spool, "-c 1", "trap '' TERM; echo ready; sleep 600")
    started(spool, job)
    spool.ask("requeue", jobs=[str(job)])
    spool.kill(job)
    with pytest.raises(SpoolError, match="is being stopped for good"):
        spool.ask("requeue", jobs=[str(job)])
    spool.kill(job, grace=0)
    assert [spool.final(job)[key] for key in ("state", "reason_code", "attempt")] == ["cancelled", "cancelled", 1]


def test_an_ended_job_is_revived_and_a_waiting_or_no_requeue_one_is_refused(spool):
    ended, fixed, held = (submit(spool, header, "true") for header in ("-c 1", "--requeue --no-requeue", "--hold"))
    spool.final(ended), spool.final(fixed)
    for job, cause in ((fixed, "was submitted with --no-requeue"), (held, "is waiting to start already")):
        with pytest.raises(SpoolError, match=f"job {job} {cause}"):
            spool.ask("requeue", jobs=[str(ended), str(job)])
    spool.ask("requeue", jobs=[str(ended)])
    assert spool.final(ended)["attempt"] == 2


def test_an_array_stands_for_its_running_and_its_ended_tasks(spool):
    job = submit(spool, "-a 0-2%1", f"{ONCE}; [ $SLURM_ARRAY_TASK_ID != 1 ] || sleep 600")
    until(lambda: spool.tasks(job)[1]["state"] == "running")
    spool.ask("requeue", jobs=[str(job)])
    assert spool.final(job)["state"] == "completed"
    assert [task["attempt"] for task in spool.tasks(job)] == [2, 2, 1]


def test_slurms_requeue_flag_follows_a_lost_attempt_and_not_a_timeout(spool):
    lost = submit(spool, "--requeue", f"{ONCE}; echo $PPID $$ ready; exec sleep 600")
    late = submit(spool, "--requeue -t 0:01", "sleep 600")
    started(spool, lost)
    for pid in spool.stdout(lost).split()[:2]:
        os.kill(int(pid), signal.SIGKILL)
    assert endings(spool.final(lost)) == [("lost", "launcher_died"), ("completed", "exit_code")]
    assert (spool.final(late)["state"], spool.status(late)["attempt"]) == ("timeout", 1)


def test_a_job_that_is_lost_every_time_is_not_requeued_for_ever(spool):
    status = spool.final(submit(spool, "--requeue", "kill -9 $PPID"))
    assert (status["state"], status["attempt"]) == ("lost", 6)
