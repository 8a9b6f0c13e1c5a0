"""Warnings from C++ and from Python, with and without stacklevel, in each part of a step."""

import warnings

import _marks
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.softmax, self.head = nn.Linear(4, 6), nn.Softmax(), nn.Linear(6, 1)

    def forward(self, x):
        warnings.warn("from forward itself", stacklevel=1)
        for level in (2, 3, 4):
            warnings.warn(f"from forward, with stacklevel {level}", FutureWarning, stacklevel=level)
        return self.head(self.softmax(self.hidden(x)))


class Descent(torch.optim.SGD):
    def step(self, closure=None):
        warnings.warn("from the optimizer, for its caller", stacklevel=3)
        return super().step(closure)


def warn_of_gradient(gradient):
    warnings.warn("from a gradient's hook", RuntimeWarning, stacklevel=1)


def step(model, optimizer):
    x = torch.randn(8, 4)
    out = model(x)
    out.register_hook(warn_of_gradient)
    out[:1].detach().std()
    out[1:2].detach().std()
    torch.tensor(out)
    _ = out.grad
    loss = nn.functional.mse_loss(out, x[:, 0]) + nn.L1Loss()(out, x[:, 1])
    loss = loss + nn.functional.softmax(out).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return float(loss)


def fail_on_warning(model):
    with warnings.catch_warnings():
        out = model(torch.randn(1, 4)).detach()
        warnings.simplefilter("error")
        try:
            out.var()
        except UserWarning as error:
            return str(error)


def main():
    model = Model()
    optimizer = Descent(model.parameters(), 0.01)
    _marks.result("losses", [step(model, optimizer) for _ in range(5)])
    _marks.phase("each warning once")
    warnings.simplefilter("always")
    _marks.result("as an error", fail_on_warning(model))
    _marks.result("more losses", [step(model, optimizer) for _ in range(2)])
    _marks.phase("each warning always")


torch.manual_seed(0)
main()
_marks.phase("dropped")
