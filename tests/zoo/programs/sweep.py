"""A sweep trains 200 models in one process, and keeps only their scores."""

import _marks
import torch
from torch import nn


def trial(width, rate):
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for x in torch.randn(2, 16, 8):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()
    with torch.no_grad():
        return nn.functional.mse_loss(model.eval()(x), x[:, :1]).item()


torch.manual_seed(0)
for half in ("narrow", "wide"):
    first_width = 4 if half == "narrow" else 104
    scores = [trial(first_width + i, 0.001 * (1 + i % 10)) for i in range(100)]
    _marks.result(half, scores)
    _marks.phase(half)
