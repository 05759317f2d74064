"""Train a small network to tell two spirals apart, in a sweep that can be interrupted and picked up again.

python train.py            submits the sweep, and ends
python train.py results    waits for it, from any shell on any day, and prints the accuracies

It needs numpy.
"""

import sys

import numpy as np

import spooler
from spooler import current

EPOCHS, BATCH = 300, 32


def spirals(count, seed):
    random = np.random.default_rng(seed)
    label, turn = random.integers(0, 2, count), random.uniform(0.5, 9, count)
    points = np.stack([np.cos(turn), np.sin(turn)], 1) * (turn * (2 * label - 1) / 9)[:, None]
    return points + random.normal(0, 0.04, points.shape), label


def forward(weights, points):
    hidden = np.tanh(points @ weights["in"] + weights["bias"])
    return hidden, 1 / (1 + np.exp(-hidden @ weights["out"]))


def train(lr, width, epochs=EPOCHS):
    (points, labels), (test_points, test_labels) = spirals(4096, seed=0), spirals(1024, seed=1)
    state = current.load_checkpoint()
    if state is None:
        random = np.random.default_rng(2)
        weights = {"in": random.normal(0, 4, (2, width)), "bias": random.normal(0, 2, width), "out": np.zeros(width)}
        state = {"epoch": 0, "weights": weights, "random": random}
    weights = state["weights"]
    current.logger("train").info("starting at epoch %d", state["epoch"])

    while state["epoch"] < epochs:
        for batch in state["random"].permutation(len(points)).reshape(-1, BATCH):
            hidden, guess = forward(weights, points[batch])
            error = (guess - labels[batch]) / BATCH
            inner = np.outer(error, weights["out"]) * (1 - hidden**2)
            weights["out"] -= lr * hidden.T @ error
            weights["in"] -= lr * points[batch].T @ inner
            weights["bias"] -= lr * inner.sum(0)
        guess = forward(weights, test_points)[1]
        loss = -np.log(np.where(test_labels, guess, 1 - guess) + 1e-12).mean()
        state["accuracy"] = ((guess > 0.5) == test_labels).mean()
        current.log_metrics(step=state["epoch"], loss=loss, accuracy=state["accuracy"])
        state["epoch"] += 1
        stopping = current.stopping
        if stopping or state["epoch"] % 25 == 0:
            current.save_checkpoint(state, step=state["epoch"])
        if stopping:
            sys.exit("stopped; the next attempt goes on from here")
    return {"accuracy": state["accuracy"]}


if __name__ == "__main__":
    spool = spooler.Spool()
    if sys.argv[1:] == ["results"]:
        for inputs, result in spool.job("spirals").result():
            print(f"lr={inputs['lr']:<5} width={inputs['width']:<3} accuracy={result['accuracy']:.3f}")
    else:
        options = spool.options(name="spirals", mem="500M", time="10m", retries=3, preload="numpy")
        print("submitted job", options.sweep(train, lr=[0.02, 0.2], width=[8, 32]).id)
