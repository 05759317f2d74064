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


# Attempt 1 finishes every fit and fails. Attempt 2 takes them in the other order. Each learns its own target.
SEARCH = """
import os, sys, time, uuid, lightning, torch
from spooler.integrations.lightning import SpoolCheckpoint

class Model(lightning.LightningModule):
    def __init__(self, target, hparams):
        super().__init__()
        self.save_hyperparameters(hparams)
        self.weight, self.target, self.steps = torch.nn.Parameter(torch.zeros(())), target, 0
    def training_step(self, batch):
        self.steps += 1
        return (self.weight - self.target).square()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

def fit(target, hparams={}, argument="", name=None, ckpt_path=None):
    sys.argv[1:] = [argument]
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", callbacks=[SpoolCheckpoint(name=name)], **quiet)
    trainer.fit(model := Model(target, hparams), torch.utils.data.DataLoader(torch.ones(2)), ckpt_path=ckpt_path)
    print(target, round(model.weight.item()), model.steps)
    return trainer
"""
REORDERED = """
attempt = os.environ["SPOOL_ATTEMPT"]
fits = [
    dict(argument="--fold=1"),
    dict(argument="--fold=2"),
    dict(hparams={"optimizer": "adam"}),
    dict(hparams={"optimizer": "sgd"}),
    dict(hparams={"net": {"widths": [8, 8]}}),
    dict(hparams={"net": {"widths": [8, 16]}}),
    dict(hparams={"out": f"outputs/2027-01-05/08-00-0{attempt}"}, argument=os.environ["SLURM_TMPDIR"] + "/data"),
    dict(hparams={"run": uuid.uuid4().hex}, name="fold/1"),
    dict(hparams={"run": uuid.uuid4().hex}, name="fold 1"),
]
for target, options in sorted(enumerate(fits, 1), reverse=attempt == "2"):
    fit(target, **options)
sys.exit(attempt == "1")
"""


def test_a_fit_finds_its_own_checkpoint_whatever_the_order_of_the_fits(idle):
    spool = idle.configure(top="retry_backoff = 0").start()
    write(spool.scratch / "search.py", SEARCH + REORDERED)
    script = write(spool.scratch / "search.sh", f"#!/bin/bash\n#SBATCH -o out\n{sys.executable} search.py")
    completes(spool, spool.submit("--retries", 1, script))
    fits = [line for line in text_of(spool.scratch / "out").splitlines() if line[:1].isdigit()]
    assert fits == [f"{n} {n} 1" for n in range(1, 10)] + [f"{n} {n} 0" for n in range(9, 0, -1)]


LEFT_BY_ANOTHER_JOB = """
os.environ.update(SLURM_NTASKS="1", SLURM_JOB_NAME="fit")
fit(1).save_checkpoint("hpc_ckpt_1.ckpt")
fit(2)
fit(3, ckpt_path="hpc")
"""


def test_what_a_requeued_job_left_in_the_directory_is_loaded_only_if_asked_for(spool):
    job = spool.submit("--", sys.executable, write(spool.scratch / "fit.py", SEARCH + LEFT_BY_ANOTHER_JOB))
    completes(spool, job)
    assert spool.stdout(job).splitlines() == ["1 1 1", "2 2 1", "3 1 0"]
    assert "hpc_ckpt_1.ckpt, which may be another job's" in spool.stderr(job)
