"""Keys, words and exit codes are those that Slurm 22.05.8 gave for the same calls."""

import os
import re

import pytest

from harness import text_of, until
from spooler.model.target import Key

NODE = os.uname().nodename.partition(".")[0]


def shown(slurm, *words):
    return dict(re.findall(r"(\S+?)=(\S*)", slurm.out("scontrol", "show", *words)))


def test_show_job(slurm):
    (script := slurm.cwd / "job.sh").write_text("#!/bin/sh\nexit 7\n")
    slurm.spool.final(slurm.sbatch("-t", "90", "-n", "2", "--mem", "100M", "--comment", "hi", script))
    expected = {
        "JobId": "1",
        "JobName": "job.sh",
        "JobState": "FAILED",
        "Reason": "NonZeroExitCode",
        "ExitCode": "7:0",
        "Restarts": "0",
        "Requeue": "1",
        "TimeLimit": "01:30:00",
        "NodeList": NODE,
        "Comment": "hi",
        "NumCPUs": "2",
        "NumTasks": "2",
        "CPUs/Task": "1",
        "TRES": "cpu=2,mem=100M,node=1,billing=2",
        "Command": str(script),
        "WorkDir": str(slurm.cwd),
        "StdOut": f"{slurm.cwd}/slurm-1.out",
    }
    assert expected.items() <= shown(slurm, "job", "1").items()
    assert shown(slurm, "jobid=1") == shown(slurm, "job") == shown(slurm, "job", "1", "-o")
    assert slurm.out("scontrol", "show", "job", "1").startswith("JobId=1 JobName=job.sh\n   UserId=")
    assert slurm.out("scontrol", "-o", "show", "job", "1").count("\n") == 1
    assert "Invalid job id specified" in slurm.run("scontrol", "show", "job", "999", code=1).stderr


def test_a_task_finds_itself_by_its_variable(slurm):
    slurm.spool.final(slurm.sbatch("-a", "5", "--wrap", "scontrol -o show job $SLURM_JOB_ID"))
    assert " ArrayJobId=1 ArrayTaskId=5 JobName=wrap " in text_of(slurm.cwd / "slurm-1_5.out")


def test_a_name_passes_for_no_pair(slurm):
    slurm.sbatch("-H", "-J", "lr=1 JobState=FAILED", "--wrap", "true")
    text = slurm.out("scontrol", "show", "job", "1")
    assert re.findall(r"JobState=(\w+)", text) == ["PENDING"]
    assert "JobName=lr=1 " in text


def test_show_the_machine(slurm):
    config = slurm.out("scontrol", "show", "config")
    assert "\nMinJobAge               = 300 sec\n" in config
    assert "\nMaxArraySize            = 10000000\n" in config
    assert {"CPUTot": "4", "CPUAlloc": "0", "State": "IDLE"}.items() <= shown(slurm, "node", NODE).items()
    assert {"PartitionName": "main", "MaxTime": "UNLIMITED"}.items() <= shown(slurm, "partition").items()
    assert "Node other not found" in slurm.run("scontrol", "show", "node", "other", code=1).stderr
    assert slurm.out("scontrol", "ping") == f"Slurmctld(primary) at {NODE} is UP\n"


def test_show_hostnames(idle_slurm):
    hosts = idle_slurm.out("scontrol", "show", "hostnames", "n[01-03,7],b,x[1-2]y[3-4]")
    assert hosts.splitlines() == ["n01", "n02", "n03", "n7", "b", "x1y3", "x1y4", "x2y3", "x2y4"]
    assert idle_slurm.out("scontrol", "show", "hostname", env={"SLURM_JOB_NODELIST": "gpu-1"}) == "gpu-1\n"
    for text in ("n[3-1]", "n[1-3", "n[1-999999999]", ""):
        assert idle_slurm.out("scontrol", "show", "hostnames", text, code=1) == ""


def test_update(slurm):
    slurm.sbatch("-H", "-a", "0-9", "-t", "10", "--wrap", "true")
    words = "JobId=1 TimeLimit=1-2 NumCPUs=2 minmemorynode=2048 JobName=new ArrayTaskThrottle=3 Nice=5"
    assert slurm.out("scontrol", "update", *words.split()) == ""
    assert slurm.out("squeue", "-ho", "%i %l %C %m %j %Q") == "1_[0-9%3] 1-02:00:00 2 2G new -5\n"
    for change, limit in {"TimeLimit+=30": "1-02:30:00", "TimeLimit=-1:00:00": "1-01:30:00"}.items():
        slurm.run("scontrol", "update", "job", "1", change)
        assert slurm.out("squeue", "-ho", "%l") == f"{limit}\n"
    slurm.run("scontrol", "update", "job=1", "TimeLimit=UNLIMITED", "ArrayTaskThrottle=0", "StartTime=now+1hour")
    slurm.run("scontrol", "release", "1")
    assert slurm.out("squeue", "-ho", "%i %l %r") == "1_[0-9] UNLIMITED BeginTime\n"


def test_hold_and_release(slurm):
    slurm.spool.ctl("pause")
    slurm.sbatch("--wrap", "true"), slurm.sbatch("-a", "0-3", "--wrap", "true")
    assert "for job 999" in slurm.run("scontrol", "hold", "1,999", "2_[0-1]", code=1).stderr
    assert [slurm.spool.status(job)["state"] for job in (1, Key(2, 1), Key(2, 2))] == ["held", "held", "queued"]
    slurm.run("scontrol", "release", "1", "2")
    slurm.spool.ctl("resume")
    assert [slurm.spool.final(job)["state"] for job in (1, 2)] == ["completed", "completed"]
    assert "Job has already finished for job 1" in slurm.run("scontrol", "hold", "1", code=1).stderr


@pytest.mark.parametrize(
    ("array", "own_id"), [([], "$SLURM_JOB_ID"), (["-a", "3"], "1_3"), (["-a", "3"], "$SLURM_JOB_ID")]
)
def test_a_job_requeues_itself_and_shows_no_final_state_meanwhile(slurm, gate, array, own_id):
    first = f"trap '' TERM; scontrol requeue {own_id}; echo requeued $?; exit 255"
    script = f'if [ -z "$SLURM_RESTART_COUNT" ]; then {first}; fi; echo again $SLURM_RESTART_COUNT; {gate.wait}'
    slurm.sbatch(*array, "-o", "log", "--open-mode=append", "--wrap", script)
    seen = set()
    until(lambda: seen.add(slurm.out("sacct", "-nPXo", "state", "-j", "1")) or "again" in text_of(slurm.cwd / "log"))
    assert seen <= {"PENDING\n", "RUNNING\n"}
    assert text_of(slurm.cwd / "log") == "requeued 0\nagain 1\n"


def test_requeue_revives_an_ended_job_and_refuses_some(slurm, gate):
    slurm.spool.final(slurm.sbatch("--wrap", "echo $SLURM_RESTART_COUNT"))
    slurm.run("scontrol", "requeue", "1")
    slurm.spool.when(1, state="completed", attempt=2)
    assert text_of(slurm.cwd / "slurm-1.out") == "1\n"
    slurm.sbatch("-H", "--wrap", "true")
    slurm.spool.when(slurm.sbatch("--no-requeue", "--wrap", gate.wait), state="running")
    for job, error in {
        2: "Job is pending execution",
        3: "requeue",
        999: "Invalid job id specified for job 999",
    }.items():
        assert error in slurm.run("scontrol", "requeue", job, code=1).stderr
    assert slurm.spool.status(3)["reason_code"] == "running"


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("suspend 1", '"suspend" is not supported'),
        ("show reservation", "is not supported"),
        ("hold", "No job identification"),
        ("update JobId=1 TimeLimit=5 QOS=high", 'not supported: "QOS=high"'),
        ("update JobId=1 TimeLimit=soon", "is not a time"),
        ("update JobId=999 TimeLimit=5", "Invalid job id specified for job 999"),
        ("update NodeName=n State=DRAIN", "spoolctl pause"),
    ],
)
def test_what_is_not_supported_is_an_error(slurm, words, error):
    slurm.sbatch("-H", "--wrap", "true")
    assert error in slurm.run("scontrol", *words.split(), code=1).stderr
    assert "updated" not in slurm.spool.status(1)
