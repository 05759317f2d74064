"""Layouts, words and exit codes are those that Slurm 22.05.8 gave for the same calls."""

import json
import os
import re
import sqlite3
import time
from contextlib import closing

import pytest

from harness import until
from spooler.model.layout import own_name
from spooler.model.status import Status, timestamp
from spooler.model.target import Key

NODE = os.uname().nodename.partition(".")[0]


def test_the_default_format_and_the_endings(slurm):
    slurm.sbatch("-J", "f-fail", "--wrap", "exit 7")
    slurm.sbatch("-J", "f-longname-running", "--wrap", "kill -9 $$")
    slurm.spool.submit("--name", "slow", "--time", "0.2s", "--", "sleep", "60")
    slurm.sbatch("-J", "f-held", "-H", "-c", "2", "--wrap", "true")
    for job in (1, 2, 3):
        slurm.spool.final(job)
    assert slurm.out("sacct").splitlines() == [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
        "1                f-fail       main                     1     FAILED      7:0 ",
        "1.batch           batch                                1     FAILED      7:0 ",
        "2            f-longnam+       main                     1     FAILED      0:9 ",
        "2.batch           batch                                1  CANCELLED      0:9 ",
        "3                  slow       main                     1    TIMEOUT      0:0 ",
        "3.batch           batch                                1  CANCELLED     0:15 ",
        "4                f-held       main                     2    PENDING      0:0 ",
    ]
    assert slurm.out("sacct", "-j", "1", "-X", "-o", "jobid,state%20,jobname%-4").splitlines() == [
        "JobID                       State JobN ",
        "------------ -------------------- ---- ",
        "1                          FAILED f-f+ ",
    ]
    assert slurm.out("sacct", "-npb", "-j", "1.batch") == "1.batch|FAILED|7:0|\n"
    assert slurm.out("sacct", "-nPXo", "jobid", "-s", "f,TO") == "1\n2\n3\n"
    fields = "start,end,elapsed,timelimit,nodelist,reason"
    assert (
        slurm.out("sacct", "-nPj", "4", "-o", fields)
        == "Unknown|Unknown|00:00:00|UNLIMITED|None assigned|JobHeldUser\n"
    )


def test_the_calls_of_submitit(slurm, gate):
    slurm.sbatch("-a", "0-9%2", "--wrap", gate.wait)
    slurm.sbatch("-H", "--wrap", "true")
    slurm.spool.when(Key(1, 1), state="running")
    assert slurm.out("sacct", "-o", "JobID,State,NodeList", "--parsable2", "-j", "1", "-j", "2").splitlines() == [
        "JobID|State|NodeList",
        *(f"1_{row}|RUNNING|{NODE}" for row in ("0", "0.batch", "1", "1.batch")),
        "1_[2-9%2]|PENDING|None assigned",
        "2|PENDING|None assigned",
    ]
    slurm.run("scancel", "1")
    slurm.spool.final(1)
    assert (
        slurm.out("sacct", "-nPXo", "jobid,state", "-j", "1") == "1_0|CANCELLED\n1_1|CANCELLED\n1_[2-9%2]|CANCELLED\n"
    )


def test_the_calls_of_snakemake_and_parsl(slurm):
    for name in ("uuid", "other"):
        slurm.spool.final(slurm.sbatch("-J", name, "--wrap", "true"))
    start = time.strftime("%Y-%m-%dT%H:00", time.localtime(time.time() - 2 * 86400))
    poll = f"-X --parsable2 --clusters all --noheader --format=JobIdRaw,State --starttime {start} --endtime now"
    assert slurm.out("sacct", *poll.split(), "--name", "uuid") == "1|COMPLETED\n"
    assert slurm.out("sacct", "-j", "1.0", "--format=Reason", "--noheader") == ""
    assert slurm.out("sacct", "-nu", own_name(), "-o", "Account%256", "|", "tail", "-1", code=1) == ""
    assert slurm.out("sacct", "-X", "--noheader", "--format=jobid,state%20", "--job", "2,1,999,2") == (
        "1                       COMPLETED \n2                       COMPLETED \n"
    )


def test_a_period_selects_the_jobs_that_were_live_in_it(slurm):
    slurm.spool.final(slurm.sbatch("--wrap", "true"))
    slurm.sbatch("-H", "--wrap", "true")
    periods = {
        "-S now+1hour": "2",
        "-S now-1days -E now-1hours": "",
        "-S 2020-01-05 -s CD": "1",
        "-S 01/05/20-08:00:30 -s R": "1",
        "-S 010520 -s PD": "1 2",
    }
    assert {
        flags: " ".join(slurm.out("sacct", "-nXo", "jobid", *flags.split()).split()) for flags in periods
    } == periods


def test_a_job_between_attempts_is_pending_and_its_earlier_ones_need_a_flag(slurm):
    slurm.spool.submit("--retries", "1", "--", "sh", "-c", "exit 3")
    slurm.spool.when(1, state="queued", attempt=2)
    slurm.spool.ctl("hold", "1")
    assert slurm.out("sacct", "-nPb") == "1|PENDING|0:0\n"
    assert slurm.out("sacct", "-nPbD") == "1|REQUEUED|3:0\n1.batch|FAILED|3:0\n1|PENDING|0:0\n"


def test_use_is_on_the_batch_step(slurm):
    slurm.spool.final(slurm.sbatch("--mem", "1G", "--comment", "why", "--wrap", "head -c 100M /dev/zero | sort | wc"))
    job, step = slurm.out("sacct", "-nPo", "ReqMem,Comment,MaxRSS,TotalCPU").splitlines()
    assert re.fullmatch(r"1G\|why\|\|00:\d\d\.\d{3}", job)
    assert int(re.fullmatch(r"\|\|(\d+)K\|00:\d\d\.\d{3}", step)[1]) > 50_000


def test_a_name_adds_no_column(slurm):
    slurm.sbatch("-H", "-J", "a|COMPLETED;[b]", "--wrap", "true")
    assert slurm.out("sacct", "-nPo", "jobname,state", "--name", "a|COMPLETED;[b]") == "a\\x7cCOMPLETED;[b]|PENDING\n"
    assert slurm.out("sacct", "-nP", "--delimiter=;", "-o", "jobname,state") == "a|COMPLETED\\x3b[b];PENDING\n"


def test_a_cleaned_array_keeps_a_row(slurm):
    slurm.spool.final(slurm.sbatch("-a", "0-1", "--wrap", "true"))
    slurm.spool.ctl("clean", "--yes")
    assert slurm.out("sacct", "-nPXb", "-j", "1") == "1|COMPLETED|0:0\n"


def test_with_the_daemon_down_it_fails(slurm):
    slurm.sbatch("-H", "--wrap", "true")
    until((slurm.spool.folder(1) / "status.json").exists)
    slurm.spool.end()
    assert slurm.out("sacct", "-nPb", "-j", "1", code=1) == "1|PENDING|0:0\n"


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["-o", "jobid,AveDiskRead"], '"AveDiskRead" is not supported'),
        (["-S", "nope"], "Invalid time"),
        (["-S", "2027-02-30"], "Invalid time"),
        (["-s", "nope"], "Invalid job state"),
        (["-j", "x"], "Invalid job id"),
        (["--units", "X"], "--units cannot be"),
    ],
)
def test_what_is_not_supported_is_an_error(idle_slurm, words, error):
    done = idle_slurm.run("sacct", *words, code=1)
    assert error in done.stderr
    assert not done.stdout


def test_a_long_history_hides_no_job_of_the_period(slurm):
    slurm.sbatch("-W", "--wrap", "true")
    slurm.spool.end()
    recent = {1, 1001, 1002, 5003, 9500}
    with closing(sqlite3.connect(slurm.spool.layout.ledger)) as ledger, ledger:
        model = Status.unpack(json.loads(ledger.execute("SELECT status FROM jobs").fetchone()[0]))
        for number in range(2, 12_000):
            job = model._replace(id=number, ended=model.ended if number in recent else timestamp(1e9))
            row = number, job.state, job.pack(), job.user, job.name.encode(), job.drop.encode()
            ledger.execute("INSERT INTO jobs VALUES (?, 0, ?, 1, ?, NULL, ?, ?, ?)", row)
    slurm.spool.start()
    held = slurm.sbatch("-H", "--wrap", "true")
    assert slurm.out("sacct", "-nXPo", "jobid", "-S", "now-1day").split() == list(map(str, sorted({*recent, held})))
