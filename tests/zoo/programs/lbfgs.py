"""L-BFGS with a line search fits a model, and then optimizes a bare input through that model."""

import _marks
import torch
from torch import nn


def minimize(parameters, objective):
    optimizer = torch.optim.LBFGS(parameters, max_iter=8, line_search_fn="strong_wolfe")
    calls = 0

    def closure():
        nonlocal calls
        calls += 1
        optimizer.zero_grad()
        loss = objective()
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(4)]
    return losses, calls


def main():
    model = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1)).double()
    x = torch.linspace(-2, 2, 40, dtype=torch.float64)[:, None]
    _marks.result("fit", minimize(model.parameters(), lambda: (model(x) - x.sin()).square().mean()))
    _marks.phase("fitted")
    model.requires_grad_(False)
    point = torch.zeros(1, 1, dtype=torch.float64, requires_grad=True)
    _marks.result("inverse", minimize([point], lambda: (model(point) - 0.5).square().sum()))
    _marks.result("point", point)
    _marks.phase("inverted")


torch.manual_seed(0)
main()
_marks.phase("dropped")
