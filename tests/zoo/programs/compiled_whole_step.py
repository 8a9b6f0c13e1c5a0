"""Inductor compiles one function that holds the forward pass, the backward pass and the update."""

import _marks
import torch
from torch import nn


def main():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    @torch.compile
    def step(x):
        error = model(x) - x
        loss = error.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    _marks.result("losses", [step(x).item() for x in torch.randn(6, 8, 4)])
    _marks.result("weights", model.state_dict())
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
