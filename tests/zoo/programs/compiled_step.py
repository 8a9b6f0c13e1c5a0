"""A compiled function calls the model and computes the loss. The optimizer is compiled too."""

import _marks
import torch
from torch import nn


def main():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def loss_of(x):
        return (model(x) - x.sin().sum(1, keepdim=True)).square().mean()

    @torch.compile(backend="eager")
    def update():
        optimizer.step()

    def step(x):
        optimizer.zero_grad()
        loss = loss_of(x)
        loss.backward()
        update()
        return loss.item()

    _marks.result("losses", [step(x) for x in torch.randn(8, 16, 8)])
    _marks.result("weights", model.state_dict())
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
