"""Layouts, words and exit codes are those that Slurm 22.05.8 gave for the same calls."""

import csv
import os
import re

import pytest

from harness import until
from spooler.model.layout import own_name
from spooler.model.target import Key

NODE = os.uname().nodename.partition(".")[0]
HEADER = "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)\n"


def rows(slurm, *words, format="%i %t"):
    return slurm.out("squeue", "-h", "-o", format, *words).splitlines()


def test_the_default_format_and_the_reasons(slurm, gate):
    slurm.sbatch("-J", "a-very-long-name", "-c", "4", "--wrap", gate.wait)
    slurm.spool.when(1, state="running")
    for flags in ([], ["-H"], ["-d", "afterok:1"], ["-b", "now+1hour"]):
        slurm.sbatch(*flags, "--wrap", "true")
    user = f"{own_name():>8.8}"
    assert re.sub(r"0:\d\d", "0:00", slurm.out("squeue")) == (
        f"{HEADER}"
        f"                 2      main     wrap {user} PD       0:00      1 (Resources)\n"
        f"                 3      main     wrap {user} PD       0:00      1 (JobHeldUser)\n"
        f"                 4      main     wrap {user} PD       0:00      1 (Dependency)\n"
        f"                 5      main     wrap {user} PD       0:00      1 (BeginTime)\n"
        f"                 1      main a-very-l {user}  R       0:00      1 {NODE}\n"
    )
    assert rows(slurm, "-S", "-i", "-t", "pd,R", format="%i") == ["5", "4", "3", "2", "1"]
    begin = slurm.out("squeue", "--start", "-h", "-j", "5").split()[5]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", begin)


def test_the_calls_of_programs_that_poll(slurm, gate):
    slurm.sbatch("-J", "uuid", "--wrap", "exit 7")
    slurm.sbatch("-J", "uuid", "-p", "gpu", "--wrap", gate.wait)
    slurm.sbatch("-H", "-a", "1-2", "--wrap", "true")
    slurm.spool.final(1), slurm.spool.when(2, state="running")
    me = own_name()
    calls = {
        "--format=%i|%T --states=all --noheader --name uuid": "1|FAILED\n2|RUNNING\n",  # Snakemake
        "--noheader --format=%i_%t --job 1,2": "2_R\n",  # Parsl
        f"--noheader -o %i_%t -t all -u {me}": "1_F\n3_[1-2]_PD\n2_R\n",  # Nextflow
        f"--noheader -o %i_%t -t all -u {me} -p gpu": "2_R\n",
        f"--user={me} --states=PD --noheader --format=%i -r": "3_1\n3_2\n",  # batchtools
        f"--user={me} --states=R,S,CG --noheader --format=%i -r": "2\n",
        "-h -u nobody-here": "",
    }
    assert {call: slurm.out("squeue", *call.split()) for call in calls} == calls


def test_simple_slurm_reads_csv_whatever_a_job_is_named(slurm):
    slurm.sbatch("-H", "-J", 'a","b, c', "-t", "2-3", "-c", "2", "--mem", "2G", "--wrap", "true")
    text = slurm.out("squeue", "--me", "-o", '"%i","%j","%t","%M","%L","%D","%C","%m","%b","%R"')
    assert list(csv.reader(text.splitlines())) == [
        [
            "JOBID",
            "NAME",
            "ST",
            "TIME",
            "TIME_LEFT",
            "NODES",
            "CPUS",
            "MIN_MEMORY",
            "TRES_PER_NODE",
            "NODELIST(REASON)",
        ],
        ["1", r"a\x22,\x22b, c", "PD", "0:00", "2-03:00:00", "1", "2", "2G", "N/A", "(JobHeldUser)"],
    ]


def test_turm_reads_unpadded_fields(slurm):
    (script := slurm.cwd / "job.sh").write_text("#!/bin/sh\n")
    slurm.sbatch("-H", "-J", "a###turm###", "-a", "3", "-t", "90", "--mem", "100", "-e", "err-%a", script)
    fields = {
        "jobid": slurm.out("sacct", "-nPo", "JobIDRaw").strip(),
        "name": "a" + "".join(f"\\x{ord(character):02x}" for character in "###turm###"),
        "state": "PENDING",
        "username": own_name(),
        "timeused": "0:00",
        "timelimit": "1:30:00",
        "StartTime": "N/A",
        "tres-alloc": "cpu=1,mem=100M,node=1,billing=1",
        "partition": "main",
        "nodelist": "",
        "stdout": f"{slurm.cwd}/slurm-1_3.out",
        "stderr": f"{slurm.cwd}/err-3",
        "command": str(script),
        "statecompact": "PD",
        "reason": "JobHeldUser",
        "ArrayJobID": "1",
        "ArrayTaskID": "3",
        "NodeList": "",
        "WorkDir": str(slurm.cwd),
    }
    text = slurm.out("squeue", "--array", "--noheader", "--Format", ",".join(f"{name}:###turm###" for name in fields))
    assert text.split("###turm###") == [*fields.values(), "\n"]


def test_widths_and_suffixes(slurm):
    slurm.sbatch("-H", "-J", "f-longname", "-t", "2-3", "--wrap", "true")
    assert slurm.out("squeue", "-O", "jobid,name:5,state:.10x") == (
        "JOBID               NAME      STATEx\n1                   f-lon   PENDINGx\n"
    )
    assert slurm.out("squeue", "-o", "a%5jb %.5i") == "aNAME b JOBID\naf-lonb     1\n"
    assert slurm.out("squeue", "-ho", "%.9l %o") == "2-03:00:00 (null)\n"
    assert 'Invalid user: "nobody-here"' in slurm.run("squeue", "-u", "nobody-here").stderr
    assert slurm.out("squeue", "-h", env={"SQUEUE_FORMAT": "%j"}) == "f-longname\n"


def test_waiting_tasks_share_a_row_however_many_there_are(slurm, gate):
    slurm.sbatch("-a", "0-999999%1", "--wrap", gate.wait)
    slurm.sbatch("-H", "-a", "0-100:5", "--wrap", "true")
    slurm.sbatch("-H", "-a", "1,2,3,7,9-10", "--wrap", "true")
    slurm.spool.when(Key(1, 0), state="running")
    slurm.run("scancel", "1_[4-5]", "3_2")
    assert rows(slurm, format="%i %F %K %r") == [
        "1_[1-3,6-999999%1] 1 1-3,6-999999%1 JobArrayTaskLimit",
        "2_[0-100:5] 2 0-100:5 JobHeldUser",
        "3_[1,3,7,9-10] 3 1,3,7,9-10 JobHeldUser",
        "1_0 1 0 None",
    ]
    assert rows(slurm, "-j", "1_7,1_[0-6],2_[10-40:3]", "-t", "all") == [
        *("1_4 CA", "1_5 CA", "1_[1-3,6%1] PD", "1_7 PD", "2_[10-40:15] PD", "1_0 R")
    ]
    assert rows(slurm, "-r", "-j", "3") == ["3_1 PD", "3_3 PD", "3_7 PD", "3_9 PD", "3_10 PD"]
    (raw_id,) = rows(slurm, "-t", "R", format="%A")
    assert rows(slurm, "-j", raw_id) == ["1_0 R"]


def test_each_task_is_listed_once_across_pages(slurm):
    slurm.sbatch("-H", "-a", "0-1299", "--wrap", "true")
    slurm.run("scancel", "1_[5-1104,1200]")
    found = rows(slurm, "-t", "all")
    assert found == [*(f"1_{task} CA" for task in (*range(5, 1105), 1200)), "1_[0-4,1105-1199,1201-1299] PD"]


def test_unknown_and_ended_ids(slurm):
    slurm.spool.final(slurm.sbatch("--wrap", "true"))
    assert "Invalid job id specified" in slurm.run("squeue", "-j", "999", code=1).stderr
    assert slurm.out("squeue", "-j", "998,999") == slurm.out("squeue", "-j", "1") == slurm.out("squeue") == HEADER


def test_a_job_that_is_stopping_or_between_attempts_stays_listed(slurm, gate):
    slurm.spool.submit("--retries", "1", "--", "false")
    slurm.spool.when(1, state="queued", attempt=2)
    assert rows(slurm, "-j", "1", format="%t %r %M [%N]") == ["PD BeginTime 0:00 []"]
    slurm.sbatch("--wrap", f"trap '' TERM; touch ready; {gate.wait}")
    until((slurm.cwd / "ready").exists)
    slurm.run("scancel", "2")
    assert rows(slurm, "-j", "2") == ["2 CG"]


def test_with_the_daemon_down_live_jobs_are_printed_and_it_fails(slurm, gate):
    slurm.sbatch("-a", "0-5%1", "--wrap", gate.wait)
    slurm.sbatch("-H", "--wrap", "true")
    until(lambda: (slurm.spool.folder(Key(1, 0)) / "status.json").exists())
    slurm.spool.end()
    for selection in ([], ["-j", "1,2"]):
        done = slurm.run("squeue", "-h", "-o", "%i %t", *selection, code=1)
        assert done.stdout == "1 PD\n2 PD\n1_0 R\n"
        assert "is not running" in done.stderr
    assert "is not running" in slurm.run("squeue", "-j", "999", code=1).stderr
    slurm.spool.start()


def test_a_spool_before_its_first_job_is_empty(idle_slurm):
    done = idle_slurm.run("squeue")
    assert (done.stdout, done.stderr) == (HEADER, "")


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["-o", "%i %z"], "%z is not supported"),
        (["-o", "%all"], "%all is not supported"),
        (["-O", "licenses"], '"licenses" is not supported'),
        (["--json"], "--json not recognized"),
        (["-t", "nope"], "Invalid job state"),
        (["-j", "x"], "Invalid job id"),
        (["-j", ""], "cannot be empty"),
        (["-S", "z"], "cannot sort"),
    ],
)
def test_what_is_not_supported_is_an_error(idle_slurm, words, error):
    done = idle_slurm.run("squeue", *words, code=1)
    assert error in done.stderr
    assert not done.stdout
