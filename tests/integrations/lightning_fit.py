"""A fit with all that a resume can get wrong. It logs each event, and stops itself where it is told to."""

import importlib
import os
import signal
import sys
import time

import torch


def fit(package, log, at=lambda event: None, accumulate=2, every="10m", workers=0, **options):
    lightning = importlib.import_module(package)
    ours = importlib.import_module("spooler.integrations." + package.removesuffix(".pytorch"))

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

        def note(self, event):
            with open(f"{log}-{self.global_rank}", "a") as file:
                print(event, file=file)
            at(event)

        def training_step(self, batch, index):
            loss = self.layers(batch).square().mean()
            rate = self.optimizers().param_groups[0]["lr"]
            self.note(f"train {self.current_epoch}.{index} {self.global_step} {batch.item()} {rate} {loss.item()}")
            return loss

        def validation_step(self, batch, index):
            self.log("score", float(self.current_epoch), sync_dist=True)  # the first epoch is the best
            self.note(f"validate {self.current_epoch}.{index}")

        def on_train_epoch_start(self):
            self.note(f"start {self.current_epoch}")

        def on_train_epoch_end(self):
            self.note(f"end {self.current_epoch}")

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.125)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}

    lightning.seed_everything(1, verbose=False)
    count = 6 * options.get("devices", 1)
    data = torch.utils.data.DataLoader(torch.arange(float(count))[:, None], shuffle=True, num_workers=workers)
    best = lightning.callbacks.ModelCheckpoint(monitor="score")
    trainer = lightning.Trainer(
        max_epochs=9,
        callbacks=[ours.SpoolCheckpoint(every), best, lightning.callbacks.EarlyStopping("score", patience=3)],
        accumulate_grad_batches=accumulate,
        accelerator="cpu",
        limit_val_batches=2,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model := Model(), data, torch.utils.data.DataLoader(torch.ones(4, 1)))
    model.note(f"after the fit {trainer.global_step} {os.path.basename(best.best_model_path)}")


def stop_everywhere(package, **options):
    """Each attempt is a fork that sends itself TERM at its first event, or at a later one."""
    job = os.environ["SPOOL_JOB_DIR"]
    importlib.import_module(package), torch.optim.Adam([torch.zeros(1)])  # once, and not in each fork

    def attempt(name, number, stop_at):
        events = []

        def at(event):
            events.append(event)
            if len(events) == stop_at and not event.startswith("after"):
                os.kill(os.getpid(), signal.SIGTERM)

        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.makedirs(f"{job}/{name}", exist_ok=True)
        os.environ.update(SPOOL_JOB_DIR=f"{job}/{name}", SPOOL_ATTEMPT=str(number))
        try:
            fit(package, name, at, **options)
        except SystemExit as stop:
            os._exit(stop.code)
        os._exit(0)

    assert attempt("whole", 1, None) == 0
    for name, stop_at in (("first", 1), ("later", 7)):
        codes = []
        while 0 not in codes:
            codes.append(attempt(name, len(codes) + 1, stop_at))
            assert codes[-1] in (0, 143) and len(codes) < 40, codes
        assert len(codes) > 3


def wait_for_stop(event):
    """Holds each of the first attempts at one step until TERM comes, or until the process is killed."""
    from spooler.executor import term

    place = {"1": "train 1.2", "2": "train 2.5"}.get(os.environ["SPOOL_ATTEMPT"])
    if place and event.startswith(place) and "hold" in sys.argv:
        print("holding", flush=True)
        while not term.has_come():
            time.sleep(0.02)


if __name__ == "__main__":
    package, mode, options = sys.argv[1], sys.argv[2], eval(sys.argv[3])
    if mode == "everywhere":
        stop_everywhere(package, **options)
    else:
        fit(package, mode, wait_for_stop, **options)
