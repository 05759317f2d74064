"""A job of the web page's demo: python train.py SECONDS [LR] [WIDTH] [SEED] [LOAD]

It trains a small network on the CPU, with pauses so that it takes that long. The demo's cards are stand-ins, so it
leaves a note of the load and the memory that they are to report for it.
"""

import json
import os
import sys
import time

import numpy as np

from spooler import current

EPOCHS = 120

began = time.monotonic()
seconds, lr, width, seed, load = map(float, [*sys.argv[1:], *(0.5, 32, 0, 90)[len(sys.argv) - 2 :]])
(current.dir / "card.json").write_text(json.dumps({"pid": os.getpid(), "load": load, "gigabytes": 12 + width * 0.8}))
random = np.random.default_rng(int(seed))
labels, turn = random.integers(0, 2, 1024), random.uniform(0.5, 9, 1024)
points = np.stack([np.cos(turn), np.sin(turn)], 1) * (turn * (2 * labels - 1) / 9)[:, None]
points += random.normal(0, 0.04, points.shape)
inner, bias, outer = random.normal(0, 4, (2, int(width))), random.normal(0, 2, int(width)), np.zeros(int(width))
print(f"\033[1mspirals\033[0m  lr={lr} width={width:.0f} on GPUs [{os.environ.get('CUDA_VISIBLE_DEVICES')}]")

for epoch in range(EPOCHS):
    for batch in random.permutation(768).reshape(-1, 64):
        hidden = np.tanh(points[batch] @ inner + bias)
        error = (1 / (1 + np.exp(-hidden @ outer)) - labels[batch]) / len(batch)
        back = np.outer(error, outer) * (1 - hidden**2)
        outer -= lr * hidden.T @ error
        inner -= lr * points[batch].T @ back
        bias -= lr * back.sum(0)
    guess = 1 / (1 + np.exp(-np.tanh(points[768:] @ inner + bias) @ outer))
    loss = -np.log(np.where(labels[768:], guess, 1 - guess) + 1e-12).mean()
    accuracy = ((guess > 0.5) == labels[768:]).mean()
    current.log_metrics(step=epoch, loss=loss, accuracy=accuracy)
    print(f"epoch {epoch:3}/{EPOCHS}  loss {loss:.4f}  accuracy \033[32m{accuracy:.3f}\033[0m", flush=True)
    if loss > 3 and epoch > 10:
        raise FloatingPointError(f"the loss has diverged to {loss:.1f}; lower the learning rate")
    time.sleep(seconds / EPOCHS)
print(json.dumps({"seconds": round(time.monotonic() - began, 1)}))
