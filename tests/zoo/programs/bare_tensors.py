"""Gaussian blobs are fitted to a picture, with no module and no optimizer."""

import _marks
import torch


def render(points, centres, log_widths, colours):
    distances = (points[:, None] - centres).square().sum(-1)
    shares = torch.exp(-distances / log_widths.exp())
    return shares @ colours


def main():
    weights = [torch.randn(shape).requires_grad_() for shape in ((6, 2), (6,), (6, 3))]
    velocities = [torch.zeros_like(weight) for weight in weights]
    for _ in range(10):
        points = torch.rand(32, 2) * 2 - 1
        target = torch.cat([points.sin(), points.prod(1, keepdim=True)], 1)
        error = render(points, *weights) - target
        loss = error.square().mean()
        loss.backward()
        with torch.no_grad():
            for weight, velocity in zip(weights, velocities, strict=True):
                change = velocity.mul_(0.9).add_(weight.grad)
                weight -= 0.05 * change
                weight.grad = None
        _marks.updated(weights)
    _marks.result("weights", weights)
    _marks.phase("fitted")


torch.manual_seed(0)
main()
_marks.phase("dropped")
