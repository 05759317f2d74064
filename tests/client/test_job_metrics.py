"""Which of Lightning's files count as a job's. tests/integrations/test_lightning.py runs Lightning itself."""

import json
import math
import os
import shutil
import subprocess
import sys
import time

from harness import until, write
from spooler.client.job_metrics import thinned

AS_LIGHTNING = r"""
import os, pathlib, sys, time
from spooler import current
from spooler.executor.injob import lightning_claims

folder, loss, *how = sys.argv[1:]
folder = pathlib.Path(os.path.expandvars(folder))
folder.mkdir(parents=True, exist_ok=True)
if "claim" in how:
    lightning_claims.claim(current.dir, str(folder))
start = 10 * int(os.environ["SPOOL_ATTEMPT"])
rows = "".join(f"0,{step},{loss},\r\n0,{step},,{step}\r\n" for step in (start, start + 10))
(folder / "metrics.csv").write_text("epoch,step,train_loss,val_acc\r\n" + rows)
if "save" in how:
    lightning_claims.save_copy(str(folder))
while "stay" in how and not os.path.exists("gate"):
    time.sleep(0.02)
"""


def submit(spool, *words, options=()):
    return spool.submit(*options, "--", sys.executable, write(spool.scratch / "fit.py", AS_LIGHTNING), *words)


def losses(spool, job):
    done = spool.ctl("result", spool.final(job)["id"], "--all", "--json")
    return [row.get("train_loss") for row in json.loads(done.stdout)], done.stderr


def test_versions_in_the_jobs_folder_are_joined_over_its_attempts(spool):
    spool.final(job := submit(spool, "$SPOOL_JOB_DIR/logs/fit/version_$SPOOL_ATTEMPT", "$", options=("--name", "fit")))
    spool.ctl("retry", job)
    spool.when(job, attempt=2, state="completed")
    (row,) = json.loads(spool.ctl("result", job, "--metric", "val_acc.min", "--metric", "val_acc", "--json").stdout)
    assert (row["val_acc.min"], row["val_acc"]) == (10, 30)
    assert "30 at step 30" in spool.ctl("plot", job).stdout


def test_tasks_that_share_a_directory_get_only_the_versions_that_they_claimed(spool):
    job = submit(spool, "lightning_logs/version_{v}", "{v}", "claim", options=("--param", "v=2,0,1"))
    assert losses(spool, job) == ([2, 0, 1], "")
    found, said = losses(spool, submit(spool, "lightning_logs/version_3", "3"))
    assert found == [None] and "logger=CSVLogger(spooler.current.dir)" in said


def test_a_version_that_another_run_wrote_is_left_out(spool, gate):
    spool.final(first := submit(spool, "logs/version_0", "1", "claim"))
    assert losses(spool, submit(spool, "logs/version_0", "2", "claim")) == ([2], "")
    found, said = losses(spool, first)
    assert found == [None] and "another run wrote it" in said
    os.utime(spool.scratch / "logs/version_0/metrics.csv", (time.time() + 60,) * 2)  # as a later run at the prompt
    assert losses(spool, 2)[0] == [None]

    staying = submit(spool, "logs/version_1", "3", "claim", "stay")
    until((spool.scratch / "logs/version_1/metrics.csv").exists)
    assert losses(spool, submit(spool, "logs/version_1", "4", "claim"))[0] == [None]
    gate.open()
    assert losses(spool, staying)[0] == [None]


def test_a_job_with_a_snapshot_has_its_metrics_while_it_runs_and_after_they_have_moved(spool, gate):
    project = write(spool.scratch / "project", {"fit.py": AS_LIGHTNING.replace('"gate"', repr(str(gate.path)))})
    subprocess.run(["git", "init", "--quiet", project], check=True)
    words = "--snapshot", "--param", "v=1,2", "--", sys.executable, "fit.py", "logs/version_{v}", "{v}", "claim", "stay"
    job = spool.submit(*words, cwd=project)
    until(lambda: spool.ctl("result", job, "--all", code=1).stdout.count(",running,20,") == 2)
    gate.open()
    assert losses(spool, job) == ([1, 2], "") and (project / "logs/version_2/metrics.csv").exists()


def test_runs_that_reuse_a_version_each_keep_the_copy_that_they_saved(spool):
    project = write(spool.scratch / "project", {"fit.py": AS_LIGHTNING})
    subprocess.run(["git", "init", "--quiet", project], check=True)
    words = "--param", "v=1,2,3", "--", sys.executable, "fit.py", "logs/version_0", "{v}", "claim", "save"
    for options in (["--snapshot"], ["--array", "%1"]):
        assert losses(spool, job := spool.submit(*options, *words, cwd=project)) == ([1, 2, 3], "")
        shutil.rmtree(project / "logs")
        assert losses(spool, job) == ([1, 2, 3], "")


def test_logs_that_were_linked_or_dropped_into_the_jobs_folder_are_not_its_own(spool):
    old = write(spool.scratch / "old", {"version_0": {"metrics.csv": "step,train_loss\n0,1\n"}})
    job = f'command = "cp -a {old} copied; touch {old}/version_0/metrics.csv; ln -s {old} linked"'
    os.utime(old / "version_0/metrics.csv", (1e9, 1e9))
    status = spool.run("bundle", {"job.toml": job})
    assert (spool.folder(status) / "linked").is_dir() and losses(spool, status["id"])[0] == [None]


def test_thinned_curve_keeps_its_ends_its_extremes_and_its_first_nan():
    values = {3001: 99.0, 5002: -99.0, 7003: math.nan}
    points = [(step, values.get(step, step % 7)) for step in range(10_000)]
    kept = [step for step, _ in thinned(points, 100)]
    assert len(kept) <= 103 and kept == sorted(kept) and {0, *values, 9999} <= set(kept)
