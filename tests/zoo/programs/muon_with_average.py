"""A hand-written Muon trains the matrices and Adam the rest. An averaged copy gives the targets."""

import copy

import _marks
import torch
from torch import nn


def orthogonalize(matrix):
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["momentum"] = 0.95 * state.get("momentum", 0) + weight.grad
                direction = orthogonalize(weight.grad + 0.95 * state["momentum"])
                weight.sub_(direction, alpha=group["lr"])


def main():
    model = nn.Sequential(nn.Linear(6, 12), nn.GELU(), nn.Linear(12, 6))
    average = copy.deepcopy(model).requires_grad_(False)
    muon = Muon([x for x in model.parameters() if x.ndim == 2], 0.02)
    adam = torch.optim.Adam([x for x in model.parameters() if x.ndim < 2], 0.01)
    for x in torch.randn(8, 16, 6):
        target = (x + average(x)) / 2
        loss = nn.functional.mse_loss(model(x), target)
        model.zero_grad()
        loss.backward()
        muon.step()
        adam.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
    _marks.result("weights", [model.state_dict(), average.state_dict()])
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
