"""torch.func takes each sample's gradient. They are clipped, and applied by hand."""

import _marks
import torch
from torch import nn
from torch.func import functional_call, grad, vmap


def main():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def loss_of(weights, x, y):
        predicted = functional_call(model, weights, (x,))
        error = predicted[0] - y
        return error.square()

    for x in torch.randn(8, 16, 4):
        y = x.sin().sum(1)
        gradients = vmap(grad(loss_of), in_dims=(None, 0, 0))(weights, x, y)
        norms = torch.cat([one.flatten(1) for one in gradients.values()], 1).norm(dim=1)
        shares = (1 / (norms + 1e-6)).clamp(max=1) / len(x)
        for name, gradient in gradients.items():
            weights[name] = weights[name] - 0.1 * torch.tensordot(shares, gradient, 1)
        _marks.updated(weights.values())
    _marks.result("weights", weights)
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
