"""Lightning, unchanged, under sbatch and srun."""

import json
import shlex

import pytest

from harness import loopback_only, text_of, until, write

TRAIN = """
import json, os, sys, time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(1, 1), []
    def training_step(self, batch):
        self.steps.append(self.global_step)
        if sys.argv[2:] == ["pause"] and self.global_step == 3 and "SLURM_RESTART_COUNT" not in os.environ:
            open("paused", "w").close()
            time.sleep(600)
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

devices = int(sys.argv[1])
trainer = lightning.Trainer(
    accelerator="cpu", devices=devices, strategy="ddp" if devices > 1 else "auto", max_steps=6, logger=False,
    enable_checkpointing=False, enable_progress_bar=False,
)
trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(12, 1)))
ranks = trainer.strategy.reduce(torch.tensor(1.0), reduce_op="sum").item()
with open(f"rank{trainer.global_rank}.json", "w") as file:
    json.dump([type(trainer.strategy.cluster_environment).__name__ if devices > 1 else "", ranks, model.steps], file)
"""


@pytest.fixture
def submit(slurm, judges_python):
    def submit(header, line):
        write(slurm.cwd / "train.py", TRAIN)
        line = line.replace("TRAIN", f"{judges_python} train.py")
        if line.endswith(" 2"):  # the ranks meet over the network
            line = f"{shlex.join(loopback_only())} MASTER_ADDR=127.0.0.1 {line}"
        script = f"#!/bin/bash\n#SBATCH -J train {header}\n{line}\n"
        return slurm.sbatch(write(slurm.cwd / "train.sh", script))

    return submit


def completed(slurm, job):
    status = until(lambda: (found := slurm.spool.status(job))["ended"] and found, timeout=240)
    assert status["state"] == "completed", text_of(slurm.cwd / f"slurm-{job}.out")
    return status


def report(slurm, rank):
    return json.loads(text_of(slurm.cwd / f"rank{rank}.json"))


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("header", "line", "environment"),
    [("--ntasks-per-node=2", "srun TRAIN 2", "SLURMEnvironment"), ("-c 2", "TRAIN 2", "LightningEnvironment")],
    ids=["under-srun", "under-its-own-launcher"],
)
def test_two_ranks_train_together(slurm, submit, header, line, environment):
    completed(slurm, submit(header, line))
    assert report(slurm, 0) == report(slurm, 1) == [environment, 2, [0, 1, 2, 3, 4, 5]]


@pytest.mark.timeout(300)
def test_it_requeues_itself_at_the_signal_and_resumes_at_the_saved_step(slurm, submit):
    job = submit("-t 120 --signal=SIGUSR1@3600\n#SPOOL --grace 2s", "srun TRAIN 1 pause")
    until((slurm.cwd / "paused").exists, timeout=120)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert completed(slurm, job)["attempt"] == 2
    assert report(slurm, 0) == ["", 1, [3, 4, 5]]


WITH_THE_CALLBACK = """
import os, time, lightning, torch
from spooler import current
from spooler.integrations.lightning import SpoolCheckpoint

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        if self.global_step == 3 and "SLURM_RESTART_COUNT" not in os.environ:
            os.system("scancel -s USR1 $SLURM_JOB_ID")
            while not current.stopping:
                time.sleep(0.05)
        return -self.weight
    def test_step(self, batch):
        open("tested", "w").write(str(self.weight.item()))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

trainer = lightning.Trainer(accelerator="cpu", max_steps=6, logger=False, callbacks=[SpoolCheckpoint()])
trainer.fit(model := Model(), data := torch.utils.data.DataLoader(torch.ones(12)))
trainer.test(model, data)
"""


@pytest.mark.timeout(300)
def test_with_spoolers_callback_its_requeue_leaves_no_checkpoint_that_test_would_load(slurm, judges_python):
    write(slurm.cwd / "train.py", WITH_THE_CALLBACK)
    assert completed(slurm, slurm.sbatch("--wrap", f"srun {judges_python} train.py"))["attempt"] == 2
    assert text_of(slurm.cwd / "tested") == "6.0"
    assert not list(slurm.cwd.glob("hpc_ckpt*"))
