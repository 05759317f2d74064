"""Real Lightning, where it is installed: a script that knows nothing of Spooler gets its table and its plot."""

import importlib.util
import json
import subprocess
import sys

import pytest

from harness import write

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning")

FIT = """
import glob, importlib, os, pickle, sys, time, torch

lightning, level = importlib.import_module(sys.argv[1]), float(sys.argv[2])

def meet(place):
    place = os.path.expanduser(f"~/{place}")
    open(f"{place}-{level}", "w").close()
    while len(glob.glob(f"{place}-*")) < 2:
        time.sleep(0.02)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        self.log("train_loss", level + self.global_step)
        meet("claimed")
        return self.layer(batch).sum()

    def validation_step(self, batch):
        self.log("val_acc", level - self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

data = torch.utils.data.DataLoader(torch.ones(4, 1))
given = "given" if "SPOOL_SNAPSHOT" in os.environ else f"given-{level}"
loggers = [lightning.loggers.CSVLogger("."), lightning.loggers.CSVLogger(given, version=7)]
trainer = lightning.Trainer(max_epochs=2, log_every_n_steps=1, logger=loggers, accelerator="cpu")
pickle.loads(pickle.dumps(trainer))
folder = trainer.log_dir
meet("chose")  # before either has made its folder, as tasks that start together may
os.makedirs(folder)
trainer.fit(Model(), data, data)
assert trainer.log_dir == folder
saved = torch.load(trainer.checkpoint_callback.best_model_path)
print(loggers[1].version, [key.partition("{")[0] for key in saved["callbacks"]], file=open(f"said-{level:.0f}", "w"))
"""


@pytest.mark.timeout(300)
@pytest.mark.parametrize("options", [(), ("--snapshot",)], ids=["in place", "snapshot"])
def test_jobs_that_start_together_each_get_their_own_metrics_and_keep_a_given_version(spool, options):
    project = write(spool.scratch / "project", {"fit.py": FIT})
    subprocess.run(["git", "init", "--quiet", project], check=True)
    for package, level in (("lightning.pytorch", 10), ("pytorch_lightning", 20)):
        spool.submit(*options, "--", sys.executable, "fit.py", package, level, cwd=project)
    spool.ctl("wait", 1, 2)
    for job, level in ((1, 10), (2, 20)):
        (row,) = json.loads(spool.ctl("result", job, "--all", "--json").stdout)
        found = [row[name] for name in ("step", "epoch", "train_loss", "train_loss.min", "val_acc", "val_acc.max")]
        assert found == [7, 1, level + 7, level, level - 1, level]
        assert (project / f"said-{level}").read_text() == "7 ['ModelCheckpoint']\n"
    assert len(list(project.glob("lightning_logs/version_[01]/checkpoints/*.ckpt"))) == 2
    assert spool.ctl("plot", 1, 2).stdout.startswith("train_loss\n")
