"""Trains a small classifier on scikit-learn's digits, with a bug that ends in NaN.

The loss takes the log of a softmax. Once the model is sure enough of itself, a probability
underflows to 0, and 0 * log(0) is NaN. `log_softmax` would have been safe.

    python examples/train_digits.py && summaryd tensorboard runs
"""

import argparse
import math

import torch
from sklearn.datasets import load_digits
from torch import nn

import summaryd

MAX_STEPS = 5000
STEPS_AFTER_NAN = 30  # An unwatched job would go on all night.


def train(writer: summaryd.SummaryWriter) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    pixels = torch.tensor(digits.data, dtype=torch.float32) / 16
    labels = torch.tensor(digits.target)
    model = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    writer.add_text("model", f"    {model}".replace("\n", "\n    "), 0)

    watch = summaryd.watch(model, optimizer, writer=writer)  # Its alert names the bug's line.
    bad_steps = 0
    for step in range(MAX_STEPS):
        batch = torch.randint(len(labels), (64,))
        logits = model(pixels[batch])
        targets = nn.functional.one_hot(labels[batch], 10)
        loss = -(targets * logits.softmax(dim=1).log()).sum(dim=1).mean()  # The bug.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        writer.add_scalar("loss", loss, step)
        writer.add_scalar("accuracy", (logits.argmax(dim=1) == labels[batch]).float().mean(), step)
        if step % 10 == 0:
            writer.add_histogram("logits", logits, step)
            for name, parameter in model.named_parameters():
                writer.add_histogram(f"parameters/{name}", parameter, step)
        if step % 50 == 0:
            writer.add_images("batch", pixels[batch[:16]].reshape(-1, 1, 8, 8), step)
            print(f"step {step:4d}  loss {loss.item():.4f}", flush=True)
        watch.step(loss)

        bad_steps += math.isnan(loss.item())
        if bad_steps == STEPS_AFTER_NAN:
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log-dir", default="runs/digits")
    with summaryd.SummaryWriter(parser.parse_args().log_dir) as writer:
        train(writer)


if __name__ == "__main__":
    main()
