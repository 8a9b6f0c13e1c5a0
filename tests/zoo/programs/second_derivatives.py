"""A network solves the heat equation: its loss holds its own second derivative."""

import _marks
import torch
from torch import nn


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(2, 16), nn.Linear(16, 1)

    def forward(self, x, t):
        hidden = self.hidden(torch.cat([x, t], 1)).tanh()
        return self.head(hidden) * x * (1 - x)


def derivative(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def main():
    field = Field()
    optimizer = torch.optim.Adam(field.parameters(), 0.01)
    for _ in range(8):
        x, t = (torch.rand(24, 1, requires_grad=True) for _ in range(2))
        heat = field(x, t)
        slope = derivative(heat, x)
        residual = derivative(heat, t) - 0.1 * derivative(slope, x)
        start = field(x, torch.zeros_like(t)) - torch.sin(torch.pi * x)
        loss = residual.square().mean() + start.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    _marks.result("weights", field.state_dict())
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
