"""Snakemake's Slurm plugin runs the guide's recipe, reports a failed rule, and cancels its jobs at Ctrl-C."""

import os
import re
import signal
import subprocess

import pytest

from harness import REPOSITORY, until

GUIDE = REPOSITORY / "docs/guides/slurm.md"
COMMAND = ["snakemake", "--executor", "slurm", "--jobs", "4", "--slurm-init-seconds-before-status-checks"]

pytestmark = pytest.mark.timeout(300)  # the plugin waits 10 s longer after each look, which adds up on a busy machine


@pytest.fixture
def workflow(slurm, judges_python):
    slurm.spool.env["PATH"] = f"{os.path.dirname(judges_python)}:{slurm.spool.env['PATH']}"
    return slurm.cwd / "Snakefile"


def test_the_recipe_runs_with_its_resources(slurm, workflow):
    section = GUIDE.read_text().partition("## Snakemake")[2]
    snakefile, command = re.findall(r"^```\w+\n(.*?)^```$", section, re.MULTILINE | re.DOTALL)[:2]
    workflow.write_text(snakefile)
    slurm.run("bash", "-c", command)
    assert (slurm.cwd / "all.txt").read_text() == "a had 2 CPUs\nb had 2 CPUs\n"
    requests = [(job["state"], job["request"]) for job in map(slurm.spool.final, (1, 2))]
    assert requests == [("completed", {"cpus": 2, "mem": 1000 << 20, "gpus": 0, "time": 600})] * 2


def test_a_failed_rule_fails_the_workflow_and_keeps_its_log(slurm, workflow):
    workflow.write_text('rule bad:\n  output: "never"\n  shell: "echo the cause >&2; exit 3"\n')
    said = slurm.run(*COMMAND, "8", code=1).stderr
    assert "SLURM-job '1' failed, SLURM status is: 'FAILED'" in said
    assert "the cause" in (slurm.cwd / ".snakemake/slurm_logs/rule_bad/1.log").read_text()


def test_ctrl_c_cancels_the_running_job(slurm, workflow):
    workflow.write_text('rule slow:\n  output: "never"\n  shell: "touch began; sleep 600"\n')
    command = [*COMMAND, "3600"]  # the plugin would miss the job if Ctrl-C came during one of its looks
    with subprocess.Popen(command, cwd=slurm.cwd, env=slurm.spool.env, start_new_session=True) as snakemake:
        try:
            until((slurm.cwd / "began").exists, timeout=200)
            os.killpg(snakemake.pid, signal.SIGINT)
            until(lambda: (job := slurm.spool.status(1))["reason_code"] == "stopping" or job["state"] == "cancelled")
        finally:
            snakemake.kill()  # it exits only at its next look
    slurm.spool.kill(1, grace=0)  # the Snakemake in the job waits for its rule, for most of the grace
    assert slurm.spool.final(1)["state"] == "cancelled"
    assert slurm.out("squeue", "-h") == ""
