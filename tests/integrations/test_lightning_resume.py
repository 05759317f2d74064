"""With SpoolCheckpoint, a real Lightning fit that is stopped and resumed does just what one that is left alone does."""

import importlib.util
import shlex
import sys
from pathlib import Path

import pytest

from harness import LIVE, loopback_only, text_of, until, write

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning; run make test-slurm"),
    pytest.mark.timeout(900),
]

FIT = Path(__file__).with_name("lightning_fit.py")


def command(mode, package="lightning.pytorch", **options):
    return [sys.executable, str(FIT), package, mode, repr(options)]


def completes(spool, job):
    until(lambda: spool.status(job)["state"] not in LIVE, timeout=400)
    assert spool.status(job)["state"] == "completed", spool.stderr(job)


def holds(spool, job, attempt):
    def is_holding():
        status = spool.status(job)
        assert status["state"] in LIVE, spool.stderr(job)
        return status["attempt"] == attempt and "holding" in spool.stdout(job)

    until(is_holding, timeout=300)


def events(spool, name, rank=0):
    return text_of(spool.scratch / f"{name}-{rank}").splitlines()


@pytest.mark.parametrize(
    ("package", "options"),
    [
        ("lightning.pytorch", {}),
        ("pytorch_lightning", {"accumulate": 1, "val_check_interval": 4, "workers": 1, "max_steps": 20}),
    ],
    ids=["lightning", "old name"],
)
def test_a_stop_at_any_point_changes_no_batch_loss_rate_or_best_model(spool, package, options):
    completes(spool, spool.submit("--", *command("everywhere", package, **options)))
    whole = events(spool, "whole")
    assert whole[-1].startswith("after the fit") and "epoch=0" in whole[-1]
    assert events(spool, "first") == whole
    assert events(spool, "later") == whole


@pytest.mark.parametrize("launch", ["its own launcher", "srun in an sbatch script"])
def test_two_ranks_go_on_after_a_time_limit_and_a_preemption(spool, launch):
    fit = [*loopback_only(), *command("whole", devices=2, strategy="ddp")]
    completes(spool, spool.submit("--cpus", 2, "--", *fit))
    fit = command("hold", devices=2, strategy="ddp")
    if "sbatch" in launch:
        line = [*loopback_only(), "MASTER_ADDR=127.0.0.1", "bash", "-c", shlex.join(["srun", *fit])]
        script = f"#!/bin/bash\n#SBATCH --ntasks-per-node=2\n{shlex.join(line)}\necho next >> after"
        fit = [write(spool.scratch / "fit.sh", script)]
    else:
        fit = ["--cpus", 2, "--", *loopback_only(), *fit]
    job = spool.submit("--time", "1h", "--grace", "5m", "--requeue", 1, "--preemptible", *fit)
    holds(spool, job, 1)
    spool.ask("pause", reason="")
    spool.ctl("update", job, "--time", "1s")
    spool.when(job, state="queued", attempt=2)
    spool.ctl("update", job, "--time", "1h")
    spool.ask("resume")
    holds(spool, job, 2)
    spool.submit("--", "true")
    completes(spool, job)
    assert [attempt["reason_code"] for attempt in spool.final(job)["attempts"][:2]] == ["time", "preempted"]
    for rank in (0, 1):
        assert events(spool, "hold", rank) == events(spool, "whole", rank) != []
    assert text_of(spool.scratch / "after") == "next\n" * ("sbatch" in launch)


def test_a_killed_fit_is_saved_and_one_that_had_no_warning_loses_only_the_time_since_its_last_save(spool):
    job = spool.submit("--grace", "5m", "--", *command("hold", every=0, accumulate=1))
    holds(spool, job, 1)
    spool.kill(job)
    assert spool.final(job)["state"] == "cancelled" and "saved at step 9" in spool.stderr(job)
    spool.ctl("retry", job)
    holds(spool, job, 2)
    spool.kill(job, grace=0)
    spool.final(job)
    assert not events(spool, "hold")[-1].startswith("after the fit")
    spool.ctl("retry", job)
    completes(spool, job)
    steps = [int(event.split()[2]) for event in events(spool, "hold") if event.startswith("train")]
    assert steps in ([*range(24)], [*range(18), *range(17, 24)])
    assert len(list(spool.folder(job).glob("checkpoints/*/*.ckpt"))) == 1


FOLDS = """
import os, lightning_fit
lightning_fit.fit("lightning.pytorch", "one")
lightning_fit.fit("lightning.pytorch", "two", lambda event: event.startswith("train 1.1") and os.kill(os.getpid(), 15))
"""


def test_each_of_a_jobs_fits_resumes_from_its_own_checkpoint_and_a_stray_term_is_a_failure(idle):
    spool = idle.configure(top="retry_backoff = 0").start()
    write(spool.scratch / "lightning_fit.py", FIT.read_text())
    job = spool.submit("--retries", 1, "--", sys.executable, write(spool.scratch / "folds.py", FOLDS))
    completes(spool, job)
    assert spool.final(job)["attempts"][0]["state"] == "failed"
    assert events(spool, "one") == [*events(spool, "two"), events(spool, "two")[-1]]
