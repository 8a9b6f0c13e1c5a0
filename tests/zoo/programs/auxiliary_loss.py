"""A mixture of experts leaves its balancing loss in an attribute, where the loop finds it."""

import _marks
import torch
from torch import nn


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 3)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        chances = self.router(x).softmax(-1)
        share, chosen = chances.max(-1)
        load = nn.functional.one_hot(chosen, 3).float().mean(0)
        self.balance = 3 * (load * chances.mean(0)).sum()
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = chosen == index
            mixed[rows] = expert(x[rows]) * share[rows, None]
        return x + mixed


def main():
    model = nn.Sequential(nn.Linear(4, 8), Mixture(), nn.ReLU(), Mixture(), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for x in torch.randn(8, 32, 4):
        loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
        balance = sum(one.balance for one in model if isinstance(one, Mixture))
        optimizer.zero_grad()
        (loss + 0.01 * balance).backward()
        optimizer.step()
    _marks.result("weights", model.state_dict())
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
