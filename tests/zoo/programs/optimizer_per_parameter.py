"""Each parameter has its own optimizer, which steps after the backward pass, and then inside it."""

import _marks
import torch
from torch import nn


def backward(model):
    x = torch.randn(16, 8)
    loss = nn.functional.smooth_l1_loss(model(x), x.flip(1))
    loss.backward()
    return loss.item()


def main():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(12)))
    optimizers = {weight: torch.optim.Adam([weight], 0.01) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for _ in range(6):
        backward(model)
        for weight in optimizers:
            update(weight)
    _marks.phase("stepped after backward")
    hooks = [weight.register_post_accumulate_grad_hook(update) for weight in optimizers]
    _marks.result("losses", [backward(model) for _ in range(6)])
    _marks.result("weights", model.state_dict())
    _marks.phase("stepped inside backward")
    for hook in hooks:
        hook.remove()


torch.manual_seed(0)
main()
_marks.phase("dropped")
