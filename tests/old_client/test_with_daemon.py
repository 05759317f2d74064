"""The client on Python 3.10 does all that a user needs, on a personal spool and on a shared one."""

import json

from harness import Gate, write
from terminal import Terminal

CALLS = """
import os, sys, spooler

class Point:
    def __init__(self, x):
        self.x = x

def where():
    return sys.version_info[:2], sys.prefix, os.getuid()

spool = spooler.Spool()
print(spool.submit(where).result() == where(), *where()[0])
point = spool.options(name="point").submit(Point, 3)
print(spool.submit(lambda given: given.x + 1, point).result(), isinstance(spool.job("point").result(), Point))
print(spool.sweep(pow, base=[2, 3], exp=2).result())
print(list(spool.map(abs, range(-3, 0), chunksize=2)))
print(spool.options(command="echo hello").submit().result().strip())
error = spool.submit(int, "x").exception()
print(type(error).__name__, "invalid literal" in error.remote_traceback)
print(point, point.status()["state"])
"""

WAITS = """
import concurrent.futures, sys, spooler

spool = spooler.Spool().options(hold=True)
job, sweep, values = spool.submit(abs, 1), spool.sweep(pow, base=[1], exp=1), spool.map(abs, [1], timeout=0)
for wait in (lambda: job.result(0), lambda: sweep.result(0, return_exceptions=True), lambda: next(values)):
    try:
        wait()
    except TimeoutError as error:
        print(isinstance(error, concurrent.futures.TimeoutError), "only this wait has timed out" in str(error))
print(job.cancel())
"""

TRAINS = """
import spooler
from spooler import current

def train():
    if (saved := current.load_checkpoint()) is None:
        current.save_checkpoint({"step": 2})
        raise RuntimeError("interrupted")
    for step in range(saved["step"], 5):
        current.log_metrics(step=step, loss=1 / step)
    return saved

print(type(spooler.Spool().options(name="train").submit(train).exception()).__name__)
"""


def test_every_module_of_the_client_imports(alone):
    """An integration whose library is not installed says so."""
    source = """
import importlib, pkgutil, spooler
from spooler.model.extras import MissingExtra

for package in ("cli", "client", "executor", "integrations", "model"):
    for module in pkgutil.walk_packages([f"{spooler.__path__[0]}/{package}"], f"spooler.{package}.", onerror=len):
        try:
            importlib.import_module(module.name)
        except MissingExtra:
            continue
        print(module.name)
"""
    assert {"spooler.cli.views.top", "spooler.integrations.workflow.inline"} <= set(alone.run(source))


def test_calls_run_under_the_clients_python_and_their_results_come_back(client):
    assert client.run(CALLS) == [
        "True 3 10",
        "4 True",
        "[({'base': 2}, 4), ({'base': 3}, 9)]",
        "[3, 2, 1]",
        "hello",
        "ValueError True",
        "<Job 2 'point' completed> completed",
    ]
    assert client.spool.folder(1).stat().st_uid == client.uid


def test_wait_that_is_given_up_is_caught_as_either_timeout_error(client):
    assert client.run(WAITS) == ["True True"] * 3 + ["True"]


def test_call_resumes_from_its_checkpoint_at_a_retry_and_is_plotted(client):
    spool = client.spool
    assert client.run(TRAINS) == ["RuntimeError"]
    spool.ctl("retry", "train")
    spool.ctl("wait", "train")
    assert spool.ctl("result", "train").stdout == "{'step': 2}\n"
    assert "at step 4" in spool.ctl("plot", "train").stdout
    assert "interrupted" in spool.ctl("status", "train").stdout


def test_commands_follow_a_job_from_submit_to_clean(client):
    spool, gate = client.spool, Gate(client.spool.scratch / "gate")
    job = spool.submit("--hold", "--name", "first", "--command", f"echo begun; {gate.wait}")
    assert "held" in spool.ctl("status").stdout
    spool.ctl("release", job)
    with Terminal(spool, "top") as terminal:
        terminal.shows("first", "running", "begun")
        terminal.press("q")
        terminal.ended()
        assert terminal.process.returncode == 0
    spool.ctl("kill", job)
    spool.ctl("wait", job, code=1)
    gate.open()
    spool.ctl("retry", job)
    assert "begun" in spool.ctl("logs", "--follow", job).stdout
    spool.ctl("wait", job)
    assert spool.ctl("result", job).stdout == "begun\n"
    listed = json.loads(spool.ctl("status", "--json", "--state", "completed", "--since", "2020-01-05T08:00Z").stdout)
    assert [(each["id"], each["attempt"]) for each in listed] == [(job, 2)]
    assert "means" in spool.ctl("doctor").stdout
    spool.ctl("clean", "--yes", job)
    assert spool.jobs() == []


def test_script_is_read_with_its_header_and_checked(client):
    spool = client.spool
    lines = ["#!/bin/bash", '#SBATCH --job-name="from header"', "export CUDA_VISIBLE_DEVICES=0", "echo $SLURM_JOB_ID"]
    submitted = spool.ctl("submit", write(spool.scratch / "job.sh", "\n".join(lines)))
    assert "line 3 sets CUDA_VISIBLE_DEVICES" in submitted.stderr
    assert (spool.final(1)["name"], spool.stdout(1)) == ("from header", "1\n")
