"""Trains with loader workers, alone or under torchrun, and saves only when it is told to stop.

It prints each step, and goes on until twenty steps into its third attempt. ``torch_fit.py HOW_IT_LISTENS``
"""

import os
import signal
import sys
import time

import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset

from spooler import current


class Batches(Dataset):
    def __getitem__(self, step):
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        return inputs, inputs.sum(1, keepdim=True)


def make_model():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    return model, torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
    optimizer.step()


def fit(how):
    """Returns whether the weights are those of a run that was never stopped."""
    signals = []
    if how == "handler":
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    is_told = (lambda: bool(signals)) if how == "handler" else (lambda: current.stopping)
    is_told()
    model, optimizer = make_model()
    step = 0
    if saved := current.load_checkpoint():
        step = saved["step"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    if has_ranks := "RANK" in os.environ:
        distributed.init_process_group("gloo")
    trained = torch.nn.parallel.DistributedDataParallel(model) if has_ranks else model
    is_first_rank = os.environ.get("RANK", "0") == "0"
    end = step + 20 if os.environ["SPOOL_ATTEMPT"] == "3" else 10**9
    batches = iter(DataLoader(Batches(), batch_size=None, sampler=range(step, end), num_workers=2))
    for batch in batches:
        take_step(trained, optimizer, batch)
        if is_first_rank:
            print("step", step)
        step += 1
        time.sleep(0.02)
        stop = torch.tensor(int(is_told()))
        if has_ranks:
            distributed.all_reduce(stop)
        if stop and is_first_rank:
            for _ in range(int(os.environ.get("BATCHES_BEFORE_SAVING", 100))):  # which need the workers
                next(batches)
                time.sleep(0.02)
            current.save_checkpoint({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()})
        if stop:
            raise SystemExit(int(how == "handler" or has_ranks))
    if has_ranks:
        distributed.destroy_process_group()
    unbroken, optimizer = make_model()
    for number in range(step):
        take_step(unbroken, optimizer, Batches()[number])
    return torch.equal(unbroken.weight, model.weight)


if __name__ == "__main__":
    sys.exit(not fit(sys.argv[1]))
