"""Each of four threads trains a model of its own, at the same time."""

import sys
from concurrent.futures import ThreadPoolExecutor

import _marks
import torch
from torch import nn


def train(model, seed):
    generator = torch.Generator().manual_seed(seed)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(30):
        x = torch.randn(16, 6, generator=generator)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    models = [
        nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 1))
        for width in (8, 12, 16, 20)
    ]
    with ThreadPoolExecutor(len(models)) as pool:
        _marks.result("losses", list(pool.map(train, models, range(len(models)))))
    _marks.result("weights", [model.state_dict() for model in models])
    _marks.phase("trained")


sys.setswitchinterval(1e-4)
torch.manual_seed(0)
main()
_marks.phase("dropped")
